"""The operations on pictures as rows of the transform table: `name: (ours, reference)`."""

import torch
from torch.nn.functional import pad

import geomtaichi as gt
from geomtaichi.autograd.functions.screen import BLURRED
from tests.support import reference as ref
from tests.support.contact_table import tetrahedron

SIZE = 4, 5


def camera(p):
    """It looks along z from behind the tetrahedron. Two points bend its intrinsics and its pose."""
    intrinsics = torch.tensor([[9, 0, 1.1], [0, 8, 0.7], [0, 0, 1]]).to(p) + 0.1 * pad(p[:2], (0, 0, 0, 1))
    pose = torch.eye(4).to(p) + pad(0.1 * p[2, :, None] + torch.tensor([[0], [0], [4]]), (3, 0, 0, 1))
    return gt.Camera(intrinsics, pose, SIZE)


def seen(p, v):
    intrinsics, pose, _ = camera(p)
    return (v @ pose[:3, :3].T + pose[:3, 3]) @ intrinsics.T


def pixels():
    return pad(torch.cartesian_prod(*map(torch.arange, SIZE)).flip(1).double() + 0.5, (0, 1), value=1)


def rasterized(p, v):
    face, weights, depth = gt.rasterize(v, tetrahedron(), camera(p))
    return torch.cat([weights, depth[..., None]], -1).where(face[..., None] >= 0, 0).flatten(0, 1)


def reference_rasterized(p, v):
    """Each pixel's ray as a sum of each face's corners."""
    a, b, c = seen(p, v)[tetrahedron()].unbind(1)
    planes = torch.stack([torch.linalg.cross(*pair) for pair in ((b, c), (c, a), (a, b))], 1)
    parts = (planes * pixels()[:, None, None]).sum(-1) / (planes[:, 0] * a).sum(-1, keepdim=True)
    depth = 1 / parts.sum(-1, keepdim=True)
    hit = depth.detach().where((parts > 0).all(-1, keepdim=True), torch.inf)
    first = (hit == hit.amin(1, keepdim=True)) & hit.isfinite()
    return torch.cat([parts * depth, depth], -1).where(first, 0).sum(1)


def outlined(p, v):
    """One large face, whose one steep edge crosses the picture."""
    corners = 0.05 * v[:3] + torch.tensor([[0.2, -9, 0], [0.9, 9, 0], [-30, 0, 0]]).to(v)
    return corners, torch.arange(3)[None], camera(p)


def shaded(p, v):
    mesh = outlined(p, v)
    fragments = gt.rasterize(*mesh)
    image = p[3].where(fragments.face[..., None] >= 0, p[4])
    mask = (pixels()[:, 0] < 4).view(SIZE)
    loss = gt.silhouette_loss(*mesh, mask).expand(*SIZE, 1)
    return torch.cat([gt.antialias(image, *mesh, fragments), gt.silhouette(*mesh)[..., None], loss], -1)


def reference_shaded(p, v):
    ends = seen(p, outlined(p, v)[0][:2])
    (x, y), (dx, dy) = ends[0, :2] / ends[0, 2], ends[1, :2] / ends[1, 2] - ends[0, :2] / ends[0, 2]
    u, row = pixels()[:, :2].view(*SIZE, 2, 1).unbind(2)
    place = x + dx / dy * (row - y)
    share = (place - u + 0.5).clamp(0, 1)
    gaps = ((4 - place[:, 0]) * dy / (dx * dx + dy * dy).sqrt() - 1).relu()
    loss = (share - (u < 4).to(u)).square().mean() + gaps.mean() / sum(SIZE)
    return torch.cat([p[4] + share * (p[3] - p[4]), share, loss.expand(*SIZE, 1)], -1)


def layer_cells():
    """A face and a pixel: inside it, beside an edge, and beyond a corner."""
    return torch.tensor([[0, 1, 2, 0, 0], [0, 1, 2, 1, 1], [0, 1, 2, 2, 0]])


def layered(p, v):
    corners = v + 0.1 * p[0] + torch.tensor([0, 0, 2])
    return torch.cat([BLURRED[on, on].rows(layer_cells(), corners) for on in (False, True)])


def reference_layered(p, v):
    corners, centres = (v + 0.1 * p[0] + torch.tensor([0, 0, 2]))[:3], layer_cells()[:, 3:].double() + 0.5
    flat, depths = pad(corners[:, :2], (0, 1), value=1), corners[:, 2]
    plain = (pad(centres, (0, 1), value=1)[:, None] * ref.cross(flat.roll(-1, 0), flat.roll(1, 0))).sum(-1)
    a, b = corners[:, :2], corners.roll(1, 0)[:, :2]
    offsets = a + ref.on_segments(centres[:, None], a, b)[..., None] * (b - a) - centres[:, None]
    squared = ref.least(ref.dot(offsets, offsets), 1)
    signed = squared.where((plain < 0).any(1), -squared)[:, None]
    weights = [x / x.sum(1, keepdim=True) for x in (plain, plain.relu() / depths)]
    return torch.cat([torch.cat([w, (w * depths).sum(1, keepdim=True), signed], 1) for w in weights])


IMAGES = {
    "rasterize": (rasterized, reference_rasterized),
    "silhouettes": (shaded, reference_shaded),
    "blurred_layers": (layered, reference_layered),
}
