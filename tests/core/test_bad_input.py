"""Unusual input works, and wrong input is refused by name."""

import math

import numpy as np
import pytest
import torch
import trimesh

import geomtaichi as gt
from tests.support import reference as ref
from tests.support import scenes


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_query_spoils_its_own_row(bad, device):
    verts, faces = scenes.sphere()
    clean = torch.randn(40, 3)
    points = clean.clone()
    points[7, 1] = bad
    good = torch.arange(40) != 7
    searches = [
        lambda p, v: gt.closest_point(p, v, faces)[1:3],
        lambda p, v: gt.knn(p, v, 3),
        lambda p, v: gt.knn(p.repeat(1, 2), v.repeat(1, 2), 3),
        lambda p, v: (gt.signed_distance(p, v, faces), None),
        lambda p, v: (gt.point_distance(p, v[:40]), None),
    ]
    for search in searches:
        distance, index = search(points.requires_grad_(), verts.requires_grad_())
        assert distance[7].isnan().all() and (index is None or index[7].eq(-1).all())
        assert torch.equal(distance[good], search(clean, verts)[0][good])
        (gradient,) = torch.autograd.grad(distance.sum(), points, retain_graph=True)
        assert gradient[7].isnan().all() and gradient[good].isfinite().all()
        assert all(g.isfinite().all() for g in torch.autograd.grad(distance[good].sum(), (points, verts)))
        hessian = torch.func.hessian(lambda p, s=search: s(p, verts)[0][good].sum())(points)
        assert hessian.isfinite().all()
        assert torch.func.jvp(lambda p, s=search: s(p, verts)[0], (points,), (clean,))[1][7].isnan().all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_target_spoils_its_own_batch_item(bad, device):
    verts, faces = scenes.sphere()
    points, batch = torch.randn(9, 3), torch.cat([verts, verts[:1]]).repeat(3, 1, 1)
    batch[1, 50, 2] = batch[2, -1, 0] = bad  # No face uses the last vertex.
    found = gt.closest_point(points, batch, faces)
    assert found.face[1].eq(-1).all() and all(
        x[1].isnan().all() for x in (found.point, found.distance, found.barycentric)
    )
    assert torch.equal(found.distance[::2], gt.point_face_distance(points, verts, faces).expand(2, -1))
    for copies in 1, 2:
        near = gt.knn(points.repeat(1, copies), batch.repeat(1, 1, copies), 2)
        assert (
            near.distance[0].isfinite().all()
            and near.distance[1:].isnan().all()
            and near.index[1:].eq(-1).all()
        )
    assert torch.equal(gt.face_point_distance(points, batch[1], faces).isnan(), (faces == 50).any(1))
    assert gt.face_point_distance(batch[1], verts, faces).isnan().all()


def test_empty_inputs(device):
    verts, faces = scenes.box()
    points, verts = torch.randn(4, 3, requires_grad=True), verts.requires_grad_()
    assert [tuple(x.shape) for x in gt.closest_point(points[:0], verts, faces)] == [
        (0, 3),
        (0,),
        (0,),
        (0, 3),
    ]
    assert gt.knn(torch.empty(0, 4, 3), verts, 2).index.shape == (0, 4, 2)
    assert gt.knn(torch.empty(0, 5), torch.ones(3, 5), 2).index.shape == (0, 2)
    assert gt.signed_distance(points, torch.empty(0, 8, 3), faces).shape == (0, 4)
    assert gt.face_point_distance(points, verts, faces[:0]).shape == (0,)
    assert gt.closest_point(points, verts, faces[:0]).face.eq(-1).all()
    for missing in [
        lambda p, v: gt.point_face_distance(p, v[:0], faces[:0]),
        lambda p, v: gt.signed_distance(p, v, torch.full_like(faces, -1)),
        lambda p, v: gt.face_point_distance(p[:0], v, faces),
        lambda p, v: gt.knn(p, v[:0], 2).distance,
        lambda p, v: gt.knn(p.repeat(1, 2), v[:0].repeat(1, 2)).distance,
        lambda p, v: gt.MeshIndex(v, faces[:0]).refit().distance(p),
        lambda p, v: gt.point_face_distance(p[:0], v, faces),
    ]:
        assert missing(points, verts).isposinf().all()
        assert not any(g.any() for g in torch.autograd.grad(missing(points, verts).sum(), (points, verts)))
        assert not torch.func.hessian(lambda p, f=missing: f(p, verts).sum())(points[:1]).any()


def test_identical_points_and_points_on_a_line(device):
    same = torch.ones(200_000, 3)
    assert gt.knn(same[:20_000] * torch.rand(20_000, 1).round(), same, 3).index.eq(torch.arange(3)).all()
    line = torch.arange(200_000.0)[:, None] * torch.tensor([1.0, 2, 0])
    assert torch.equal(gt.knn(line[::50] + 0.25, line).index[:, 0], torch.arange(0, 200_000, 50))
    found = gt.closest_point(torch.randn(20_000, 3), same, torch.arange(180_000).view(-1, 3))
    assert not found.face.any() and found.point.eq(1).all()


def test_a_query_whose_square_overflows(device):
    verts, faces = scenes.sphere()
    points = torch.randn(10, 3) * 1e36
    gradient = torch.func.grad(lambda p: gt.signed_distance(p, verts, faces).sum())(points)
    expected = points.double().norm(dim=1)
    torch.testing.assert_close(gt.signed_distance(points, verts, faces), expected.float())
    torch.testing.assert_close(gradient, (points / expected[:, None]).float())


@pytest.mark.parametrize("kind", [torch.uint8, torch.int16, torch.int32, torch.uint32, torch.uint64])
def test_any_strides_and_index_dtype(kind, device):
    verts, faces = scenes.sphere()
    points = torch.randn(3, 41)[:, 1::2].T
    got = gt.point_face_distance(points, verts.T.contiguous().T, faces.T.to(kind).contiguous().T)
    assert torch.equal(got, gt.point_face_distance(points.contiguous(), verts, faces))
    assert torch.equal(
        gt.knn(points, verts, lengths=torch.tensor(9).to(kind)).index, ref.knn(points, verts[:9], 1)[1]
    )


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (torch.half, torch.half, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.half, torch.double, torch.double),
    ],
)
def test_precisions_promote(first, second, result, device):
    points, cloud = torch.randn(5, 3).to(first).requires_grad_(), torch.randn(9, 3).to(second)
    distance = gt.knn(points, cloud).distance
    torch.testing.assert_close(distance, ref.knn(points.to(result), cloud.to(result), 1)[0])
    assert torch.autograd.grad(distance.sum(), points)[0].dtype == first


def with_row(faces, *row):
    return torch.cat([faces, torch.tensor([row])])


REFUSALS = [
    (
        lambda p, v, f: gt.closest_point(p.tolist(), v, f),
        TypeError,
        "points must be a torch.Tensor, got list",
    ),
    (
        lambda p, v, f: gt.closest_point(p[:, :2], v, f),
        ValueError,
        r"points must have shape \(..., P, 3\), got \(5, 2\)",
    ),
    (lambda p, v, f: gt.closest_point(p, v[0], f), ValueError, "verts must have shape"),
    (
        lambda p, v, f: gt.closest_point(p, v.long(), f),
        TypeError,
        "verts must have a floating-point dtype, got torch.int64",
    ),
    (lambda p, v, f: gt.closest_point(p, v, f.float()), TypeError, "faces must have an integer dtype"),
    (lambda p, v, f: gt.closest_point(p, v.to("meta"), f), ValueError, "expected meta"),
    (
        lambda p, v, f: gt.closest_point(p.expand(2, 5, 3), v.expand(3, 8, 3), f),
        ValueError,
        r"points has \(2,\), verts has \(3,\)",
    ),
    (
        lambda p, v, f: gt.closest_point(p, v, with_row(f, 0, 1, 8)),
        ValueError,
        r"faces must lie in \[0, 7\].* got 8",
    ),
    (lambda p, v, f: gt.closest_point(p[:0], v, with_row(f, 0, 1, 2**32)), ValueError, "got 4294967296"),
    (lambda p, v, f: gt.MeshIndex(v, with_row(f, 0, -1, -1)), ValueError, "whole row of -1"),
    (lambda p, v, f: gt.face_point_distance(p, v, with_row(f, -2, -2, -2)), ValueError, "faces must lie in"),
    (lambda p, v, f: gt.point_edge_distance(p, v, f[:, :2] + 5), ValueError, "edges must lie in"),
    (
        lambda p, v, f: gt.knn(p, v, lengths=torch.tensor(9)),
        ValueError,
        r"lengths must lie in \[0, 8\]; got 9",
    ),
    (
        lambda p, v, f: gt.knn(p.repeat(1, 2), v.repeat(1, 2), lengths=torch.tensor([-1])),
        ValueError,
        "lengths must lie in",
    ),
    (lambda p, v, f: gt.knn(p[:, :2], v), ValueError, r"queries must have shape \(..., P, 3\)"),
    (lambda p, v, f: gt.knn(p[:, :0], v[:, :0]), ValueError, "at least one coordinate"),
    (lambda p, v, f: gt.knn(p, v, 0), ValueError, "k must be at least 1"),
    (lambda p, v, f: gt.knn(p, v, 1.5), TypeError, "k must be an int"),
    (lambda p, v, f: gt.knn(p, v, norm=3), ValueError, "norm must be one of 1, 2"),
    (lambda p, v, f: gt.knn(p, v, radius=-1), ValueError, "radius must be at least 0"),
    (lambda p, v, f: gt.knn(p, v, radius=math.nan), ValueError, "radius must be at least 0"),
    (lambda p, v, f: gt.point_distance(p, v), ValueError, "must broadcast"),
    (lambda p, v, f: gt.knn(p, v, 2**29), ValueError, r"2\^31"),
    (lambda p, v, f: gt.closest_point(p[:1].expand(2**30, 3), v, f), ValueError, r"2\^31"),
    (lambda p, v, f: gt.knn(p, v[:1].expand(2**30, 3)), ValueError, r"2\^31"),
    (lambda p, v, f: gt.closest_point(p, v, f[:1].expand(2**29, 3)), ValueError, "at most"),
    (
        lambda p, v, f: torch.func.vmap(gt.point_distance, (0, None))(
            p[0].expand(2**20, 1, 3), v.repeat(2**9, 1)
        ),
        ValueError,
        "chunk_size",
    ),
]


@pytest.mark.parametrize(("attempt", "error", "message"), REFUSALS)
def test_refusals_name_the_cause(attempt, error, message, device):
    with pytest.raises(error, match=message):
        attempt(torch.randn(5, 3), *scenes.box())


def test_a_dense_jacobian_over_the_limit_is_refused(device):
    verts, faces = scenes.box()
    verts = torch.cat([verts, torch.zeros(400_000, 3)])
    with pytest.raises(ValueError, match=r"2\^31.*chunk_size"):
        torch.func.jacrev(gt.point_face_distance, 1)(torch.randn(2000, 3), verts, faces)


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
