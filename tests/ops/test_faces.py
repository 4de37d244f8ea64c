import math

import pytest
import torch

import geomtaichi as gt
from tests.support import reference as ref
from tests.support import scenes


def close(got, expected, tolerance):
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=float(tolerance))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1e6, 0), (1, 3000), (1e25, 0), (1e-25, 0)])
@pytest.mark.parametrize("mesh", scenes.MESHES)
def test_float32_is_exact_to_rounding(mesh, scale, shift, device):
    verts, faces = mesh()
    points, verts = ((x + shift) * scale for x in (scenes.queries_for(verts, faces), verts))
    tolerance = 4e-7 * (verts.double().amax(0) - verts.double().amin(0)).norm()
    squared = ref.all_pairs(points.double(), verts.double(), faces)[0]
    found = gt.closest_point(points, verts, faces)
    close(found.distance, squared.amin(1).sqrt(), tolerance)
    close(found.distance, squared.gather(1, found.face[:, None])[:, 0].sqrt(), tolerance)
    close(gt.face_point_distance(points, verts, faces), squared.amin(0).sqrt(), tolerance)

    assert (found.barycentric >= 0).all()
    close(found.barycentric.sum(1), torch.ones(len(points)), 2e-7)
    offset = (found.barycentric[..., None] * (verts[faces[found.face]].double() - points[:, None])).sum(1)
    close(offset.norm(dim=1), found.distance, tolerance)
    close(found.point, points + offset, tolerance + 1.2e-7 * shift)


@pytest.mark.parametrize("mesh", [scenes.sphere, scenes.collapsed, scenes.mixed_sizes, scenes.lattice])
@pytest.mark.parametrize("power", [0, -600, 600])
def test_float64_is_exact_to_rounding(mesh, power, device):
    verts, faces = mesh()
    verts = verts.double()
    points, scale = scenes.queries_for(verts, faces), 2.0**power
    got = gt.point_face_distance(points * scale, verts * scale, faces) / scale
    close(got, ref.point_face(points, verts, faces).sqrt(), 1e-14)


def test_a_tiny_face_in_a_large_mesh(device):
    corners = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])
    verts, faces = scenes.soup(torch.stack([corners * 1e-9, corners * 1e6 + 1e6]))
    points = torch.tensor([[0.25, 0.25, 0.5], [2, 0, 0]]) * 1e-9
    torch.testing.assert_close(
        gt.point_face_distance(points, verts, faces), torch.tensor([5e-10, 1e-9]), rtol=1e-6, atol=0
    )


def test_the_lowest_face_wins_a_tie(device):
    verts, faces = scenes.lattice()
    points = torch.cartesian_prod(*[torch.arange(-2, 19) / 2] * 2, torch.tensor([0.0, 1.5]))
    expected = ref.all_pairs(points.double(), verts.double(), faces)[0]
    assert torch.equal(gt.closest_point(points, verts, faces).face, expected.argmin(1))


@pytest.mark.parametrize("mesh", [scenes.sphere, scenes.duplicates])
def test_the_winner_has_the_least_reported_distance(mesh, device, on_cuda):
    verts, faces = mesh()
    points = torch.randn(200, 3) * 2
    each = gt.point_face_distance(points, verts, faces[:, None], squared=True)
    face = gt.closest_point(points, verts, faces).face
    if on_cuda:  # The contract promises this only to rounding there.
        torch.testing.assert_close(
            each.gather(0, face[None])[0].sqrt(), each.amin(0).sqrt(), rtol=0, atol=1e-6
        )
    else:
        assert torch.equal(face, each.argmin(0))


@pytest.mark.parametrize("count", [1, 3, 4, 5, 16, 17, 64, 65, 257, 4097])
def test_every_size_of_tree(count, device):
    verts, faces = scenes.soup(torch.randn(count, 1, 3) + 0.1 * torch.randn(count, 3, 3))
    points = torch.randn(25, 3)
    close(
        gt.point_face_distance(points, verts, faces),
        ref.point_face(points.double(), verts.double(), faces).sqrt(),
        1e-6,
    )


def test_batches_broadcast_and_items_are_independent(device):
    verts, faces = scenes.sphere()
    verts = verts * torch.tensor([1, 1e-3, 50])[:, None, None]
    ragged = faces.repeat(3, 1, 1)
    ragged[1, 40:], ragged[2, ::3] = -1, -1
    points = torch.randn(2, 1, 50, 3, requires_grad=True)
    verts.requires_grad_()
    together = gt.closest_point(points, verts, ragged)
    total = 0
    for i in range(2):
        for j in range(3):
            kept = (ragged[j, :, 0] >= 0).nonzero()[:, 0]
            alone = gt.closest_point(points[i, 0], verts[j], ragged[j, kept])
            assert torch.equal(together.face[i, j], kept[alone.face])
            assert all(torch.equal(together[k][i, j], alone[k]) for k in (0, 1, 3))
            total = total + alone.distance.sum() + alone.point.sum()
    got = torch.autograd.grad(together.distance.sum() + together.point.sum(), (points, verts))
    torch.testing.assert_close(got, torch.autograd.grad(total, (points, verts)))


def test_ragged_faces_against_ragged_clouds(device):
    verts, faces = scenes.sphere()
    faces[5] = -1
    points, lengths = torch.randn(3, 40, 3), torch.tensor([40, 7, 0])
    points[1, 7:] = math.nan
    got = gt.face_point_distance(points, verts, faces, lengths=lengths, squared=True)
    for i in 0, 1:
        expected = ref.face_point(points[i, : lengths[i]].double(), verts.double(), faces.abs())
        expected[5] = math.inf
        close(got[i], expected, 1e-5)
    assert got[2].isposinf().all()


def test_edges(device):
    verts, faces = scenes.sphere()
    edges = torch.cat([gt.mesh_edges(faces), torch.tensor([[3, 3]])])
    points = scenes.queries_for(verts, faces)
    expected = ref.all_pairs(points.double(), verts.double(), edges[:, [0, 1, 1]])[0].sqrt()
    close(gt.point_edge_distance(points, verts, edges), expected.amin(1), 5e-7)
    close(gt.edge_point_distance(points, verts, edges), expected.amin(0), 5e-7)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_gradient_on_a_face_is_its_normal(scale, device):
    verts, faces = scenes.sphere()
    verts = (verts * scale).requires_grad_()
    points = torch.cat([verts[faces].mean(1), verts]).detach().requires_grad_()
    found = gt.closest_point(points, verts, faces)
    by_point, by_vertex = torch.autograd.grad(found.distance.sum(), (points, verts))
    a, b, c = verts[faces[found.face]].double().unbind(1)
    normals = torch.nn.functional.normalize(ref.cross(b - a, c - a), eps=0)
    close(ref.dot(by_point, normals).abs(), torch.ones(len(points)), 1e-6)
    close(by_point[len(faces) :], normals[len(faces) :], 1e-5)
    shares = -found.barycentric.detach()[..., None] * by_point[:, None]
    close(
        by_vertex,
        torch.zeros_like(verts).index_add(0, faces[found.face].flatten(), shares.flatten(0, 1)),
        1e-5,
    )


def test_derivatives_at_distance_zero(device):
    verts = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])
    points = torch.tensor([[0.25, 0.25, 0], [0.5, 0, 0], [1, 0, 0]])

    def total(p, faces, squared=False):
        return gt.point_face_distance(p, verts, torch.tensor(faces), squared=squared).sum()

    assert torch.func.grad(total)(points, [[0, 2, 1]]).tolist() == [[0, 0, -1]] * 3
    assert not torch.func.grad(total)(points[1:], [[0, 1, 1]]).any()
    assert torch.func.hessian(total)(points, [[0, 1, 2]]).isfinite().all()
    hessian = torch.func.hessian(total)(points[:1], [[0, 1, 2]], True)
    torch.testing.assert_close(hessian.view(3, 3), torch.diag(torch.tensor([0.0, 0, 2])))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_float32_derivatives_at_any_scale(scale, device):
    verts, faces = scenes.sphere()
    points, verts = torch.randn(6, 3) * 2 * scale, verts * scale

    def derivatives(distance, points, verts):
        by_vertex = torch.func.grad(lambda v: distance(points, v, faces).sum())(verts)
        return by_vertex, torch.func.hessian(lambda p: distance(p, verts, faces).sum())(points) * scale

    expected = derivatives(lambda *a: ref.point_face(*a).sqrt(), points.double(), verts.double())
    for got, wanted in zip(derivatives(gt.point_face_distance, points, verts), expected):
        close(got, wanted, 1e-4)


@pytest.mark.parametrize("signed", [False, True])
def test_jacobian_blocks_equal_jacrev(signed, device):
    verts, faces = scenes.sphere()
    points, distance = torch.randn(2, 20, 3), gt.signed_distance if signed else gt.point_face_distance
    for found in (
        gt.point_face_jacobian(points, verts, faces, signed=signed),
        gt.MeshIndex(verts, faces).jacobian(points, signed=signed),
    ):
        corners = found.corners
        assert torch.equal(corners, faces[gt.closest_point(points, verts, faces).face])
        assert torch.equal(found.distance, distance(points, verts, faces))
        for place, wrt in enumerate(["points", "verts"]):
            dense = torch.func.vmap(torch.func.jacrev(distance, place), (0, None, None))(points, verts, faces)
            torch.testing.assert_close(found.sparse(wrt).to_dense(), dense.flatten(-2))


def test_sparse_jacobian_without_faces_and_after_vmap(device):
    verts, faces = scenes.box()
    points = torch.randn(2, 4, 3)
    nothing = gt.point_face_jacobian(points, verts, faces[:0])
    assert nothing.corners.eq(-1).all() and not nothing.sparse().to_dense().any()
    mapped = torch.func.vmap(lambda p: gt.point_face_jacobian(p, verts, faces))(points)
    expected = gt.point_face_jacobian(points, verts, faces).sparse().to_dense()
    assert torch.equal(mapped.sparse().to_dense(), expected)
    assert torch.equal(mapped.sparse(num_verts=9).to_dense(), torch.nn.functional.pad(expected, (0, 3)))
