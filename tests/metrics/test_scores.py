"""The papers' scores, on shapes whose values are known."""

import json

import pytest
import torch

import geomtaichi as gt
from geomtaichi.cli import main
from tests.support.scenes import bar

SQUARE = gt.Mesh(
    torch.tensor([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]), torch.tensor([[0, 1, 2], [0, 2, 3]])
)


def test_two_clouds(device):
    a, b = torch.tensor([[0.0, 0, 0], [3, 0, 0]]), torch.tensor([[0.0, 1, 0], [0, 0, 2], [3, 0, 4]])
    found = gt.compare(a, b, thresholds=[0.5, 1.5, 3.5])
    torch.testing.assert_close(found.chamfer_l1.item(), ((1 + 10**0.5) / 2 + 7 / 3) / 2, rtol=1e-6, atol=0)
    assert (
        found.chamfer_l2.item() == pytest.approx(6.25)
        and found.hausdorff == 4
        and found.normal_consistency.isnan()
    )
    expected = torch.tensor([[0, 1 / 2, 1], [0, 1 / 3, 2 / 3], [0, 0.4, 0.8]])
    torch.testing.assert_close(torch.stack(found[4:]), expected)


def test_a_square_and_a_ramp_over_it():
    ramp = gt.Mesh(SQUARE.verts + SQUARE.verts[:, :1] * torch.tensor([0, 0, 0.75]), SQUARE.faces.flip(1))
    found = gt.compare(SQUARE, ramp, thresholds=0.3, generator=torch.Generator().manual_seed(0))
    # The distances are 0.6 x from the square, and 0.75 x from the ramp.
    expected = [1.35 / 4, (0.36 + 0.5625) / 6, 0.75, 0.8, 0.5, 0.4, 4 / 9]
    assert [value.item() for value in found] == pytest.approx(expected, rel=0.015)
    assert found.hausdorff == 0.75


def test_a_batch_with_padding_and_a_broken_item():
    ball = gt.ico_sphere(1)
    batch = gt.collate([ball, SQUARE, SQUARE._replace(verts=SQUARE.verts * torch.nan)])
    found = gt.compare(batch, SQUARE, thresholds=[0.01], samples=500)
    assert found.hausdorff[1] < 1e-6 and found.fscore[1] == 1 and found.fscore[0] < 0.1
    assert all(value[2].isnan() for value in found)


def test_the_volumes_of_boxes(device):
    verts, faces = bar(1, 1, 1)
    moved = verts + torch.tensor([[0, 0, 0], [1, 0, 0], [3, 0, 0]])[:, None]
    iou = gt.volume_iou(moved, faces, verts, faces.flip(1), samples=5000)
    assert iou[0] == 1 and iou[1].item() == pytest.approx(1 / 3, abs=0.03) and iou[2] == 0


def test_the_command_prints_them(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("a.ply", "b.ply")]
    for path, lift in zip(paths, (0, 0.25)):
        gt.save_mesh(path, SQUARE.verts + torch.tensor([0, 0, lift]), SQUARE.faces)
    assert main(["distance", *paths, "--json", "--scores", "0.2", "0.3"]) == 0
    report = json.loads(capsys.readouterr().out)
    got = [
        report[key] for key in ("chamfer_l1", "chamfer_l2", "normal_consistency", "fscore@0.2", "fscore@0.3")
    ]
    assert got == pytest.approx([0.25, 0.0625, 1, 0, 1])


@pytest.mark.parametrize("kind", ["far speck", "slanted rods"])
def test_the_iou_does_not_depend_on_the_box(kind):
    ball, faces = gt.ico_sphere(2, dtype=torch.float64)
    if kind == "slanted rods":
        ball = 0.003 * ball + ball.sum(1, keepdim=True)
    inner = gt.Mesh(0.8 * ball, faces)
    if kind == "far speck":
        inner = gt.Mesh(torch.cat([0.8 * ball, 0.01 * ball + 1e4]), torch.cat([faces, faces + len(ball)]))
    assert gt.volume_iou(inner, (ball, faces)) == pytest.approx(0.8**3, abs=0.02)


def test_faces_with_no_area_leave_the_scores_alone():
    verts, faces = gt.ico_sphere(2)
    clean, dirty = (
        gt.compare((1.3 * verts, faces), (verts, rows), samples=5000).normal_consistency
        for rows in (faces, torch.cat([faces[:, [0, 0, 1]], faces]))
    )
    assert abs(clean - dirty) < 0.001
