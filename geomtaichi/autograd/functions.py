"""The three differentiable families. Each runs hand-written forward, adjoint and tangent kernels."""

from typing import Any

from torch import Tensor

from geomtaichi.autograd import formulas
from geomtaichi.autograd.batching import vmap_rule
from geomtaichi.autograd.derivatives import Recording
from geomtaichi.autograd.family import Family
from geomtaichi_kernels.evaluate import faces, neighbors, paired


def _face_outputs(options: tuple[int, int], hits: Tensor) -> list[tuple[int, ...]]:
    count = hits.shape[-2]
    return [(count,), (count, 3), (count, 3)] if options[1] else [(count,)]


PAIRED = Family("paired", paired, formulas.paired, lambda _, x: [x.shape[-2:-1]])
NEIGHBORS = Family(
    "neighbors", neighbors, formulas.neighbors, lambda _, h: [h.shape[-2:]], lambda h: h.shape[-1]
)
FACES = Family("faces", faces, formulas.faces, _face_outputs, lambda _: 3)


class PointDistance(Recording):
    """Options (squared,). x, y (..., P, D) give distance (..., P)."""

    @staticmethod
    def forward(options: tuple[int], x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return PAIRED.forward(options, x, y)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return PAIRED.backward(ctx, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return PAIRED.jvp(ctx, tangents)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(PointDistance, info.batch_size, dims, *args)


class NeighborDistance(Recording):
    """Options (squared, norm). Hits (..., P, K), queries and points give distance (..., P, K)."""

    @staticmethod
    def forward(
        options: tuple[int, int], hits: Tensor, queries: Tensor, points: Tensor
    ) -> tuple[Tensor, ...]:
        return NEIGHBORS.forward(options, hits, queries, points)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return NEIGHBORS.backward(ctx, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return NEIGHBORS.jvp(ctx, tangents)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(NeighborDistance, info.batch_size, dims, *args)


class PointFaceDistance(Recording):
    """Options (squared, full). Hits (..., P, 4), points and verts give distance (..., P) and, if
    `full`, the nearest points and their barycentric weights (..., P, 3)."""

    @staticmethod
    def forward(options: tuple[int, int], hits: Tensor, points: Tensor, verts: Tensor) -> tuple[Tensor, ...]:
        return FACES.forward(options, hits, points, verts)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return FACES.backward(ctx, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return FACES.jvp(ctx, tangents)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return vmap_rule(PointFaceDistance, info.batch_size, dims, *args)
