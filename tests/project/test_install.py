"""Each platform gets one kernel compiler, or advice."""

import importlib.metadata

import pytest
from packaging.requirements import Requirement

from check_python import advice
from geomtaichi_kernels.runtime import compiler


@pytest.mark.parametrize(
    ("version", "machine", "expected"),
    [
        ("3.10", "x86_64", "taichi"),
        ("3.13", "arm64", "taichi"),
        ("3.13", "AMD64", "taichi"),
        ("3.14", "x86_64", "quadrants"),
        ("3.12", "aarch64", "quadrants"),
    ],
)
def test_the_compiler_is_chosen_by_marker(version, machine, expected):
    platform = {"python_version": version, "platform_machine": machine, "extra": ""}
    compilers = [
        Requirement(r) for r in importlib.metadata.requires("geomtaichi") if r[:4] in ("taic", "quad")
    ]
    assert [r.name for r in compilers if r.marker.evaluate(platform)] == [expected]


def test_advice_for_a_python_that_cannot_be_used():
    assert advice((3, 14), "Linux", "aarch64") is advice((3, 10), "Darwin", "arm64") is None
    assert "PYTHON=" in advice((3, 9), "Linux", "x86_64") and "3.15" in advice((3, 15), "Linux", "x86_64")
    assert "3.12 to 3.14" in advice((3, 11), "Linux", "aarch64")
    assert "Intel Mac" in advice((3, 12), "Darwin", "x86_64")


def test_the_user_can_choose_the_compiler(monkeypatch):
    def chosen(wanted, *installed):
        monkeypatch.setenv("GEOMTAICHI_COMPILER", wanted)
        monkeypatch.setattr(compiler.importlib.util, "find_spec", installed.__contains__)
        return compiler.chosen()

    assert chosen("", "taichi", "quadrants") == chosen("taichi", "taichi") == "taichi"
    assert chosen("", "quadrants") == chosen("quadrants", "taichi", "quadrants") == "quadrants"
    with pytest.raises(ImportError, match=r"pip install 'geomtaichi\[quadrants\]'"):
        chosen("quadrants", "taichi")
    with pytest.raises(ValueError, match="must be taichi or quadrants; got 'warp'"):
        chosen("warp", "taichi")
