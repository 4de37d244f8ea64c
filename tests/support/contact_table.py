"""Rows of the transform table for contact between meshes, and their brute-force references."""

import torch

from geomtaichi import (
    collision_loss,
    face_normals,
    mesh_distance,
    raycast,
    self_collision_loss,
    vertex_normals,
)
from tests.support import reference as ref

FAR = 1e9


def _norm(x):
    square = x.square().sum(-1)
    return (square + (square == 0)).sqrt() * (square != 0)


def _volume(x, y, z):
    return (x * (y.roll(-1, -1) * z.roll(1, -1) - y.roll(1, -1) * z.roll(-1, -1))).sum(-1)


def _corners(verts_a, faces_a, verts_b, faces_b):
    """Both faces of every pair, each (Fa, Fb, 3, 3)."""
    a, b = (
        v.index_select(0, f.flatten()).view(-1, 3, 3) for v, f in ((verts_a, faces_a), (verts_b, faces_b))
    )
    return torch.broadcast_tensors(a[:, None], b[None])


def _on_segment(p, a, b):
    size = (b - a).square().sum(-1, keepdim=True)
    return a + (b - a) * (((p - a) * (b - a)).sum(-1, keepdim=True) / (size + (size == 0))).clamp(0, 1)


def _least_squares(offset, u, v):
    """The s and t that bring s u + t v nearest to `offset`, or -1 if u and v are parallel."""
    uu, uv, vv, ou, ov = (
        (x * y).sum(-1, keepdim=True) for x, y in ((u, u), (u, v), (v, v), (offset, u), (offset, v))
    )
    flat = uu * vv - uv * uv <= 1e-14 * uu * vv
    return (
        top.div((uu * vv - uv * uv).masked_fill(flat, 1)).masked_fill(flat, -1)
        for top in (ou * vv - ov * uv, ov * uu - ou * uv)
    )


def _from_corners(own, other):
    """Points of `other` that may be nearest to each corner of `own`: both (Fa, Fb, 12, 3)."""
    a, b, c = other[..., None, :].unbind(-3)
    s, t = _least_squares(own - a, b - a, c - a)
    inside = torch.where((s > 0) & (t > 0) & (s + t < 1), a + s * (b - a) + t * (c - a), FAR)
    return torch.cat([own] * 4, -2), torch.cat(
        [inside, *(_on_segment(own, *edge) for edge in ((a, b), (b, c), (c, a)))], -2
    )


def nearest_points(*meshes):
    """For all pairs of faces, taken not to cross: the distance (Fa, Fb) and both points (Fa, Fb, 3)."""
    a, b = _corners(*meshes)
    p, u, q, v = (
        a[..., None, :],
        (a.roll(1, -2) - a)[..., None, :],
        b[:, :, None],
        (b.roll(1, -2) - b)[:, :, None],
    )
    s, t = _least_squares(q - p, u, -v)
    within = (s > 0) & (s < 1) & (t > 0) & (t < 1)
    edges = (p + s * u).flatten(2, 3), (q + t * v).where(within, FAR).flatten(2, 3)
    on_a, on_b = (
        torch.cat(parts, -2) for parts in zip(_from_corners(a, b), _from_corners(b, a)[::-1], edges)
    )
    best = _norm(on_a - on_b).argmin(-1)[..., None, None].expand(-1, -1, 1, 3)
    on_a, on_b = on_a.gather(-2, best)[..., 0, :], on_b.gather(-2, best)[..., 0, :]
    return _norm(on_a - on_b), on_a, on_b


def crossings(*meshes):
    """(Fa, Fb): the length and the middle of the segment between the points where edges pierce faces."""
    first, second = _corners(*meshes)
    points, found = [], []
    for own, other in (first, second), (second, first):
        a, b, c = other[..., None, :].unbind(-3)
        edge = own.roll(1, -2) - own
        whole = _volume(edge, b - a, c - a)
        parts = _volume(a - own, b - a, c - a), _volume(edge, own - a, c - a), _volume(edge, b - a, own - a)
        t, u, v = (part / (whole + (whole == 0)) for part in parts)
        points.append(own + t[..., None] * edge)
        found.append((whole.abs() > 1e-14) & (torch.stack([t, 1 - t, u, v, 1 - u - v]) > -1e-12).all(0))
    points, found = torch.cat(points, -2), torch.cat(found, -1)
    lengths = _norm(points[..., None, :] - points[:, :, None]) * (found[..., None] & found[:, :, None])
    middles = (points * found[..., None]).sum(-2) / found.sum(-1, keepdim=True).clamp(min=1)
    return lengths.flatten(-2).max(-1).values, middles


def distance(*meshes):
    gaps, on_a, on_b = (x.flatten(0, 1) for x in nearest_points(*meshes))
    return torch.cat([gaps[:, None], on_a, on_b], -1).gather(0, gaps.argmin().expand(1, 7))[0]


def _shortfall(gaps, allowed, margin):
    return (margin - gaps.where(allowed, FAR).min(-1).values).relu().sum()


def _perimeters(verts, faces, chosen):
    corners = verts.index_select(0, faces.flatten()).view(-1, 3, 3)
    return (_norm(corners - corners.roll(1, 1)).sum(-1) * chosen).sum()


def _depths(verts, faces, other, meets, middles, margin, tangled):
    """In the solid `other`: the sum, and the buried faces."""
    centres = (middles * meets[..., None]).sum(1) / meets.sum(1, keepdim=True).clamp(min=1)
    away = FAR * ~meets.any(1, keepdim=True)
    points = verts, centres + away, _corners(verts, faces, *other)[0][:, 0].mean(1) + away
    of_verts, *of_faces = (ref.signed_distance(x, *other) for x in points)
    sunk = torch.stack(of_faces) < -1e-12
    depths = [(margin - of_verts).relu(), *(-torch.stack(of_faces) * sunk)]
    if tangled:
        solid = other[0].detach(), other[1]
        fixed, sides = verts.detach(), face_normals(verts.detach(), faces)
        for k, normals in enumerate([vertex_normals(fixed, faces), sides, sides]):
            spots = points[k].detach()
            slopes = torch.func.grad(lambda x: ref.signed_distance(x, *solid).sum())(spots)
            depths[k] = depths[k] * (
                (ref.signed_distance(spots, *solid) >= 0) | ((slopes * normals).sum(-1) <= 0)
            )
    total = torch.cat(depths).sum()
    return total, (of_verts < 0)[faces].any(-1) | sunk.any(0)


def collision(verts_a, faces_a, verts_b, faces_b, margin=0, solid="both", tension=0.5):
    """The second mesh is solid, and with `solid="both"` the first too."""
    meshes = verts_a, faces_a, verts_b, faces_b
    lengths, middles = crossings(*meshes)
    tangled = solid == "both" and (lengths > 0).any()
    depths, of_a = _depths(verts_a, faces_a, meshes[2:], lengths > 0, middles, margin, tangled)
    exposed = ~of_a[:, None]
    if solid == "both":
        more, of_b = _depths(
            verts_b, faces_b, meshes[:2], lengths.T > 0, middles.transpose(0, 1), margin, tangled
        )
        buried = _perimeters(verts_a, faces_a, of_a) + _perimeters(verts_b, faces_b, of_b)
        depths, exposed = depths + more + tension * buried * (lengths > 0).any(), exposed & ~of_b
    free = exposed & (lengths == 0).all(1, keepdim=True) & (lengths == 0).all(0)
    return depths + (lengths * exposed).sum() + _shortfall(nearest_points(*meshes)[0], free, margin)


def _exits(verts, faces):
    """Of a closed mesh: the buried vertices, and the sum of their distances to the faces behind them."""
    inward = -vertex_normals(verts.detach(), faces, weighting="angle")
    starts = verts.detach() + 1e-9 * inward
    buried = ref.winding_number(starts, verts.detach(), faces) > 1.5
    behind = faces[raycast(starts, inward, verts.detach(), faces).face]
    gaps = [ref.point_face(verts[[i]], verts, behind[[i]]).sqrt() for i in buried.nonzero()[:, 0].tolist()]
    return buried, torch.cat(gaps).sum()


def self_collision(verts, faces, margin=0, tension=0.1, closed=False):
    meshes = verts, faces, verts, faces
    shared = (faces[:, None, :, None] == faces[None, :, None]).sum((-2, -1))
    lengths = crossings(*meshes)[0] * (shared < 2)
    a, b = _corners(*meshes)
    m, n = (ref.cross(x[..., 1, :] - x[..., 0, :], x[..., 2, :] - x[..., 0, :]) for x in (a, b))
    offset, free = (b - a).sum(-2), (lengths < 1e-9).all(1)
    facing = (
        ((m * n).sum(-1) < -0.5 * _norm(m) * _norm(n))
        & ((offset * m).sum(-1) > 0)
        & ((offset * n).sum(-1) < 0)
    )
    depths = 0
    if closed:
        buried, depths = _exits(verts, faces)
        depths, free = (
            depths + tension * _perimeters(verts, faces, buried[faces].any(-1)),
            free & ~buried[faces].any(-1),
        )
    allowed = facing & (shared == 0) & free & free[:, None]
    return lengths.sum() / 2 + depths + _shortfall(nearest_points(*meshes)[0], allowed, margin)


def tetrahedron():
    return torch.tensor([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])


def _ours(*meshes):
    found = mesh_distance(*meshes)
    return torch.cat([found.distance[None], found.point_a, found.point_b])


def _apart(measure, face, shift):
    return lambda p, v: measure(p + torch.tensor(shift), torch.tensor([face]), v, tetrahedron())


def _colliding(loss):
    """A face with a vertex inside the tetrahedron, one that cuts through it, and one that is near."""
    return lambda p, v: (
        0.1
        * loss(p, torch.tensor([[0, 3, 1], [1, 2, 4], [0, 1, 2]]), v, tetrahedron(), margin=0.9, solid="b")
    )


def _tangled(loss):
    """A face that cuts off the tetrahedron's top, and one that looks up at its base."""

    def op(p, v):
        knife = p[:3] * 3 + v[3] * 1.6 - v[0] * 3.6
        faces = torch.cat([tetrahedron(), torch.tensor([[4, 5, 6], [7, 8, 9]])])
        return loss(torch.cat([v, p[:3], knife]), faces, margin=0.9)

    return op


SCENES = {
    "edges": ([1, 2, 4], [0.7, 0.4, 0.0]),
    "face": ([3, 0, 1], [0.0, 0.0, -0.5]),
    "vertex": ([0, 1, 2], [0.0, 0.25, 3.0]),
}
CONTACTS = {
    **{f"mesh_distance-{name}": (_apart(_ours, *x), _apart(distance, *x)) for name, x in SCENES.items()},
    "collision_loss": (_colliding(collision_loss), _colliding(collision)),
    "self_collision_loss": (_tangled(self_collision_loss), _tangled(self_collision)),
}
