import pytest
import torch
import trimesh
from torch.testing import assert_close

import geomtaichi as gt
from geomtaichi.compat.pytorch3d.structures import Meshes


def test_as_mesh():
    verts, faces = mesh = gt.ico_sphere(1, dtype=torch.float64)
    theirs = trimesh.Trimesh(verts, faces, process=False)
    for thing in (
        mesh,
        theirs,
        (verts.tolist(), faces.numpy().astype("u4")),
        Meshes([verts], [faces]),
        gt.MeshIndex(*mesh),
    ):
        torch.testing.assert_close(gt.as_mesh(thing), mesh, rtol=0, atol=0)
    assert [x.dtype for x in mesh.to(torch.float16)] == [torch.float16, torch.int64]
    assert mesh.to("meta").faces.is_meta
    with pytest.raises(TypeError, match="load_mesh"):
        gt.as_mesh("ab")


def test_a_data_loader_of_ragged_items():
    items = [{"mesh": gt.ico_sphere(n), "pair": (torch.rand(5 + n, 3), n), "name": str(n)} for n in range(2)]
    (batch,) = torch.utils.data.DataLoader(items, 2, collate_fn=gt.collate)
    (points, lengths), labels = batch["pair"]
    assert labels.tolist() == [0, 1] and batch["name"] == ["0", "1"]
    losses = gt.point_mesh_loss(points, *batch["mesh"], lengths=lengths, reduction="none")
    expected = [gt.point_mesh_loss(item["pair"][0], *item["mesh"]) for item in items]
    torch.testing.assert_close(losses, torch.stack(expected))


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy])
@pytest.mark.parametrize("levels", [(0, 1), (1, 1), (0,)])
def test_dicts_collate_to_one_form_whatever_their_sizes(levels, convert):
    meshes = [gt.ico_sphere(level) for level in levels]
    items = [
        {
            "verts": verts, "faces": faces.to(torch.uint32), "label": faces[:, 0], "height": verts[:, 2],
            "seen": verts[:, 0] > 0, "cloud": verts.repeat(1, 2), "colour": (verts * 99).abs().byte(),
            "turn": torch.eye(3), "pose": torch.eye(4)[:3], "depth": torch.ones(20, 30), "size": verts.max(),
        }
        for verts, faces in meshes
    ]  # fmt: skip
    batch = gt.collate([{key: convert(value) for key, value in item.items()} for item in items])
    (verts, lengths), (cloud, counts), point = batch["verts"], batch["cloud"], torch.ones(1, 3)
    assert lengths.tolist() == counts.tolist() == [len(mesh.verts) for mesh in meshes]
    expected = torch.stack([gt.point_face_distance(point, *mesh) for mesh in meshes])
    assert torch.equal(gt.point_face_distance(point, verts, batch["faces"]), expected)
    for key, fill in {"cloud": 0, "label": -1, "height": 0, "seen": False, "colour": 0}.items():
        for row, item in zip(cloud if key == "cloud" else batch[key], items):
            size = len(item[key])
            assert_close(row[:size], item[key], rtol=0, atol=0)
            assert (row[size:] == fill).all()
    for key in "turn", "pose", "depth", "size":
        assert torch.equal(batch[key], torch.stack([item[key] for item in items]))


def test_mixed_dtypes_promote():
    far, (verts, faces) = torch.rand(50, 3, dtype=torch.float64) + 5e6, gt.ico_sphere(0)
    assert torch.equal(gt.collate([verts, far])[0][1], far)
    assert torch.equal(gt.collate([gt.Mesh(verts, faces.int()), gt.Mesh(far, faces)]).verts[1], far)
    assert gt.collate([faces.short(), faces + 2**40]).max() > 2**40


def test_a_cloud_of_three_points_among_others_is_a_cloud():
    assert gt.collate([torch.ones(3, 3), torch.ones(2, 3)])[1].tolist() == [3, 2]


def test_items_of_other_widths_are_refused():
    with pytest.raises(ValueError, match=r"first axis, but have shapes \(9, 3\), \(9, 6\)"):
        gt.collate([torch.ones(9, 3), torch.ones(9, 6)])


def test_detach():
    verts, faces = gt.ico_sphere(0)
    mesh = gt.Mesh(verts.requires_grad_(), faces).detach()
    assert type(mesh) is gt.Mesh and not mesh.verts.requires_grad and torch.equal(mesh.verts, verts)


KINDS = {
    "Mesh": gt.Mesh,
    "MeshIndex": gt.MeshIndex,
    "Remeshed": lambda verts, faces: gt.Remeshed(verts, faces, *[None] * (len(gt.Remeshed._fields) - 2)),
    "Welded": gt.weld,
    "MeshFit": lambda verts, faces: gt.MeshFit(verts, faces, 0, 0, 0, True, "", (), gt.Status.CONVERGED),
}


@pytest.mark.parametrize("kind", KINDS)
def test_anything_with_verts_and_faces_stands_for_a_mesh(kind):
    verts, faces = gt.ico_sphere(1)
    verts = verts * torch.tensor([1, 0.7, 0.5])
    ball, given = gt.Mesh(0.8 * gt.ico_sphere(1).verts, faces), KINDS[kind](verts, faces)

    def results(*mesh):
        torch.manual_seed(0)
        both = (ball, *mesh) if len(mesh) == 1 else (*ball, *mesh)
        return [
            gt.register(verts + 0.01, *mesh, steps=2).transform,
            gt.fit_mesh(*ball, *mesh, steps=2).verts,
            gt.compare(ball, mesh[0] if len(mesh) == 1 else mesh, samples=99).chamfer_l1,
            gt.volume_iou(*both, samples=99),
        ]

    assert_close(results(given), results(verts, faces), rtol=0, atol=0)
    with pytest.raises(ValueError, match="its own faces"):
        gt.register(verts, given, faces)


def test_compare_takes_a_point_index():
    a, b = torch.randn(2, 30, 3)
    index = gt.PointIndex(b, lengths=torch.tensor(20))
    assert gt.compare(a, index).hausdorff == gt.compare(a, b[:20]).hausdorff
