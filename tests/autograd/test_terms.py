"""The kernels of the terms against their twins in torch, on meshes with every kind of flaw."""

import pytest
import torch
from torch import func
from torch.testing import assert_close

import geomtaichi as gt
from geomtaichi.autograd.functions import edges, terms
from geomtaichi_kernels.runtime import launch
from tests.support.recording import recorded


def sampled(verts, rest, faces):
    torch.manual_seed(1)
    return gt.sample_surface(verts, faces, 70).points


def each(loss, **options):
    return lambda verts, rest, faces: loss(verts, faces, reduction="none", **options)


CALLS = {
    "edge": each(gt.edge_loss),
    "edge to a length": each(gt.edge_loss, target_length=0.3),
    "uniform": each(gt.laplacian_loss),
    "cotangent": each(gt.laplacian_loss, method="cotangent", squared=False),
    "bend": each(gt.normal_consistency_loss),
    "arap": lambda *mesh: gt.arap_loss(*mesh, reduction="none"),
    "cotangent arap": lambda *mesh: gt.arap_loss(*mesh, method="cotangent", reduction="none"),
    "face normals": lambda verts, rest, faces: gt.face_normals(verts, faces),
    "area normals": lambda verts, rest, faces: gt.vertex_normals(verts, faces),
    "angle normals": lambda verts, rest, faces: gt.vertex_normals(verts, faces, weighting="angle"),
    "samples": sampled,
    "chamfer": lambda verts, rest, faces: gt.chamfer_loss(verts, rest, reduction="none"),
    "point to mesh": lambda verts, rest, faces: gt.point_mesh_loss(
        rest, verts, faces, lengths=torch.tensor([42, 9]), squared=False, reduction="none"
    ),
}
ON_MESH = list(CALLS)[:-2]


def flawed(dtype):
    """Two shapes that share a rest pose, with a fin, a collapsed face, padding and an unused vertex."""
    verts, faces = gt.ico_sphere(1)
    verts = torch.cat([verts, torch.tensor([[0.3, 1.4, 0.2], [5, 5, 5]])]).to(dtype)
    a, b, _ = faces[0].tolist()
    faces = torch.cat([faces[:40], torch.tensor([[-1] * 3, [a, b, 42], [a, a, b]]), faces[43:]])
    return verts + 0.05 * torch.randn(2, *verts.shape, dtype=dtype), 1.2 * verts.flip(-1), faces


def derivatives(call, verts, rest, faces):
    def wave(x):
        return torch.arange(x.numel(), dtype=x.dtype).view(x.shape).cos()

    value, pull = func.vjp(lambda *xs: call(*xs, faces), verts, rest)
    tangent = func.jvp(lambda *xs: call(*xs, faces), (verts, rest), (wave(verts), wave(rest)))[1]
    return value, tangent, *pull(wave(value))


def check_against_twin(name, mesh, monkeypatch):
    before = launch.launches["terms_adjoint"]
    got = derivatives(CALLS[name], *mesh)
    assert launch.launches["terms_adjoint"] > before
    monkeypatch.setattr(terms, "reaches", lambda tensor: False)
    for ours, twin in zip(got, derivatives(CALLS[name], *mesh)):
        assert_close(ours, twin, rtol=0, atol=300 * torch.finfo(ours.dtype).eps * float(twin.abs().max()))


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_agrees_with_its_twin(device, name, monkeypatch):
    check_against_twin(name, flawed(torch.float32), monkeypatch)


@pytest.mark.parametrize("name", ["cotangent", "samples", "point to mesh"])
def test_repeatable_sums_agree_too(device, name, monkeypatch):
    torch.use_deterministic_algorithms(True)
    try:
        check_against_twin(name, flawed(torch.float64), monkeypatch)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["bend", "arap", "samples"])
def test_a_large_mesh_gives_the_same_bits_on_any_number_of_threads(name, monkeypatch):
    rest, faces = gt.ico_sphere(6, dtype=torch.float64)
    mesh, threads = (rest + 1e-3 * torch.randn_like(rest), rest, faces), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = derivatives(CALLS[name], *mesh)
    finally:
        torch.set_num_threads(threads)
    assert_close(derivatives(CALLS[name], *mesh), alone, rtol=0, atol=0)


def test_counted_edges_equal_sorted_ones():
    gt.knn(torch.ones(1, 3), torch.ones(1, 3))
    before = launch.launches["sort_edges"]
    for shape, vertices in [((1, 3), 1), ((50, 3), 9), ((2, 3, 400, 3), 300)]:
        faces = torch.randint(vertices, shape)
        faces[..., 3::7, :] = -1
        assert_close(edges.find_edges(faces), edges.by_sorting(faces))
    assert launch.launches["sort_edges"] == before + 3


def test_a_forked_worker_can_still_sample_and_regularise():
    def everything(_):
        return [CALLS[name](*mesh) for name in ON_MESH]

    mesh = flawed(torch.float32)
    here = everything(None)
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=everything, multiprocessing_context="fork"
    )
    assert_close(next(iter(loader)), here, rtol=1e-4, atol=1e-5)


def test_a_fitting_step_takes_few_torch_ops():
    verts, faces = gt.ico_sphere(3)
    verts.requires_grad_()

    def step():
        loss = gt.chamfer_loss(gt.sample_surface(verts, faces, 500).points, targets)
        loss = loss + gt.edge_loss(verts, faces) + 0.1 * gt.laplacian_loss(verts, faces)
        (loss + 0.01 * gt.normal_consistency_loss(verts, faces)).backward()

    targets = torch.randn(500, 3)
    step()
    with recorded() as record:
        step()
    assert 0 < record.working <= 100
