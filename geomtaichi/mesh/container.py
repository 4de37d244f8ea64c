"""The `Mesh` tuple."""

from typing import Any, NamedTuple

from torch import Tensor

from geomtaichi.core.reprs import brief


class Mesh(NamedTuple):
    """A triangle mesh: `verts` (V, 3), and `faces` (F, 3) as int64 rows of `verts`."""

    verts: Tensor
    faces: Tensor

    def to(self, *args: Any, **kwargs: Any) -> "Mesh":
        """As `Tensor.to`. The faces go to the same device, and stay integers."""
        verts = self.verts.to(*args, **kwargs)
        return Mesh(verts, self.faces.to(verts.device, non_blocking=kwargs.get("non_blocking", False)))

    def detach(self) -> "Mesh":
        """The same mesh, cut from its graph."""
        return Mesh(self.verts.detach(), self.faces)

    def __repr__(self) -> str:
        return brief(self)
