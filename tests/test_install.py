"""Each platform gets one kernel compiler, or advice."""

import importlib.metadata

import pytest
from packaging.requirements import Requirement

from check_python import advice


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
    platform = {"python_version": version, "platform_machine": machine}
    compilers = [
        Requirement(r) for r in importlib.metadata.requires("geomtaichi") if r[:4] in ("taic", "quad")
    ]
    assert [r.name for r in compilers if r.marker.evaluate(platform)] == [expected]


def test_advice_for_a_python_that_cannot_be_used():
    assert advice((3, 14), "Linux", "aarch64") is advice((3, 10), "Darwin", "arm64") is None
    assert "PYTHON=" in advice((3, 9), "Linux", "x86_64") and "3.15" in advice((3, 15), "Linux", "x86_64")
    assert "3.12 to 3.14" in advice((3, 11), "Linux", "aarch64")
    assert "Intel Mac" in advice((3, 12), "Darwin", "x86_64")
