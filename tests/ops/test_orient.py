import pytest
import torch

import geomtaichi as gt
from tests.support import scenes


def scrambled(faces, share=0.5):
    return faces.flip(1).where(torch.rand(len(faces), 1) < share, faces)


def joined(*meshes):
    return scenes.soup(torch.cat([verts[faces] for verts, faces in meshes]))


def ball(radius=1.0, x=0.0, inwards=False, keep=1.0):
    verts, faces = gt.ico_sphere(2, device=torch.get_default_device())
    faces = faces[verts[faces].mean(1)[:, 2] < keep]
    return verts * radius + torch.tensor([x, 0, 0]), faces.flip(1) if inwards else faces


def cracked(verts, faces):
    verts, faces = scenes.soup(verts[faces])
    return verts + 1e-4 * torch.randn_like(verts), faces


SHAPES = {
    "dolphin": lambda: [x.to(torch.get_default_device()) for x in gt.samples.dolphin()],
    "far and tiny": lambda: (ball(1e-20, 1e-17)[0], ball()[1]),
    "bowl": lambda: ball(keep=0.3),
    "cavity": lambda: joined(ball(), ball(0.99, inwards=True)),
    "ball in a cavity": lambda: joined(ball(0.3), ball(0.6, inwards=True), ball()),
    "cavity in a scan": lambda: joined(ball(keep=0.95), ball(0.5, inwards=True)),
    "torn cavity": lambda: joined(ball(), ball(0.5, inwards=True, keep=0.9)),
    "nearly buried": lambda: joined(ball(), ball(0.3, 0.75)),
    "soup": lambda: cracked(*ball()),
    "hollow soup": lambda: cracked(*joined(ball(), ball(0.5, inwards=True))),
    "boxes on an edge": lambda: joined(
        scenes.box(), (scenes.box()[0] + torch.tensor([2, 2, 0]), scenes.box()[1])
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_flipped_faces_are_turned_back(shape, device):
    verts, faces = SHAPES[shape]()
    for share in 0, 0.5, 1:
        assert torch.equal(gt.orient_faces(verts, scrambled(faces, share)), faces)


def test_a_flat_sheet_stays_as_most_of_it_is():
    verts, faces = scenes.lattice()
    assert torch.equal(gt.orient_faces(verts, scrambled(faces, 0.3)), faces)
    assert torch.equal(gt.orient_faces(verts, scrambled(faces, 0.7)), faces.flip(1))


def test_copies_become_padding():
    verts, faces = scenes.box()
    collapsed, padding = torch.tensor([[0, 0, 1]]), torch.full((1, 3), -1)
    given = torch.cat([padding, scrambled(faces), collapsed, scrambled(faces + 8).roll(1, 1)])
    expected = torch.cat([padding, faces, collapsed, padding.expand(12, 3)])
    assert torch.equal(gt.orient_faces(verts.repeat(2, 1), given), expected)


def test_batches_vmap_and_compile():
    verts, faces = scenes.box()
    mirrored, given = torch.stack([verts, -verts]).requires_grad_(), scrambled(faces).int()
    torch.compiler.reset()
    compiled = torch.compile(gt.orient_faces, fullgraph=True, backend="aot_eager")
    for orient in gt.orient_faces, torch.vmap(gt.orient_faces, (0, None)), compiled:
        assert torch.equal(orient(mirrored, given), torch.stack([faces, faces.flip(1)]))


def test_nothing_to_orient_and_bad_input():
    verts, faces = scenes.box()
    assert gt.orient_faces(verts, faces[:0]).shape == (0, 3)
    assert (gt.orient_faces(verts, faces * 0 - 1) == -1).all()
    in_line = verts @ torch.tensor([1.0, 2, 4])[:, None].expand(3, 3)
    for rows in faces, faces[:5]:
        assert torch.equal(gt.orient_faces(in_line, rows).sort().values, rows.sort().values)
    with pytest.raises(ValueError, match="verts must be finite"):
        gt.orient_faces(verts / 0, faces)
    with pytest.raises(ValueError, match="faces must lie in"):
        gt.orient_faces(verts, faces + 1)
