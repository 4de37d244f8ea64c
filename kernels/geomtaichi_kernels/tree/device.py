"""The GPU's first half of a build: reductions and sorts over the whole device, with no host sync."""

import torch
from einops import rearrange
from torch import Tensor

from geomtaichi_kernels.lanes import DOUBLE, INF, SINGLE
from geomtaichi_kernels.tree.layout import COUNT, NOT_FINITE, OUT_OF_RANGE, POWER, STATE, Tree


def survey_on_device(tree: Tree, verts: Tensor, faces: Tensor | None, lengths: Tensor | None) -> Tensor:
    """Fill in `tree.info`, and return records (items * primitives, 4) in k-d order."""
    batch, size = tree.info.shape[:-1], verts.shape[-2]
    # One spare row takes the place of any index that is out of range, and keeps reductions non-empty.
    points = torch.nn.functional.pad(verts, (0, 3 - verts.shape[-1], 0, 1)).expand(*batch, -1, -1)
    if faces is None:
        lengths = verts.new_full((), size, dtype=torch.int64) if lengths is None else lengths
        valid = torch.arange(size + 1, device=verts.device) < lengths[..., None]
        wrong = (lengths < 0) | (lengths > size)
        corners = points[..., None, :]
    else:
        faces = torch.nn.functional.pad(faces, (0, 0, 0, 1), value=-1).expand(*batch, -1, -1)
        valid = ((faces >= 0) & (faces < size)).all(-1)
        wrong = (~valid & (faces != -1).any(-1)).any(-1)
        flat = rearrange(faces.where(valid[..., None], size), "... f k -> ... (f k) 1")
        corners = rearrange(points.take_along_dim(flat, -2), "... (f k) c -> ... f k c", k=3)
    valid = valid.expand(*batch, -1)
    reach = corners.abs().amax((-2, -1)).where(valid, 0).amax(-1)
    state = torch.where(wrong, OUT_OF_RANGE, ~reach.isfinite() * NOT_FINITE)
    tree.info[..., STATE] = state
    tree.info[..., COUNT] = valid.sum(-1) * (state == 0)
    tree.info[..., POWER] = power_for(reach)

    centres = rearrange(corners.amin(-2) / 2 + corners.amax(-2) / 2, "... n c -> (...) n c")
    ids = _kd_order(centres, rearrange(valid, "... n -> (...) n"), tree.rows.shape[-1])[:, :-1]
    records = verts.new_zeros(ids.numel(), 4)
    records[:, 3] = ids.flatten().int().view(torch.float32) if verts.dtype == torch.float32 else ids.flatten()
    return records


def power_for(reach: Tensor) -> Tensor:
    """The twin of `lanes.power_to(home, reach)`."""
    form = SINGLE if reach.dtype == torch.float32 else DOUBLE
    exponent = reach.view(torch.int32 if form is SINGLE else torch.int64) >> form.mantissa
    return (form.home + form.bias - exponent).clamp(1 - form.bias, form.bias - 1)


def _kd_order(centres: Tensor, valid: Tensor, lanes: int) -> Tensor:
    """Ids (B, N) in the order of `order.py`, valid ones first, from one sort for each level."""
    count = centres.shape[1]
    run = max(lanes, 1 << (count - 1).bit_length())
    ids = torch.argsort(~valid, dim=1, stable=True)
    ids = torch.nn.functional.pad(ids, (0, run - count))
    used = torch.arange(run, device=ids.device) < valid.sum(1, keepdim=True)
    while run > lanes:
        points = centres.gather(1, ids[..., None].expand(-1, -1, 3))
        low = rearrange(points.masked_fill(~used[..., None], INF), "b (n run) c -> b n run c", run=run)
        high = rearrange(points.masked_fill(~used[..., None], -INF), "b (n run) c -> b n run c", run=run)
        axis = (high.amax(2, keepdim=True) - low.amin(2, keepdim=True)).argmax(3, keepdim=True)
        order = low.take_along_dim(axis, 3)[..., 0].argsort(dim=2, stable=True)
        ids = rearrange(ids.view(order.shape).gather(2, order), "b n run -> b (n run)")
        run //= 2
    return ids[:, :count]
