"""Costs, layers and checks for the tests of theseus."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import geomtaichi as gt

th = pytest.importorskip("theseus")

from geomtaichi.theseus import (  # noqa: E402
    ArapCost,
    ElementCost,
    LandmarkCost,
    LaplacianCost,
    PointMeshCost,
    ScanMeshCost,
    SparseSolver,
)

F64 = torch.float64


SOLVERS = SparseSolver, th.CholeskyDenseSolver


def close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def moved(pose, points):
    return points @ pose[..., :3].mT + pose[..., None, :, 3]


def stretch(corners, length):
    return (corners[0] - corners[1]).norm() - length


class Scene:
    """A bumpy sphere that is to become an ellipsoid."""

    def __init__(self, level=1, batch=2, dtype=F64, count=60):
        self.rest, self.faces = gt.ico_sphere(level, dtype=dtype)
        self.rest = self.rest + 0.02 * torch.randn_like(self.rest) / level
        self.target = 1.1 * gt.ico_sphere(2, dtype=dtype).verts * self.rest.new_tensor([1, 0.8, 0.7])
        self.index = gt.MeshIndex(self.target, gt.ico_sphere(2).faces)
        self.scan = gt.sample_surface(self.target.expand(batch, -1, -1), self.index.faces, count).points
        self.start = (self.rest + 0.03 / level * torch.randn(batch, *self.rest.shape, dtype=dtype)).flatten(1)
        self.verts = th.Vector(tensor=self.start, name="verts")
        self.edges = gt.mesh_edges(self.faces)
        self.lengths = (self.rest[self.edges[:, 0]] - self.rest[self.edges[:, 1]]).norm(dim=-1)
        self.marked = torch.tensor([3, 17, 8])

    def cost(self, kind, **options):
        verts, faces = self.verts, self.faces
        return {
            "points": lambda: PointMeshCost(verts, self.index, **options),
            "scan": lambda: ScanMeshCost(verts, faces, self.scan, **options),
            "laplacian": lambda: LaplacianCost(verts, faces, self.rest, **options),
            "arap": lambda: ArapCost(verts, faces, self.rest, **options),
            "landmarks": lambda: LandmarkCost(verts, self.marked, 1.2 * self.rest[self.marked], **options),
            "element": lambda: ElementCost(verts, self.edges, stretch, data=[self.lengths], **options),
        }[kind]()

    def usual(self, stiffness=1.0):
        return [self.cost("points"), self.cost("scan"), self.cost("laplacian", cost_weight=stiffness)]


KINDS = ["points", "scan", "laplacian", "arap", "landmarks", "element"]


def layer_of(costs, solver=SparseSolver, steps=3, optimizer=th.LevenbergMarquardt, vectorize=True, **options):
    like = costs[0].optim_var_at(0)
    objective = th.Objective(dtype=like.dtype)
    objective.to(like.device)
    for cost in costs:
        objective.add(cost)
    settings = {"max_iterations": steps, "abs_err_tolerance": 0, "rel_err_tolerance": 0}
    return th.TheseusLayer(optimizer(objective, solver, linear_solver_kwargs=options, **settings), vectorize)


def check_against_autodiff(cost):
    jacobians, error = cost.jacobians()
    close(error, cost.error())
    assert error.shape[1] == cost.dim()
    for variable, jacobian in zip(cost.optim_vars, jacobians, strict=True):
        start = variable.copy()

        def error_at(tensor, variable=variable):
            variable.tensor = tensor
            return cost.error()

        full = torch.autograd.functional.jacobian(error_at, start.tensor, vectorize=True)
        variable.tensor = start.tensor
        close(jacobian, start.project(full[[0, 1], :, [0, 1]], is_sparse=True))


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.size = max([self.size, *(x.untyped_storage().nbytes() // x.element_size() for x in tensors)])
        return result
