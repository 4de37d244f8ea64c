"""Hostile random inputs for every search. Meant to run with Taichi's bounds checks on."""

import math
import random
import warnings

import torch

import geomtaichi as gt
from tests.support import reference as ref

SPECIAL = [math.nan, math.inf, -math.inf, 3e38, -3e38, 1e-44, 0.0, 1e20]


def coordinates(rng, *shape):
    x = torch.randn(shape)
    x = rng.choice([x, x.round(), x * 0, x * 0 + 1, x[..., :1].expand(shape), x**15, x + 1e6]).clone()
    x *= rng.choice([1, 1, 1e-35, 1e-6, 1e19])
    if x.numel() and rng.random() < 0.3:
        x.view(-1)[torch.randint(x.numel(), (rng.randint(1, 3),))] = rng.choice(SPECIAL)
    return x.requires_grad_()


def check_neighbors(rng, sizes):
    width = rng.choice([1, 2, 3, 3, 6])
    queries, points = (coordinates(rng, rng.choice([1, 3]), rng.choice(sizes), width) for _ in range(2))
    lengths = torch.randint(points.shape[1] + 1, (3,))
    found = gt.knn(
        queries, points, rng.choice([1, 3, 40]), lengths=lengths, radius=rng.choice([None, 0, 1, 1e30])
    )
    assert (found.index < lengths[:, None, None]).all() and (found.index >= -1).all()
    assert not found.distance[found.index >= 0].isnan().any()
    assert not found.distance[found.index < 0].isfinite().any()
    found.distance.sum().backward()
    assert (gt.farthest_points(points, 5, lengths=lengths) < lengths[:, None]).all()


def check_faces(rng, sizes):
    points, verts = coordinates(rng, rng.choice(sizes), 3), coordinates(rng, rng.choice(sizes[1:]), 3)
    faces = torch.randint(len(verts), (2, rng.choice(sizes), 3))
    faces[1, torch.rand(faces.shape[1]) < rng.random()] = -1
    index = gt.MeshIndex(coordinates(rng, len(verts), 3), faces).refit(verts)
    found = index.closest_point(points[:40])
    loss = found.point.sum() + gt.face_point_distance(points, verts, faces).sum()
    try:
        loss = loss + index.signed_distance(points[:40]).sum()
    except ValueError as error:  # Random faces are often wound against each other.
        assert "has no inside" in str(error)
    loss.backward()
    torch.func.jvp(lambda v: gt.closest_point(points, v, faces).point, (verts,), (verts,))
    if faces.numel() and len(points) and verts.abs().max() < 1e37 and points.abs().max() < 1e37:
        expected = ref.point_face(points[:40].double(), verts.double(), faces[0]).sqrt()
        assert ((found.distance[0] - expected).abs() <= 1e-6 * (expected + verts.abs().max()) + 1e-37).all()


def run(seeds):
    warnings.filterwarnings("ignore", "`torch.jit.script`")  # torch 2.14 says so of its own forward mode.
    for seed in seeds:
        torch.manual_seed(seed)
        rng = random.Random(seed)
        for check in check_neighbors, check_faces:
            try:
                check(rng, [0, 1, 2, 15, 16, 17, 65, 300, 1100])
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
