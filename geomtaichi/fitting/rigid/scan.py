"""The scans of a registration, in their unit frames."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from geomtaichi.fitting.frame import Frame
from geomtaichi.fitting.rigid.patches import Cloud
from geomtaichi.fitting.rigid.target import unit_cloud
from geomtaichi_kernels.clouds.residuals import REACH, ROUGH


class Sample(NamedTuple):
    points: Tensor  # (B, P, 3) float64
    weights: Tensor  # (B, P), whose mean over a scan's own points is one

    def head(self, count: int) -> "Sample":
        return Sample(self.points[:, :count].contiguous(), self.weights[:, :count].contiguous())


class Scan(NamedTuple):
    whole: Sample  # A repeat of an earlier point has weight zero.
    frame: Frame
    clouds: list[tuple[Cloud, Tensor]]  # The distinct points of each scan, and their rows in `whole`.
    sample: Sample  # Those that say most about the pose come first.
    patches: Tensor  # (B, P, PATCH), of the sample
    even: Sample  # The same points, in an order that favours none.
    noise: Tensor  # (B,)

    @property
    def on_surface(self) -> Tensor:
        return _on_surface(self.patches)

    def resampled(self, count: int) -> "Scan":
        return _sampled(self.whole, self.frame, self.clouds, count)


def scans_of(points: Tensor, weights: Tensor, items: Tensor, count: int) -> Scan:
    """The scans `items` (B,) among finite `points` (N, P, 3) with `weights` (N, P), sampled at `count`."""
    parts, clouds = [], []
    for own, given in zip(points, weights):
        used = (given > 0).nonzero()[:, 0]
        cloud, frame, rows, _ = unit_cloud("points", own[used], given[used])
        rows, counted = used[rows], torch.zeros_like(given)
        counted[rows] = given[rows] / given[rows].mean()
        parts.append((frame.enter(own), counted, *frame))
        clouds.append((cloud, rows))
    points, weights, *frames = (torch.stack(part)[items] for part in zip(*parts))
    return _sampled(Sample(points, weights), Frame(*frames), [clouds[i] for i in items.tolist()], count)


def _sampled(whole: Sample, frame: Frame, clouds: list[tuple[Cloud, Tensor]], count: int) -> Scan:
    made: dict[Cloud, tuple[Tensor, ...]] = {}  # Many items may have one scan.
    for points, weights, (cloud, rows) in zip(*whole, clouds):
        if cloud not in made:
            chosen = cloud.order.topk(min(count, len(rows)), largest=False).indices
            patches, noise = (x.double() for x in cloud.patches(cloud.points[chosen]))
            points, weights = points[rows[chosen]], weights[rows[chosen]]
            order = (cloud.order[chosen] / (_leverage(points, patches) * weights)).argsort()
            made[cloud] = points[order], weights[order], patches[order], points, weights, noise[None]
    parts = zip(*(made[cloud] for cloud, _ in clouds))
    points, weights, patches, *even, noise = (pad_sequence(list(part), batch_first=True) for part in parts)
    return Scan(whole, frame, clouds, Sample(points, weights), patches, Sample(*even), noise[:, 0])


def _on_surface(patches: Tensor) -> Tensor:
    """A stray point has a normal too, but its neighbours are far and fill a volume."""
    return patches[..., ROUGH] < 0.35 * patches[..., REACH]


def _leverage(points: Tensor, patches: Tensor) -> Tensor:
    """Odds (P,) that favour the points that pin what the rest leave loose (Gelfand et al., 2003)."""
    normals = patches[:, :3]
    slopes = torch.cat([normals, torch.linalg.cross(points, normals)], -1)
    slopes = slopes * (points.norm(dim=-1) < 5)[:, None]
    hessian = slopes.T @ slopes + 0.001 * len(points) * torch.eye(6, device=points.device)
    leverage = (slopes @ torch.linalg.inv_ex(hessian).inverse * slopes).sum(-1)
    return 1 + (leverage * len(points) / 6).clamp(max=30) * torch.where(_on_surface(patches), 1, 0.2)
