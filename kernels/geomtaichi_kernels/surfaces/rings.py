"""What a vertex of a remeshing learns from its own faces: how many it should have, and where it should be."""

from math import pi

from geomtaichi_kernels.dsl.lanes import V3, dot, inline, minimum, put, root, store, where
from geomtaichi_kernels.geometry.solid_angle import atan2
from geomtaichi_kernels.geometry.triangle import inverse
from geomtaichi_kernels.runtime.annotations import Int, Ints3, Reals3, Static
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.surfaces.corners import (
    BEND,
    CROWDED,
    EXCESS,
    FACES,
    FREE,
    JUNCTION,
    RANK,
    SHARP,
    CornerTable,
    after,
    before,
    normal,
    vertex_tasks,
)
from geomtaichi_kernels.surfaces.edits import SIXTY

_FLAT_ENOUGH = 0.6  # The length of a ring's mean normal. At the corner of a cube it is 0.58.


@ti.func
def _fan(mesh: Static, v: Int, most: Int):
    """How many faces a walk round the vertex meets. Where two sheets touch, that is not all of them."""
    start, count = mesh.first(v), 0
    corner = start
    while (corner >= 0) & (count < most):
        shared, corner, count = mesh.corner(before(corner)), start, count + 1
        while corner >= 0:
            if mesh.corner(after(corner)) == shared:
                break
            corner = mesh.next(corner)
        corner = where(corner == start, -1, corner)
    return count


@ti.kernel
def survey_rings(points: Reals3, corners: Ints3, nodes: Ints3, find_pinches: Int, block: Int):
    for task in range(vertex_tasks(nodes, block)):
        mesh = CornerTable(points, corners, nodes)
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            free = mesh.node(v, RANK) == FREE
            corner, count, angle = mesh.first(v), 0, where(free, 2 * pi, 0.0)
            while corner >= 0:
                if not free:
                    x, y = mesh.others(corner)
                    a, b, c = mesh.point(v), mesh.point(x), mesh.point(y)
                    area = normal(a, b, c)
                    angle += atan2(root(dot(area, area)), dot(b - a, c - a))
                corner, count = mesh.next(corner), count + 1
            put(mesh.node(v, FACES), count)
            put(mesh.node(v, EXCESS), count * SIXTY - ti.i32(angle * (3 * SIXTY / pi) + 0.5))
            if free & (find_pinches != 0) & (count <= CROWDED):
                if _fan(mesh, v, count) < count:
                    put(mesh.node(v, RANK), JUNCTION)


@inline
def _zero() -> V3:
    return V3(0.0, 0.0, 0.0)


@ti.func
def _across_surface(mesh: Static, v: Int, step: Static):
    """To the mean of the neighbours, within the tangent plane. A tip or a fold has none, and stays."""
    own, area, pull, total, unsigned, corner = mesh.point(v), _zero(), _zero(), 0.0, 0.0, mesh.first(v)
    while corner >= 0:
        x, y = mesh.others(corner)
        b, c = mesh.point(x), mesh.point(y)
        part = normal(own, b, c)
        area.set(area + part)
        unsigned += root(dot(part, part))
        pull.set(pull + (b - own))
        corner, total = mesh.next(corner), total + 1.0
    if root(dot(area, area)) >= _FLAT_ENOUGH * unsigned:
        step.set((pull - area * (dot(pull, area) * inverse(dot(area, area)))) * inverse(total))


@ti.func
def _along_curve(mesh: Static, v: Int, step: Static):
    """To between its two neighbours on the curve, along the line through them."""
    one, other, corner = -1, v, mesh.first(v)
    while corner >= 0:
        for side, end in ti.static(((before(corner), after(corner)), (after(corner), before(corner)))):
            if mesh.corner(side, SHARP) != 0:
                x = mesh.corner(end)
                one = where(one < 0, x, one)
                other = where(x != one, x, other)
        corner = mesh.next(corner)
    if one >= 0:
        chord, near = mesh.point(other) - mesh.point(one), mesh.size(v) + mesh.size(one)
        now = dot(mesh.point(v) - mesh.point(one), chord) * inverse(dot(chord, chord))
        step.set(chord * (0.5 * (near / (near + mesh.size(v) + mesh.size(other)) - now)))


@ti.kernel
def relax_vertices(points: Reals3, corners: Ints3, nodes: Ints3, moved: Reals3, block: Int):
    for task in range(vertex_tasks(nodes, block)):
        mesh = CornerTable(points, corners, nodes)
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            step, rank = _zero(), mesh.node(v, RANK)
            if rank == FREE:
                _across_surface(mesh, v, step)
            elif rank < BEND:
                _along_curve(mesh, v, step)
            place = mesh.point(v) + step
            store(moved, 0, v, [place.x, place.y, place.z, mesh.size(v)])
