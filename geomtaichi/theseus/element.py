"""A term of the user's own, written for one edge, face or other group of vertices."""

from collections.abc import Callable, Sequence
from typing import Any

import theseus as th
import torch
from torch import Tensor
from torch.func import jacrev, vmap

from geomtaichi.core import torch_internals
from geomtaichi.core.checks import check_shape
from geomtaichi.core.gathers import take_corners
from geomtaichi.core.vectors import matmul
from geomtaichi.solve.residuals import Blocks, SparseJacobian
from geomtaichi.theseus.base import BlockCost
from geomtaichi.theseus.model import MeshModel, tangent_basis, users_function
from geomtaichi.theseus.variables import Aux, Verts, as_aux, as_cells, as_verts, count_of, first_of


class ElementCost(BlockCost):
    """`fn(corners, *data, *shared)` for each of the `elements` (R, K), which are rows of vertex indices.

    `fn` is written for one element of one batch item. It gets the `corners` (K, 3), and returns D errors (D,)
    or a single one. It runs under `vmap`, so it may use the distance ops, but not `.item()` or an `if` on a
    value. The cost's errors are (B, R D).

    Args:
        elements: (R, K), or (R,) if K is 1. Rows of -1 are padding.
        data: tensors (R, ...) or variables (B, R, ...), of which `fn` gets its element's row. A tensor of
            integers or booleans stays one.
        shared: tensors (...) or variables (B, ...) that `fn` gets whole, less the batch axis. A manifold
            among them, such as a th.SE3, is optimised along with the mesh.
        weights: (B, R).

    `robust` acts on each element's errors together. The other arguments are as for `LaplacianCost`.
    """

    def __init__(
        self,
        verts: Verts | Tensor,
        elements: Tensor,
        fn: Callable[..., Tensor],
        *,
        data: Sequence[Aux] | Aux = (),
        shared: Sequence[Aux] | Aux = (),
        weights: Aux | None = None,
        robust: str | None = None,
        scale: Aux | float | None = None,
        cost_weight: th.CostWeight | float | None = None,
        name: str | None = None,
    ) -> None:
        verts = as_verts("verts", verts)
        check_shape("elements", elements, "R")
        self._elements = elements[:, None] if elements.ndim == 1 else elements
        self._fn = fn
        cells = as_cells("elements", self._elements, "K", count_of(verts)).to(first_of(verts).device)
        of_data = _arguments("data", data, verts, len(cells))
        of_shared = _arguments("shared", shared, verts)
        self._data, self._shared = list(of_data), list(of_shared)
        optimized = {key: value for key, value in of_shared.items() if isinstance(value, th.Manifold)}
        rest = {key: value for key, value in {**of_data, **of_shared}.items() if key not in optimized}
        self.__dict__.update(rest, verts=verts, **optimized)
        given = {key: value for key, value in rest.items() if isinstance(value, th.Variable)}
        with torch.no_grad():
            start = verts.verts() if isinstance(verts, MeshModel) else verts.tensor.unflatten(1, (-1, 3))
            size = self._mapped(self._errors, start[:1], cells, _stand_ins(cells), 1, 1).shape[-1]
        super().__init__(
            {"verts": verts, **optimized}, given, (len(cells), size),
            weights=weights, robust=robust, scale=scale, cost_weight=cost_weight, name=name,
        )  # fmt: skip

    def _errors(self, *arguments: Tensor) -> Tensor:
        with users_function(arguments[0]):
            errors = self._fn(*arguments)
        if not isinstance(errors, Tensor) or errors.ndim > 1:
            got = f"shape {tuple(errors.shape)}" if isinstance(errors, Tensor) else type(errors).__name__
            raise ValueError(f"fn must return one element's errors as a tensor (D,) or (), got {got}")
        return errors.reshape(-1).to(arguments[0].dtype)

    def _mapped(
        self, function: Callable[..., Any], verts: Tensor, elements: Tensor, stand_ins: Tensor | None,
        batch: int, count: int | None = None,
    ) -> Any:  # fmt: skip
        """`function` of `fn`'s arguments, over `batch` items and the first `count` elements."""
        values = (getattr(self, key) for key in self._data + self._shared)
        tensors = [x.tensor if isinstance(x, th.Variable) else x.to(verts.device) for x in values]
        data, shared = tensors[: len(self._data)], tensors[len(self._data) :]
        by_element = [take_corners(verts, elements), *data]
        if stand_ins is not None:
            by_element = [tensor[:, stand_ins] for tensor in by_element]
        over_elements = vmap(function, (0,) * len(by_element) + (None,) * len(shared))
        tensors = [*(tensor[:, :count] for tensor in by_element), *shared]
        if batch == 1:
            return torch_internals.tree_map(lambda x: x[None], over_elements(*(x[0] for x in tensors)))
        dims = tuple(0 if len(x) > 1 else None for x in tensors[1:])
        others = (x[0] if dim is None else x for x, dim in zip(tensors[1:], dims))
        return vmap(over_elements, (0, *dims))(tensors[0].expand(batch, -1, -1, -1), *others)

    def _edges(self) -> Tensor:
        elements = self._cells("elements", self._elements, count_of(self.verts, self._batch_size()))
        return torch.stack([elements, elements.roll(1, 1)], -1).flatten(0, 1)

    def _blocks(self, linearize: bool) -> Blocks:
        verts = self._points("verts")
        elements = self._cells("elements", self._elements, verts.shape[1])
        stand_ins = self._memo.get("stand-ins", (elements,), lambda: _stand_ins(elements))
        mesh = verts, elements, stand_ins, self._batch_size()
        if linearize:
            keys = list(self._sources)[1:]
            places = (0, *(1 + len(self._data) + self._shared.index(key) for key in keys))
            # An element has fewer errors than coordinates, as a rule, so reverse mode takes fewer passes.
            differentiate = jacrev(lambda *x: (self._errors(*x),) * 2, places, has_aux=True)
            (of_corners, *others), errors = self._mapped(differentiate, *mesh)
            dense = (
                matmul(
                    derivatives.flatten(3),
                    tangent_basis(getattr(self, key)).flatten(2).permute(1, 2, 0)[:, None],
                )
                for key, derivatives in zip(keys, others)
            )
            blocks = Blocks(errors, (SparseJacobian.at_corners(elements[None], of_corners), *dense))
        else:
            blocks = Blocks(self._mapped(self._errors, *mesh))
        return blocks if stand_ins is None else blocks.scaled(elements[None, :, :1] >= 0)


def _stand_ins(elements: Tensor) -> Tensor | None:
    """Padding is evaluated as a real element and then masked, so that `fn` sees nothing degenerate."""
    real = elements[:, 0] >= 0
    if not real.any():
        raise ValueError("elements is empty")
    return (
        None if real.all() else torch.arange(len(real), device=real.device).where(real, real.nonzero()[0, 0])
    )


def _arguments(kind: str, values: Sequence[Aux] | Aux, like: Verts, *rows: int) -> dict[str, Any]:
    """By attribute name: variables (B, *rows, ...), or tensors (1, *rows, ...) if not floating."""
    arguments = {}
    for place, value in enumerate(values if isinstance(values, Sequence) else [values]):
        name = f"{kind}[{place}]"
        if not isinstance(value, Tensor | th.Variable):
            raise TypeError(f"{name} must be a torch.Tensor or a th.Variable, got {type(value).__name__}")
        shape = tuple(value.shape[isinstance(value, th.Variable) :])
        if shape[: len(rows)] != rows:
            raise ValueError(
                f"{name} must have a row for each of the {rows[0]} elements, after the batch axis if it is a "
                f"th.Variable; got shape {tuple(value.shape)}"
            )
        whole = isinstance(value, Tensor) and not value.is_floating_point()
        arguments[f"{kind}_{place}"] = value[None] if whole else as_aux(name, value, like, *shape)
    return arguments
