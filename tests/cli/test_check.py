import json

import pytest
import torch

import geomtaichi as gt
from geomtaichi.cli import main

KEYS = "crossing_pairs", "open_edges", "branching_edges", "flipped_edges"
VERTS, FACES = gt.ico_sphere(1)
CASES = {
    "valid": (VERTS, FACES, (0, 0, 0, 0)),
    "unwelded": (VERTS[FACES].flatten(0, 1), torch.arange(FACES.numel()).view(-1, 3), (0, 0, 0, 0)),
    "hole": (VERTS, FACES[1:], (0, 3, 0, 0)),
    "flipped": (VERTS, torch.cat([FACES[:1].flip(1), FACES[1:]]), (0, 0, 0, 3)),
    "doubled": (VERTS, torch.cat([FACES[:1], FACES]), (1, 0, 3, 0)),
}


@pytest.mark.parametrize("case", CASES)
def test_counts(case, tmp_path, capsys):
    verts, faces, counts = CASES[case]
    gt.save_mesh(tmp_path / "mesh.ply", verts, faces)
    picture = ["--plot", str(tmp_path / "flaws.png")] * (case in ("valid", "doubled"))
    assert main(["check", str(tmp_path / "mesh.ply"), "--json", *picture]) == (4 if any(counts) else 0)
    expected = {"vertices": len(verts), "faces": len(faces), **dict(zip(KEYS, counts))}
    assert json.loads(capsys.readouterr().out) == expected | {"clean": not any(counts)}
    assert (tmp_path / "flaws.png").exists() == bool(picture)


def test_a_cloud_is_refused(tmp_path, capsys):
    gt.save_mesh(tmp_path / "cloud.xyz", VERTS)
    assert main(["check", str(tmp_path / "cloud.xyz")]) == 1
    assert "it has no faces" in capsys.readouterr().err
