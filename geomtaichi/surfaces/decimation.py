"""The passes of decimation. If the result crosses itself, it goes on from the last pass that does not, and
refuses each collapse that would make a crossing (Gumhold, Borodin and Klein, 2003)."""

from copy import copy

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.ops import self_intersections
from geomtaichi.surfaces.editing import Edited, Original
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.surfaces import quadrics
from geomtaichi_kernels.surfaces.corners import for_vertices


def decimated(backend: Backend, old: Original, count: int, allow_intersections: bool) -> Edited:
    passes = _Decimation(backend, old).passes(count, False)
    if allow_intersections or not passes[-1].crossing().any() or passes[0].crossing().any():
        return passes[-1]
    return next(mesh for mesh in passes[-2::-1] if not mesh.crossing().any()).passes(count, True)[-1]


class _Decimation(Edited):
    """Its `points` hold their quadrics."""

    def __init__(self, backend: Backend, old: Original) -> None:
        super().__init__(backend, pad(old.points.double(), (0, quadrics.WIDTH - 3)), old.faces)
        self.old = old
        self.points[:, 3] = len(self.points) ** -0.5  # The length by which a face is judged to have no area.
        self.find_features(None)
        for_vertices(backend, quadrics.sum_planes, (), self.linked())

    def crossing(self) -> Tensor:
        """(V,): whether a vertex is on a face that crosses another."""
        points, faces = self.mesh
        faces = faces[faces[:, 0] >= 0]
        pairs = self_intersections(torch.add(*self.old.under(points)), faces)
        return faces[pairs].flatten().bincount(minlength=len(points)) > 0

    def passes(self, count: int, guarded: bool) -> list["_Decimation"]:
        """This mesh and ever smaller ones, down to `count` faces or as near as it gets."""
        meshes = [self]
        while (surplus := len(meshes[-1].faces) - count) > 0:
            mesh = copy(meshes[-1])
            mesh.points, mesh.faces = mesh.points.clone(), mesh.faces.clone()
            arrays = mesh.surveyed()
            # Most collapses remove two faces. The lists are renewed before they are mostly dead corners.
            collapses = min((surplus + 1) // 2, len(mesh.points) // 2)
            if not quadrics.shrink(self.backend, arrays, collapses, mesh.crossing if guarded else None):
                break
            mesh.compact(arrays)
            meshes.append(mesh)
        return meshes
