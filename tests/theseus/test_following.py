"""A cost answers for the tensors that it was given as they are now."""

import pytest
import torch

import geomtaichi as gt
from tests.support.costs import F64, close, layer_of, stretch, th

ours = gt.theseus
VERTS, FACES = gt.ico_sphere(1, dtype=F64)
POINTS = 1.3 * torch.arange(60, dtype=F64).view(20, 3).square().sin()
COSTS = {
    "scan": lambda x, f: ours.ScanMeshCost(x, f, POINTS),
    "depth": lambda x, f: ours.DepthCost(x, f, 0 * POINTS[0], POINTS, POINTS[:, 0].abs()),
    "points": lambda x, f: ours.PointMeshCost(x, gt.ico_sphere(0), faces=f),
    "target": lambda x, f: ours.PointMeshCost(x, gt.Mesh(1.2 * VERTS.float(), f)),
    "moving target": lambda x, f: ours.PointMeshCost(x, gt.MeshIndex(VERTS, f), target=2 * VERTS),
    "laplacian": lambda x, f: ours.LaplacianCost(x, f),
    "arap": lambda x, f: ours.ArapCost(x, f, VERTS),
    "landmarks": lambda x, f: ours.LandmarkCost(x, f[:20, 0], POINTS),
    "element": lambda x, f: ours.ElementCost(x, f[:, :2], stretch, data=[VERTS.new_ones(80)]),
    "collision": lambda x, f: ours.CollisionCost(x, f, VERTS + 0.9, f, margin=0.1),
    "self collision": lambda x, f: ours.SelfCollisionCost(x, f, margin=0.1),
}


def free():
    return th.Vector(tensor=(VERTS + 0.05 * (9 * VERTS).sin()).view(1, -1), name="verts")


@pytest.mark.parametrize("kind", COSTS)
def test_indices_that_change_in_place(kind):
    faces, other = FACES.clone(), torch.arange(42).roll(5)[FACES]
    cost = COSTS[kind](free(), faces)
    before = cost.jacobians()
    faces.numpy()[:] = other.numpy()
    expected = COSTS[kind](free(), other).jacobians()
    close(cost.jacobians(), expected)
    assert not torch.equal(before[1], expected[1])
    faces[0] = 42
    with pytest.raises(ValueError, match=r"must lie in \[0, 41\]"):
        cost.error()


def test_a_solver_follows_new_faces():
    faces, other = FACES.clone(), torch.arange(42).roll(5)[FACES]
    start = {"verts": free().tensor}

    def layer(faces):
        verts = free()
        return layer_of([COSTS[kind](verts, faces) for kind in ("scan", "arap", "landmarks")])

    kept = layer(faces)
    kept(start)
    faces.copy_(other)
    close(kept(start)[0], layer(other)(start)[0], 1e-8)


def test_arap_refuses_another_number_of_edges():
    faces = FACES.clone()
    cost = COSTS["arap"](free(), faces)
    faces[:20] = -1
    with pytest.raises(ValueError, match="number of edges"):
        cost.error()


@pytest.mark.parametrize("frozen", [False, True])
def test_an_index_in_another_precision_is_followed_through_a_load(frozen):
    index, other = gt.MeshIndex(VERTS.float(), FACES, frozen=frozen), gt.MeshIndex(2 * VERTS, FACES % 30)
    cost = ours.RigidMeshCost(th.SE3(dtype=F64), POINTS, index)
    cost.error()
    index.load_state_dict(other.state_dict())
    close(cost.error()[0], gt.point_face_distance(POINTS, index.verts, index.faces))


def test_a_shared_model_is_evaluated_afresh_for_any_cost():
    template, faces = VERTS.clone(), FACES
    model = ours.MeshModel(lambda sizes: template * sizes[:, None], [th.Vector(tensor=VERTS.new_ones(1, 3))])
    smooth, pinned = ours.LaplacianCost(model, faces), ours.LandmarkCost(model, torch.arange(42), VERTS)
    smooth.error(), smooth.jacobians()
    template *= 2
    close(pinned.error().view(-1, 3), VERTS)
    close(pinned.jacobians()[0][0].sum(-1).view(-1, 3), template)
