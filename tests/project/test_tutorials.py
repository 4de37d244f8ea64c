"""The notebooks and the demo run."""

import subprocess
import sys

import pytest

import geomtaichi as gt
from run_notebooks import NOTEBOOKS, run
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    # Newer versions of torch warn about their own forward-mode code.
    monkeypatch.setenv("PYTHONWARNINGS", "ignore:`torch.jit.script` is")
    outputs = [output for cell in run(path).cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_demo_with_a_users_mesh(tmp_path):
    verts, faces = gt.samples.dolphin()
    gt.save_mesh(tmp_path / "mine.ply", verts * 500 + 2000, faces)
    demo = ROOT / "examples" / "demo.py"
    done = subprocess.run(
        [sys.executable, demo, "mine.ply"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert float(done.stdout.split(" degrees")[0].split()[-1]) < 0.3
    assert (tmp_path / "out" / "demo.png").stat().st_size > 10_000
