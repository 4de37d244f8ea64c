"""The examples in the README and the docs run, and the reference is complete."""

import re
import subprocess
import sys

import pytest

import geomtaichi as gt
from draw_pictures import blocks, run_examples
from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "notebooks" / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


@pytest.mark.filterwarnings("ignore:Couldn't import skparse")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    run_examples(page)


def test_the_torchrun_recipe(tmp_path, monkeypatch):
    (script,) = blocks(ROOT / "docs" / "devices.md", "py")
    check = """
whole = gt.point_face_distance(scan, verts, faces, squared=True).mean()
expected = whole, *torch.autograd.grad(whole, verts)
torch.testing.assert_close((loss, verts.grad), expected, rtol=1e-4, atol=1e-8)
"""
    (tmp_path / "fit.py").write_text(script + check)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1,-1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *loopback, "--nproc-per-node", "2", "fit.py"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.filterwarnings("ignore:Couldn't import skparse")
def test_the_reference_has_every_export():
    listed = {name for page in PAGES for name in re.findall(r"^::: (\S+)$", page.read_text(), re.MULTILINE)}
    names = {f"{m.__name__}.{name}" for m in (gt, gt.plot, gt.samples, gt.theseus) for name in m.__all__}
    assert listed == names - {"geomtaichi.plot", "geomtaichi.samples"}
