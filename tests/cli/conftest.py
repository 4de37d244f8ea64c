import pytest
import torch

import geomtaichi as gt
from geomtaichi.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command in a folder with a few files, and give its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    verts, faces = gt.ico_sphere(2)
    gt.save_mesh("ball.obj", verts, faces)
    gt.save_mesh("egg.ply", verts * torch.tensor([1.2, 1, 1]), faces)
    gt.save_mesh("cloud.xyz", verts)

    def call(words, *paths):
        try:
            status = main([*words.split(), *map(str, paths)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call
