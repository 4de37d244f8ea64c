"""What a vertex of a remeshing learns from its own faces: how many it should have, and where it should be."""

from math import pi

from geomtaichi_kernels.geometry.solid_angle import atan2
from geomtaichi_kernels.geometry.triangle import inverse
from geomtaichi_kernels.lanes import V3, dot, inline, minimum, put, root, store, where
from geomtaichi_kernels.runtime.annotations import Int, Ints3, Reals3, Static
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.surfaces.edits import SIXTY
from geomtaichi_kernels.surfaces.web import (
    BEND,
    CROWDED,
    EXCESS,
    FACES,
    FREE,
    JUNCTION,
    RANK,
    SHARP,
    Web,
    after,
    before,
    normal,
    vertex_tasks,
)


@ti.func
def _fan(web: Static, v: Int, most: Int):
    """How many faces a walk round the vertex meets. Where two sheets touch, that is not all of them."""
    start, count = web.first(v), 0
    corner = start
    while (corner >= 0) & (count < most):
        shared, corner, count = web.corner(before(corner)), start, count + 1
        while corner >= 0:
            if web.corner(after(corner)) == shared:
                break
            corner = web.next(corner)
        corner = where(corner == start, -1, corner)
    return count


@ti.kernel
def survey_rings(points: Reals3, corners: Ints3, nodes: Ints3, find_pinches: Int, block: Int):
    for task in range(vertex_tasks(nodes, block)):
        web = Web(points, corners, nodes)
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            free = web.node(v, RANK) == FREE
            corner, count, angle = web.first(v), 0, where(free, 2 * pi, 0.0)
            while corner >= 0:
                if not free:
                    x, y = web.others(corner)
                    a, b, c = web.point(v), web.point(x), web.point(y)
                    area = normal(a, b, c)
                    angle += atan2(root(dot(area, area)), dot(b - a, c - a))
                corner, count = web.next(corner), count + 1
            put(web.node(v, FACES), count)
            put(web.node(v, EXCESS), count * SIXTY - ti.i32(angle * (3 * SIXTY / pi) + 0.5))
            if free & (find_pinches != 0) & (count <= CROWDED):
                if _fan(web, v, count) < count:
                    put(web.node(v, RANK), JUNCTION)


@inline
def _zero() -> V3:
    return V3(0.0, 0.0, 0.0)


@ti.func
def _across_surface(web: Static, v: Int, step: Static):
    """To the mean of the neighbours, within the tangent plane."""
    own, area, pull, total, corner = web.point(v), _zero(), _zero(), 0.0, web.first(v)
    while corner >= 0:
        x, y = web.others(corner)
        b, c = web.point(x), web.point(y)
        area.set(area + normal(own, b, c))
        pull.set(pull + (b - own))
        corner, total = web.next(corner), total + 1.0
    step.set((pull - area * (dot(pull, area) * inverse(dot(area, area)))) * inverse(total))


@ti.func
def _along_curve(web: Static, v: Int, step: Static):
    """To between its two neighbours on the curve, along the line through them."""
    one, other, corner = -1, v, web.first(v)
    while corner >= 0:
        for side, end in ti.static(((before(corner), after(corner)), (after(corner), before(corner)))):
            if web.corner(side, SHARP) != 0:
                x = web.corner(end)
                one = where(one < 0, x, one)
                other = where(x != one, x, other)
        corner = web.next(corner)
    if one >= 0:
        chord, near = web.point(other) - web.point(one), web.size(v) + web.size(one)
        now = dot(web.point(v) - web.point(one), chord) * inverse(dot(chord, chord))
        step.set(chord * (0.5 * (near / (near + web.size(v) + web.size(other)) - now)))


@ti.kernel
def relax_vertices(points: Reals3, corners: Ints3, nodes: Ints3, moved: Reals3, block: Int):
    for task in range(vertex_tasks(nodes, block)):
        web = Web(points, corners, nodes)
        for v in range(task * block, minimum(task * block + block, nodes.shape[1])):
            step, rank = _zero(), web.node(v, RANK)
            if rank == FREE:
                _across_surface(web, v, step)
            elif rank < BEND:
                _along_curve(web, v, step)
            place = web.point(v) + step
            store(moved, 0, v, [place.x, place.y, place.z, web.size(v)])
