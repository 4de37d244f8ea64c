"""A pinhole camera in OpenCV's convention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomtaichi.core.checks import as_floats, batch_shape, check_count, check_shape
from geomtaichi.core.reprs import brief
from geomtaichi.core.value_checks import require
from geomtaichi.core.vectors import cross, unit

MOST_PIXELS = 1 << 26


class Camera(NamedTuple):
    """A pinhole, with x to the right, y down and z ahead. It is differentiable in both tensors.

    The centre of the pixel in row i and column j is (j + 0.5, i + 0.5). Leading dimensions broadcast. A
    camera that is singular or not finite, or has over 2^26 pixels, raises `ValueError` when it is used.

    Attributes:
        intrinsics: (..., 3, 3), in pixels, with the last row (0, 0, 1).
        world_to_camera: (..., 4, 4).
        size: the height and the width.
    """

    intrinsics: Tensor
    world_to_camera: Tensor
    size: tuple[int, int]

    @staticmethod
    def look_at(
        eye: Tensor, target: Any = (0, 0, 0), *, size: tuple[int, int], up: Any = (0, 0, 1), fov: Any = 40
    ) -> "Camera":
        """From `eye` (..., 3) towards `target`, with `up` upwards. `fov` is the height's angle in degrees."""
        check_shape("eye", eye, 3)
        (eye,) = as_floats(eye=eye)
        target, up, fov = (
            x.to(eye) if isinstance(x, Tensor) else eye.new_tensor(x) for x in (target, up, fov)
        )
        ahead = unit(target - eye)
        right = unit(cross(ahead, up))
        right = require(right, (right != 0).any(-1), "eye must differ from target, and not along up")
        turn = torch.stack(torch.broadcast_tensors(right, cross(ahead, right), ahead), -2)
        pose = torch.cat([turn, -(turn * eye[..., None, :]).sum(-1, keepdim=True)], -1)
        height, width = size
        focal = (
            height
            / 2
            / (require(fov, (fov > 0) & (fov < 180), "fov must lie in (0, 180)") / 2).deg2rad().tan()
        )
        centred = eye.new_tensor([[0, 0, width / 2], [0, 0, height / 2], [0, 0, 1]])
        intrinsics = centred + focal[..., None, None] * eye.new_tensor([1, 1, 0]).diag()
        return Camera(
            intrinsics, pad(pose, (0, 0, 0, 1)) + eye.new_tensor([0, 0, 0, 1]).diag(), (height, width)
        )

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The pixel (..., P, 2) and depth (..., P) of `points` (..., P, 3), which is negative behind it."""
        check_shape("points", points, "P", 3)
        seen = homogeneous(self, points)
        return seen[..., :2] / seen[..., 2:], seen[..., 2]

    def unproject(self, depth: Tensor) -> Tensor:
        """The points (..., H, W, 3) in the world at the `depth` (..., H, W) of each pixel."""
        check_shape("depth", depth, *self.size)
        origins, directions = self.rays()
        return origins[..., None, :] + directions.unflatten(-2, self.size) * depth[..., None]

    def rays(self) -> tuple[Tensor, Tensor]:
        """The origin (..., 1, 3) and the directions (..., H W, 3), row by row. Each reaches to depth one."""
        matrix = projection(self)
        rows, dtype = matrix[..., :3], torch.result_type(self.intrinsics, self.world_to_camera)
        adjugate = cross(rows.roll(-1, -2), rows.roll(1, -2))
        inverse = adjugate / (adjugate * rows).sum(-1, keepdim=True)
        v, u = (torch.arange(count, dtype=matrix.dtype, device=matrix.device) + 0.5 for count in self.size)
        pixels = pad(torch.cartesian_prod(v, u).flip(1), (0, 1), value=1)
        return (-matrix[..., 3:].mT @ inverse).to(dtype), (pixels @ inverse).to(dtype)

    def to(self, *args: Any, **kwargs: Any) -> "Camera":
        """As `Tensor.to`."""
        return Camera(
            self.intrinsics.to(*args, **kwargs), self.world_to_camera.to(*args, **kwargs), self.size
        )

    def __repr__(self) -> str:
        return brief(self)


def projection(camera: Camera) -> Tensor:
    """The checked camera as one matrix (..., 3, 4) in float64."""
    if not isinstance(camera, Camera):
        raise TypeError(f"camera must be a geomtaichi.Camera, got {type(camera).__name__}")
    intrinsics, pose, size = camera
    check_shape("intrinsics", intrinsics, 3, 3)
    check_shape("world_to_camera", pose, 4, 4)
    batch_shape(intrinsics=intrinsics.shape[:-2], world_to_camera=pose.shape[:-2])
    if (
        len(size) != 2
        or check_count("the height", size[0], 1) * check_count("the width", size[1], 1) > MOST_PIXELS
    ):
        raise ValueError(f"size must be a height and a width with at most 2^26 pixels, got {size}")
    intrinsics, pose = (x.double() for x in as_floats(intrinsics=intrinsics, world_to_camera=pose))
    matrix = intrinsics @ pose[..., :3, :]
    rows = unit(matrix[..., :3].detach())
    volume = (cross(rows[..., 0, :], rows[..., 1, :]) * rows[..., 2, :]).sum(-1)
    lower = intrinsics[..., 2, :2].abs().sum(-1) + pose[..., 3, :3].abs().sum(-1)
    # Entries in the last rows usually mean that a matrix is transposed.
    sound = (volume.abs() > 1e-12) & matrix.isfinite().all((-2, -1)) & (lower < 1e-3)
    message = "the camera must be finite and not singular, with last rows (0, 0, 1) and (0, 0, 0, 1)"
    return require(matrix, sound, message)


def homogeneous(camera: Camera, points: Tensor) -> Tensor:
    """`points` (..., P, 3) as (u z, v z, z), for their pixel (u, v) and their depth z."""
    matrix = projection(camera)
    points = as_floats(points=points, intrinsics=camera.intrinsics, world_to_camera=camera.world_to_camera)[0]
    batch_shape(points=points.shape[:-2], camera=matrix.shape[:-2])
    # Zero times NaN would carry an unused point into the camera's gradient.
    finite = points.nan_to_num(0, 0, 0)
    seen = (finite.double() @ matrix[..., :3].mT + matrix[..., None, :, 3]).to(points.dtype)
    x, y, z = (points - finite).detach().split(1, -1)
    return seen + (x + y + z) * 0
