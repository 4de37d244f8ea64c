"""What a user of PyTorch expects: conversions, batches, modules and reprs."""

import copy

import numpy as np
import pytest
import torch
import trimesh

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


@pytest.mark.parametrize(
    ("thing", "advice"),
    [
        (lambda: np.zeros((4, 3)), "torch.as_tensor"),
        (trimesh.creation.box, "as_mesh"),
        (gt.ico_sphere, r"\*mesh"),
        (
            lambda: torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(5, 3)], layout=torch.jagged),
            "collate",
        ),
    ],
)
def test_a_type_error_says_what_to_write(thing, advice):
    with pytest.raises(TypeError, match=advice):
        gt.chamfer_loss(thing(), torch.zeros(4, 3))


def test_a_data_loader_of_ragged_items():
    items = [{"mesh": gt.ico_sphere(n), "pair": (torch.rand(5 + n, 3), n), "name": str(n)} for n in range(2)]
    (batch,) = torch.utils.data.DataLoader(items, 2, collate_fn=gt.collate)
    (points, lengths), labels = batch["pair"]
    assert labels.tolist() == [0, 1] and batch["name"] == ["0", "1"]
    losses = gt.point_mesh_loss(points, *batch["mesh"], lengths=lengths, reduction="none")
    expected = [gt.point_mesh_loss(item["pair"][0], *item["mesh"]) for item in items]
    torch.testing.assert_close(losses, torch.stack(expected))


class Obstacle(torch.nn.Module):
    def __init__(self, radius, frozen=False, level=2):
        super().__init__()
        verts, faces = gt.ico_sphere(level)
        self.register_buffer("verts", radius * verts)
        self.mesh = gt.MeshIndex(self.verts, faces, frozen=frozen)
        self.cloud = gt.PointIndex(self.verts, frozen=frozen)
        self.topology = gt.MeshTopology(faces, len(verts))

    def forward(self):
        point = self.verts.new_tensor([[3, 0, 0]])
        return torch.cat([self.mesh.distance(point), self.cloud.knn(point).distance[0]])


@pytest.mark.parametrize("frozen", [False, True])
def test_indexes_follow_their_module(frozen):
    module, checkpoint = copy.deepcopy(Obstacle(1, frozen)).double(), Obstacle(2, frozen).state_dict()
    swapped = torch.func.functional_call(module, checkpoint, ())
    assert swapped.tolist() == pytest.approx([1, 1]) and module().tolist() == pytest.approx([2, 2])
    module.load_state_dict(checkpoint)
    assert module().tolist() == pytest.approx([1, 1]) and module.mesh.dtype == torch.float64
    assert "topology.edges" in checkpoint and module.to("meta").topology.edges.is_meta


def test_a_functional_call_reaches_an_index_through_the_modules_own_buffer():
    module = Obstacle(1)
    derivative = torch.func.grad(
        lambda x: torch.func.functional_call(module, {"verts": x * module.verts}, ()).sum()
    )
    assert derivative(torch.tensor(2.0)) == pytest.approx(-2)


def test_a_checkpoint_without_the_indexes_loads():
    module, checkpoint = Obstacle(1), {"verts": Obstacle(2).verts}
    module.load_state_dict(checkpoint)
    assert module().tolist() == pytest.approx([1, 1])
    with pytest.warns(UserWarning, match="load before converting"):
        module.double().load_state_dict(checkpoint)


def test_reprs_are_short_and_say_something():
    verts, faces = mesh = gt.ico_sphere(2)
    fit, pose = gt.fit_mesh(*mesh, 2 * verts, faces, steps=3), gt.register(verts, *mesh)
    for thing in mesh, fit, pose, gt.MeshTopology(faces, 162), Meshes([verts], [faces]):
        assert "162" in repr(thing) and len(repr(thing)) < 600


def test_each_ray_has_its_own_limits(device):
    ball, origins = gt.ico_sphere(2), torch.tensor([[-3.0, 0, 0], [-5, 0, 0], [-5, 9, 0], [torch.nan, 0, 0]])
    direction = torch.tensor([1.0, 0, 0])
    first = gt.raycast(origins, direction, *ball).distance
    second = gt.MeshIndex(*ball).raycast(origins, direction, min_distance=first + 1e-4).distance
    torch.testing.assert_close(second, torch.tensor([4, 6, torch.inf, torch.nan]), equal_nan=True)
    reach = torch.tensor([[1, 2.5, torch.nan], [3, 1, 9]])
    hit = gt.raycast(origins[0], direction, *ball, max_distance=reach).face >= 0
    assert hit.tolist() == [[False, True, False], [True, False, True]]
    with pytest.raises(ValueError, match="origins and max_distance must have equally many rows"):
        gt.raycast(origins, direction, *ball, max_distance=reach)


def test_a_missing_pixel_costs_only_its_own_normal(device):
    points = gt.ico_sphere(2).verts + 0.01 * torch.randn(162, 3)
    holed = torch.cat([points[:50], torch.tensor([[torch.nan, 0, 0], [0, torch.inf, 0]]), points[50:]])
    normals, good = gt.estimate_normals(holed.requires_grad_()), holed.isfinite().all(1)
    torch.testing.assert_close(normals[good], gt.estimate_normals(points))
    assert (
        normals[~good].isnan().all() and torch.autograd.grad(normals[good].sum(), holed)[0].isfinite().all()
    )


def test_a_view_of_a_mesh_and_a_cloud():
    pytest.importorskip("plotly")
    verts, faces = gt.ico_sphere(1)
    padded = gt.Mesh(verts.requires_grad_(), torch.cat([faces, faces[:2] * 0 - 1]))
    mesh, cloud = gt.plot.view(padded, 2 * verts, values=verts[:, 0], names=["a<b>", "scan"]).data
    assert np.array_equal(mesh.k, faces[:, 2]) and np.array_equal(mesh.intensity, verts[:, 0].detach())
    assert mesh.name == "a&lt;b&gt;" and np.array_equal(cloud.z, 2 * verts[:, 2].detach())
