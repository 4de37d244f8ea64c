import io
import json
import runpy
from types import SimpleNamespace

import pytest
import torch
from torch.func import grad, hessian, jacrev, vmap
from torch.testing import assert_close

from geomtaichi import samples
from geomtaichi.compat.pytorch3d import _C, loss, ops
from geomtaichi.compat.pytorch3d.io import load_obj, load_objs_as_meshes, save_obj
from geomtaichi.compat.pytorch3d.structures import Meshes, Pointclouds, join_meshes_as_batch
from geomtaichi.compat.pytorch3d.utils import ico_sphere
from tests.support import DATA, loss_table

RECORDED = json.loads((DATA / "pytorch3d.json").read_text())
CALLS = dict(runpy.run_path(str(DATA / "pytorch3d_calls.py"))["calls"]("geomtaichi.compat.pytorch3d"))

CLOUD = torch.randn(1, 9, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
MESH_LOSSES = {
    "edge": loss.mesh_edge_loss,
    "uniform": loss.mesh_laplacian_smoothing,
    "cotcurv": lambda meshes: loss.mesh_laplacian_smoothing(meshes, "cotcurv"),
    "normals": loss.mesh_normal_consistency,
    "faces": lambda meshes: loss.point_mesh_face_distance(meshes, Pointclouds(CLOUD)),
    "edges": lambda meshes: loss.point_mesh_edge_distance(meshes, Pointclouds(CLOUD)),
    "chamfer": lambda meshes: loss.chamfer_distance(meshes.verts_padded(), CLOUD)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_match_pytorch3d(name):
    for got, (shape, values) in zip(CALLS[name](), RECORDED[name], strict=True):
        assert_close(got, torch.tensor(values).reshape(shape), rtol=1e-5, atol=5e-6)


def test_the_sphere_deformation_tutorial(tmp_path):
    save_obj(tmp_path / "target.obj", *samples.dolphin())
    verts, faces, _ = load_obj(str(tmp_path / "target.obj"))
    device = torch.device("cpu")
    target = Meshes(verts=[verts.to(device)], faces=[faces.verts_idx.to(device)])
    source = ico_sphere(2, device)
    offsets = torch.full(source.verts_packed().shape, 0.0, requires_grad=True)
    optimizer = torch.optim.SGD([offsets], lr=1.0, momentum=0.9)
    errors = []
    for _ in range(60):
        optimizer.zero_grad()
        moved = source.offset_verts(offsets)
        error, _ = loss.chamfer_distance(*(ops.sample_points_from_meshes(m, 500) for m in (target, moved)))
        total = error + loss.mesh_edge_loss(moved) + 0.01 * loss.mesh_normal_consistency(moved)
        (total + 0.1 * loss.mesh_laplacian_smoothing(moved, method="uniform")).backward()
        optimizer.step()
        errors.append(error.item())
    assert errors[-1] < errors[0] / 10
    save_obj(tmp_path / "fit.obj", *moved.get_mesh_verts_faces(0))
    assert torch.equal(load_objs_as_meshes([tmp_path / "fit.obj"]).verts_packed(), moved.verts_packed())


@pytest.mark.parametrize("name", MESH_LOSSES)
def test_losses_work_under_transforms_and_then_without(name):
    sphere = ico_sphere(0)

    def function(offsets):
        return MESH_LOSSES[name](sphere.offset_verts(offsets))

    offsets = 0.1 * torch.randn(2, 12, 3, dtype=torch.float64)
    second, direction = hessian(function)(offsets[0]), 1e-5 * offsets[1]
    assert_close(vmap(function)(offsets), torch.stack([function(row) for row in offsets]))
    assert_close(vmap(jacrev(function))(offsets)[1], grad(function)(offsets[1]))
    if name != "cotcurv":  # Its weights are constants, so it does not match finite differences.
        change = grad(function)(offsets[0] + direction) - grad(function)(offsets[0] - direction)
        assert_close((second * direction).sum((2, 3)), change / 2, rtol=1e-5, atol=1e-12)


def test_any_objects_with_pytorch3ds_methods_are_meshes_and_clouds():
    """A tetrahedron and an empty mesh, padded by hand, against the table's brute force."""
    points, verts = CLOUD[0, :5], CLOUD[0, 5:]
    nan, none = torch.full((3, 3), torch.nan), torch.full((6, 3), -1)
    meshes = SimpleNamespace(
        verts_padded=lambda: torch.cat([verts, nan]).repeat(2, 1, 1),
        faces_padded=lambda: torch.stack([torch.cat([loss_table.faces(), none[:2]]), none]).int(),
        num_verts_per_mesh=lambda: torch.tensor([4, 0]),
    )
    clouds = SimpleNamespace(
        points_padded=lambda: torch.cat([points, nan]).repeat(2, 1, 1),
        num_points_per_cloud=lambda: torch.tensor([5, 2]),
    )
    got = [
        loss.point_mesh_face_distance(meshes, clouds) + loss.point_mesh_edge_distance(meshes, clouds),
        loss.mesh_edge_loss(meshes, 0.5) + loss.mesh_laplacian_smoothing(meshes),
        loss.mesh_normal_consistency(meshes),
    ]
    assert_close(torch.stack(got), loss_table.reference_pytorch3d(points, verts)[2:] / 2)


def test_chamfer_options_newer_than_the_record():
    x, y = torch.tensor([[[0.0], [4], [9]]]), torch.tensor([[[1.0], [7]]])
    lengths = torch.tensor([2])
    (there, back), none = loss.chamfer_distance(x, y, lengths, batch_reduction=None, point_reduction=None)
    assert (there.tolist(), back.tolist(), none) == ([[1, 9, 0]], [[1, 9]], None)
    assert loss.chamfer_distance(x, 2 * y, point_reduction="max")[0] == 25
    assert loss.chamfer_distance(y, x, single_directional=True)[0] == 2.5
    for abs_cosine, expected in ((True, 0), (False, 4)):
        assert loss.chamfer_distance(x, y, None, None, x + 1, -y, abs_cosine=abs_cosine)[1] == expected
    assert loss.chamfer_distance(x, y, weights=torch.zeros(1)) == (0, None)
    assert loss.chamfer_distance(x, y, y_lengths=0 * lengths)[0] == 0


def test_nan_and_overflow_never_score_as_a_match():
    for bad in (torch.nan, 1e30):
        points = torch.full((1, 2, 3), bad)
        assert not loss.chamfer_distance(points, CLOUD.float())[0].isfinite()
        assert not ops.knn_points(points, CLOUD.float()).dists.isfinite().any()
        assert not loss.point_mesh_face_distance(ico_sphere(0), Pointclouds(points)).isfinite()


def test_small_faces_are_exact():
    sphere = ico_sphere(4)
    points, tris = ops.sample_points_from_meshes(sphere, 200)[0], sphere.verts_packed()[sphere.faces_packed()]
    first = torch.tensor([0])
    assert loss.point_mesh_distance.point_face_distance(points, first, tris, first, 200).max() < 1e-13


def test_packed_indices_skip_an_empty_item():
    tris = torch.eye(3) + 10 * torch.arange(4.0)[:, None, None]
    points = tris[[0, 3, 2], 0] + torch.tensor([1.0, 0, 0])
    dists, idx = _C.point_face_dist_forward(points, torch.tensor([0, 1, 1]), tris, torch.tensor([0, 1, 2]), 2)
    assert (dists.tolist(), idx.tolist()) == ([1, 1, 1], [0, 3, 2])


def test_empty_items_add_zero_but_count_in_the_mean():
    sphere, nothing = ico_sphere(0), Meshes([torch.tensor([])], [torch.tensor([])])
    batch, cloud = join_meshes_as_batch([sphere, nothing, sphere]), CLOUD[0].float()
    for function in list(MESH_LOSSES.values())[:4]:
        assert_close(function(batch), function(sphere) * 2 / 3)
        assert function(nothing) == function(Meshes([], [])) == 0
    for function in (loss.point_mesh_face_distance, loss.point_mesh_edge_distance):
        whole = function(batch, Pointclouds([cloud[:0], cloud, cloud]))
        assert_close(whole, function(sphere, Pointclouds([cloud])) / 3)


def test_an_unused_vertex_does_not_tie_the_laplacian_to_the_origin():
    verts, faces = ico_sphere(1).get_mesh_verts_faces(0)
    mesh = Meshes([torch.cat([verts, torch.ones(1, 3)])], [faces])
    moved = mesh.offset_verts(torch.full((3,), 5.0))
    assert_close(loss.mesh_laplacian_smoothing(moved), loss.mesh_laplacian_smoothing(mesh))


def test_farthest_points_pad_and_start_at_random():
    points, lengths = torch.randn(40, 6, 2), torch.tensor([3, 0]).repeat(20)
    chosen, idx = ops.sample_farthest_points(points, lengths, K=7, random_start_point=True)
    assert idx[::2, 0].unique().tolist() == [0, 1, 2]
    assert (idx[1::2] == -1).all() and (idx[:, 3:] == -1).all() and (chosen[idx < 0] == 0).all()
    assert ops.sample_farthest_points(points, K=1, random_start_point=True)[1].max() == 5


def test_textures_come_from_the_meshs_own_sampler():
    class Painted(Meshes):
        textures = "each point's own position"

        def sample_textures(self, fragments):
            corners = self.verts_packed()[self.faces_packed()[fragments.pix_to_face]]
            return (fragments.bary_coords[..., None] * corners).sum(-2)

    batch = join_meshes_as_batch([ico_sphere(0), ico_sphere(1)])
    painted = Painted(batch.verts_list(), batch.faces_list())
    points, colours = ops.sample_points_from_meshes(painted, 9, return_textures=True)
    assert_close(colours, points)


def test_structures_index_copy_and_move():
    batch = join_meshes_as_batch([ico_sphere(0), ico_sphere(1)])
    assert batch.extend(2)[1:].num_verts_per_mesh().tolist() == [12, 42, 42]
    assert [len(mesh.faces_packed()) for mesh in batch] == [20, 80]
    assert torch.equal(
        batch[torch.tensor([False, True])].faces_packed(), batch.split([1, 1])[1].faces_packed()
    )
    doubled = batch.update_padded(2 * batch.verts_padded())
    assert torch.equal(doubled.verts_packed(), batch.scale_verts(2.0).verts_packed())
    assert torch.equal(doubled[0].verts_packed(), batch.scale_verts(torch.tensor([2, 3]))[0].verts_packed())
    before = batch.verts_packed()
    batch.clone().verts_list()[0].zero_()
    assert torch.equal(batch.verts_packed(), before) and batch.to("meta").verts_padded().is_meta
    clouds = Pointclouds(batch.verts_list(), features=batch.verts_normals_padded())
    points, normals, features = clouds.offset(torch.ones(3)).detach().get_cloud(0)
    assert normals is None
    assert_close(points - 1, features)


def test_a_mesh_follows_changes_in_place():
    verts, faces = ico_sphere(0).get_mesh_verts_faces(0)
    mesh = Meshes([verts], [faces])
    before = loss.mesh_edge_loss(mesh)
    verts *= 2
    assert_close(loss.mesh_edge_loss(mesh), 4 * before)
    mesh.faces_padded()[0, 1:] = -1
    assert len(mesh.edges_packed()) == 3


@pytest.mark.parametrize("stream", [io.StringIO, io.BytesIO])
def test_obj_streams(stream):
    verts, faces = ico_sphere(0).get_mesh_verts_faces(0)
    file = stream()
    save_obj(file, verts, faces, decimal_places=2)
    file.seek(0)
    loaded, indices, _ = load_obj(file)
    assert_close((loaded, indices.verts_idx), (verts.round(decimals=2), faces))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.knn_points(CLOUD, CLOUD, norm=3), "Support for 1 or 2 norm."),
        (lambda: ops.knn_points(CLOUD, CLOUD.repeat(2, 1, 1)), "same batch dimension"),
        (lambda: ops.ball_query(CLOUD, CLOUD[..., :2]), "same point dimension"),
        (lambda: ops.ball_query(CLOUD, CLOUD, radius=-1.0), "radius"),
        (lambda: ops.knn_points(CLOUD, CLOUD, torch.tensor([10])), "lengths1 must lie in"),
        (lambda: ops.knn_gather(CLOUD, torch.tensor([[[9]]])), "idx must lie in"),
        (lambda: ops.sample_farthest_points(CLOUD, K=[1, 2]), "K and points must have"),
        (lambda: ops.sample_farthest_points(CLOUD, torch.tensor([1, 2])), "points and lengths must have"),
        (lambda: ops.sample_points_from_meshes(Meshes([], [])), "Meshes are empty."),
        (lambda: ops.sample_points_from_meshes(ico_sphere().scale_verts(torch.nan)), "contain nan or inf."),
        (lambda: ops.sample_points_from_meshes(ico_sphere(), return_textures=True), "not contain textures."),
        (lambda: loss.chamfer_distance(CLOUD, CLOUD, weights=-torch.ones(1)), "cannot be negative"),
        (lambda: loss.chamfer_distance(CLOUD, CLOUD, point_reduction=None), "Batch reduction must be None"),
        (lambda: loss.chamfer_distance(CLOUD, CLOUD, x_normals=CLOUD, point_reduction="max"), "Normals must"),
        (lambda: loss.point_mesh_face_distance(ico_sphere().extend(2), Pointclouds(CLOUD)), "equal sized"),
        (lambda: loss.mesh_laplacian_smoothing(ico_sphere(), "cotangent"), "method must be one of"),
        (lambda: Meshes([CLOUD[0], CLOUD[0, :2]], [torch.tensor([[0, 1, 2]])] * 2), "of their own mesh"),
    ],
)
def test_bad_arguments_raise_value_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
