"""Costs in pixels: an outline against a mask's, and landmarks in a picture."""

import theseus as th
import torch
from torch import Tensor

from geomtaichi.core.checks import check_shape
from geomtaichi.core.gathers import take_rows
from geomtaichi.core.vectors import divide, length, unit
from geomtaichi.render.cameras import Camera, homogeneous, projection
from geomtaichi.render.outlines import checked_mask, most_pairs, outline_pairs
from geomtaichi.render.raster import on_screen
from geomtaichi.render.silhouettes import Coverage
from geomtaichi.solve.residuals import Blocks, SparseJacobian
from geomtaichi.theseus.base import BlockCost
from geomtaichi.theseus.variables import Aux, Verts, as_aux, as_cells, as_verts, count_of


class _InPicture(BlockCost):
    _size: tuple[int, int]

    def _camera_variables(self, camera: Camera, like: Verts) -> dict[str, th.Variable]:
        """Either of the camera's tensors may be a th.Variable."""
        self._size = camera.size
        given = {
            "intrinsics": as_aux("intrinsics", camera.intrinsics, like, 3, 3),
            "world_to_camera": as_aux("world_to_camera", camera.world_to_camera, like, 4, 4),
        }
        projection(Camera(given["intrinsics"].tensor, given["world_to_camera"].tensor, camera.size))
        return given

    @property
    def camera(self) -> Camera:
        return Camera(self.intrinsics.tensor, self.world_to_camera.tensor, self._size)

    def _slopes(self, pixels: Tensor, depths: Tensor) -> Tensor:
        """The derivatives (B, N, 2, 3) of `pixels` (B, N, 2) at `depths` (B, N, 1) in their points."""
        rows = projection(self.camera)[:, None, :, :3].to(pixels.dtype)
        return divide(rows[..., :2, :] - pixels[..., None] * rows[..., 2:, :], depths[..., None])


class SilhouetteCost(_InPicture):
    """The distances (B, 4 (H + W)) in pixels between the outline of a mesh and that of `mask` (B, H, W).

    Half the rows go from the mesh to the mask, and half back; those that an outline lacks are zero.
    The mask is as for `silhouette_loss`. The `camera` has at most one batch axis, and its tensors become the
    variables `intrinsics` and `world_to_camera`. Give each view a cost of its own. `verts` and the other
    arguments are as for `ScanMeshCost`.
    """

    def __init__(
        self,
        verts: Verts | Tensor,
        faces: Tensor,
        camera: Camera,
        mask: Aux,
        *,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        mesh = as_verts("verts", verts)
        given = self._camera_variables(camera, mesh) | {"mask": as_aux("mask", mask, mesh, *camera.size)}
        super().__init__(
            {"verts": mesh}, {**given}, (2 * most_pairs(camera.size), 1),
            robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip
        as_cells("faces", faces, 3, count_of(mesh, self._batch_size()))
        self._faces = faces

    def _blocks(self, linearize: bool) -> Blocks:
        verts, camera = self._points("verts"), self.camera
        points, faces, size = on_screen(verts, self._cells("faces", self._faces, verts.shape[1]), camera)
        _, outline, flaw = Coverage.of(points, faces, camera.size)
        pairs = outline_pairs(points, faces, outline, checked_mask(self.mask.tensor, camera, points))
        offsets = pairs.nearest - pairs.target
        errors = length(offsets)[..., None] + flaw
        if not linearize:
            return Blocks(errors)
        slopes = self._slopes(pairs.pixels.flatten(1, 2), pairs.depths.flatten(1, 2) * size).unflatten(
            1, (-1, 2)
        )
        pulls = torch.cat([1 - pairs.share, pairs.share], -1)[..., None] * unit(offsets)[:, :, None]
        derivatives = (pulls[..., None] * slopes).sum(-2)
        return Blocks(errors, (SparseJacobian.at_corners(pairs.ends, derivatives[:, :, None]),))


class ProjectionCost(_InPicture):
    """Where the vertices `indices` (L,) lie in the picture, less their `pixels` (B, L, 2): (B, 2 L).

    An index of -1 is padding, and a pixel that is not finite was not seen. A vertex behind the camera has no
    place, and gives NaN. `weights` is (B, L), and the other arguments are as for `SilhouetteCost`.
    """

    def __init__(
        self,
        verts: Verts | Tensor,
        indices: Tensor,
        camera: Camera,
        pixels: Aux,
        *,
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        mesh = as_verts("verts", verts)
        check_shape("indices", indices, "L", batched=False)
        as_cells("indices", indices[:, None], 1, count_of(mesh))
        self._indices = indices
        given = self._camera_variables(camera, mesh) | {
            "pixels": as_aux("pixels", pixels, mesh, len(indices), 2)
        }
        super().__init__(
            {"verts": mesh}, {**given}, (len(indices), 2),
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _blocks(self, linearize: bool) -> Blocks:
        verts, wanted = self._points("verts"), self.pixels.tensor
        indices = self._cells("indices", self._indices[:, None], verts.shape[1])
        points = homogeneous(self.camera, take_rows(verts, indices[:, 0]))
        used = (indices >= 0) & wanted.isfinite().all(-1, keepdim=True)
        depths = points[..., 2:].where(points[..., 2:] > 0, torch.nan).where(used, 0)
        pixels = divide(points[..., :2], depths)
        errors = pixels - wanted.where(used, 0)
        if not linearize:
            return Blocks(errors)
        return Blocks(
            errors, (SparseJacobian.at_corners(indices[None], self._slopes(pixels, depths)[..., None, :]),)
        )
