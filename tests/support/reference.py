"""Brute force in plain torch, sharing no code or method with the package."""

import math

import torch


def dot(a, b):
    return (a * b).sum(-1)


def cross(a, b):
    """Without torch's fused multiply-add, which makes a x a non-zero."""
    return a.roll(-1, -1) * b.roll(1, -1) - a.roll(1, -1) * b.roll(-1, -1)


def on_segments(p, a, b):
    span = dot(b - a, b - a)
    return (dot(p - a, b - a) / torch.where(span > 0, span, 1)).clamp(0, 1)


def all_pairs(points, verts, faces):
    """Squared distances (..., P, F) and barycentric weights (..., P, F, 3)."""
    p = points[..., :, None, :]
    a, b, c = (verts.index_select(-2, faces[:, k]).unsqueeze(-3) for k in range(3))
    ab, bc, ca = on_segments(p, a, b), on_segments(p, b, c), on_segments(p, c, a)
    normal = cross(b - a, c - a)
    ends = [(b - p, c - p), (c - p, a - p), (a - p, b - p)]
    plane = torch.stack([dot(cross(u, v), normal) for u, v in ends], -1)
    area = plane.sum(-1, keepdim=True)
    plane = plane / torch.where(area > 0, area, 1)
    zero = torch.zeros_like(ab)
    sides = [(1 - ab, ab, zero), (zero, 1 - bc, bc), (ca, zero, 1 - ca)]
    weights = torch.stack([*(torch.stack(side, -1) for side in sides), plane])
    offset = weights[..., 0:1] * (p - a) + weights[..., 1:2] * (p - b) + weights[..., 2:3] * (p - c)
    squared = dot(offset, offset)
    usable = torch.stack([zero == 0] * 3 + [(plane > 0).all(-1)])
    best = torch.where(usable, squared, math.inf).argmin(0, keepdim=True)
    return squared.gather(0, best)[0], weights.take_along_dim(best[..., None], 0)[0]


def closest_point(points, verts, faces):
    """(point, distance, face, barycentric), for unbatched verts."""
    squared, weights = all_pairs(points, verts, faces)
    face = squared.argmin(-1)
    weights = weights.take_along_dim(face[..., None, None], -2)[..., 0, :]
    point = (weights[..., None] * verts.index_select(0, faces[face].flatten()).view(-1, 3, 3)).sum(-2)
    return point, squared.gather(-1, face[..., None])[..., 0].sqrt(), face, weights


def least(values, dim):
    """Unlike amin, this does not share a gradient among ties."""
    return values.take_along_dim(values.argmin(dim, keepdim=True), dim).squeeze(dim)


def point_face(points, verts, faces):
    return least(all_pairs(points, verts, faces)[0], -1)


def face_point(points, verts, faces):
    return least(all_pairs(points, verts, faces)[0], -2)


def winding_number(points, verts, faces):
    a, b, c = (verts[faces[:, k]] - points[:, None] for k in range(3))
    la, lb, lc = (dot(x, x).sqrt() for x in (a, b, c))
    below = la * lb * lc + dot(a, b) * lc + dot(b, c) * la + dot(c, a) * lb
    return torch.atan2(dot(a, cross(b, c)), below).sum(-1) / (2 * math.pi)


def signed_distance(points, verts, faces):
    inside = winding_number(points.detach(), verts.detach(), faces).abs() > 0.5
    return point_face(points, verts, faces).sqrt() * torch.where(inside, -1, 1)


def knn(queries, points, k, norm=2):
    """(distance, index), by a stable sort."""
    offset = queries[..., :, None, :] - points[..., None, :, :]
    measure = offset.abs().sum(-1) if norm == 1 else dot(offset, offset)
    index = measure.argsort(dim=-1, stable=True)[..., :k]
    measure = measure.gather(-1, index)
    return measure if norm == 1 else measure.sqrt(), index


def piercings(verts, faces):
    """How often an edge of a mesh passes through the inside of one of its faces, in float64."""
    verts = verts.double()
    edges = faces[:, [0, 1, 1, 2, 2, 0]].view(-1, 2).sort().values.unique(dim=0)
    ends, corners = verts[edges], verts[faces]
    near = (ends.amin(1)[:, None] <= corners.amax(1)) & (ends.amax(1)[:, None] >= corners.amin(1))
    edge, face = near.all(-1).nonzero().T
    apart = (edges[edge, :, None] != faces[face, None]).flatten(1).all(1)
    (p, q), (a, b, c) = ends[edge[apart]].unbind(1), corners[face[apart]].unbind(1)
    normal = cross(b - a, c - a)
    sides = torch.stack([dot(q - p, cross(u - p, v - p)) for u, v in ((a, b), (b, c), (c, a))])
    through = (sides > 0).all(0) | (sides < 0).all(0)
    return int((through & (dot(p - a, normal) * dot(q - a, normal) < 0)).sum())
