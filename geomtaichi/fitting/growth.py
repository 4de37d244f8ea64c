"""Growing a plain shape from inside the target, for targets on which wrapping it leaves webs.

A shape that is drawn to all limbs at once spans the gaps between them, and tension alone cannot pull those
webs back. One that starts small, and is drawn only to the part of the target next to what it covers, enters
each limb from its root. That fails where the centre is outside the target, so it is the second thing to try.
"""

import torch
from torch import Tensor

from geomtaichi.fitting.frame import quantile
from geomtaichi.fitting.quality import gaps
from geomtaichi.fitting.surface import Surface
from geomtaichi.ops import knn

SEED_SIZE = 0.3  # Of the shape when it starts to grow, against one that is laid over the target.
# Lengths are in target radii.
_CORE, _FADE = 0.15, 0.1  # How deep the target's innermost part is, and the edge of the front.
_HEAD_START, _DURATION = 0.15, 0.8  # The front's share of the way at first, and of the stage that it takes.
_WEB, _WEBBED = 0.03, 0.02  # A web is this far from the target, and this share of the area is too much.


class Front:
    """Spreads along the surface through `samples` (N, 3), from those nearest to the target's centre."""

    def __init__(self, samples: Tensor) -> None:
        near, depth = knn(samples, samples, 8), samples.norm(dim=1)
        way, before = torch.where(depth < depth.min() + _CORE, 0 * depth, torch.inf), depth
        while not torch.equal(way, before):
            before = way
            for _ in range(16):
                way = (way[near.index] + near.distance).amin(1)
        self.way = way.nan_to_num(posinf=0)  # Pieces that it cannot reach count from the start.

    def weights(self, progress: float) -> Tensor:
        """(N,): one behind the front, and zero ahead of it."""
        reached = self.way.max() * (_HEAD_START + progress / _DURATION)
        return ((reached - self.way) / _FADE + (progress >= _DURATION)).clamp(0, 1)


def survey(verts: Tensor, faces: Tensor, target: Surface) -> tuple[bool, float]:
    """Whether the mesh has webs, and the mean distance between it and the target."""
    found = gaps(verts, faces, target, "both")
    web = found["mesh"] > (6 * quantile(found["mesh"], 0.5)).clamp(min=_WEB)
    return bool(web.float().mean() > _WEBBED), float(torch.cat([*found.values()]).mean())
