"""A term that widens thin faces."""

import torch
from torch import Tensor

from geomtaichi.core.vectors import divide
from geomtaichi.fitting import tuning
from geomtaichi.fitting.levels import Level
from geomtaichi.solve.residuals import Blocks, SparseJacobian


class Slivers:
    """Draws each thin face towards the nearest equilateral one, more firmly the longer it stays thin.

    `tails` and `heads` (E,) are the edges in sorted order, and `derivatives` those of their vectors.
    """

    def __init__(self, level: Level, tails: Tensor, heads: Tensor, derivatives: SparseJacobian) -> None:
        self.faces = level.faces
        self.derivatives = derivatives
        count = len(level.rest)
        starts = level.faces.roll(-1, 1)
        ends = level.faces.roll(1, 1)  # of the side opposite each corner
        keys, order = (tails * count + heads).sort()
        wanted = (starts.minimum(ends) * count + starts.maximum(ends)).flatten()
        self.sides = order[torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)]
        self.signs = (ends - starts).sign()[..., None].to(level.rest.dtype)
        self.weights = torch.zeros_like(self.signs[:, :1])

    def blocks(self, edges: Tensor, normals: Tensor) -> Blocks:
        """For the vectors along the `edges` (E, 3), and unit `normals` (V, 3)."""
        sides = edges.index_select(0, self.sides).view(-1, 3, 3) * self.signs
        area = torch.linalg.cross(sides[:, :1], sides[:, 1:2]).norm(dim=-1, keepdim=True)
        lengths = sides.norm(dim=-1, keepdim=True)
        sine = divide(area * lengths.amin(1, keepdim=True), lengths.prod(1, keepdim=True))
        lack = 1 - sine / tuning.SLIVER_SINE
        self.weights = (self.weights + 2 * lack).clamp(0, 1)
        # About the vertices' normals, since a face that has flipped over is to flip back.
        up = normals.index_select(0, self.faces.flatten()).view(-1, 3, 3).sum(1, keepdim=True)
        up = divide(up, 3**0.5 * up.norm(dim=-1, keepdim=True))
        excess = (sides - torch.linalg.cross(up, sides.roll(1, 1) - sides.roll(-1, 1))) / 2
        pulls = self.weights * lack.clamp(min=0) * self.signs * excess
        rows = torch.cat([pulls, self.weights.expand(-1, 3, 1)], -1).view(-1, 4)
        sums = rows.new_zeros(len(edges), 4).index_add_(0, self.sides, rows)
        return Blocks(divide(sums[:, :3], sums[:, 3:])[None], (self.derivatives,)).scaled(
            sums[None, :, 3:].sqrt()
        )
