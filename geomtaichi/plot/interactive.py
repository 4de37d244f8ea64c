"""Meshes and clouds to turn and zoom, with plotly."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from geomtaichi.core.checks import MeshLike, check_choice, check_shape
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.index import parts_of

_COLORS = "#87b3e0", "#e6661a", "#66b380", "#b380cc", "#d9bf59", "#999999"


def view(
    *shapes: MeshLike | Tensor,
    values: Sequence[Tensor | None] | Tensor | None = None,
    names: Sequence[str] | None = None,
    title: str | None = None,
    up: str = "z",
    limits: tuple[float, float] | None = None,
    cmap: str = "viridis",
) -> Any:
    """A plotly figure of `Mesh`es and clouds (N, 3). A notebook shows it, and `.write_html(path)` saves a
    page.

    Args:
        values: for each shape, (N,) numbers to colour its vertices by, or None. One tensor is for the first.
        names: for the legend, in which a click hides a shape.
        up, limits, cmap: as for `show`. All shapes share one colour scale.
    """
    try:
        import plotly.graph_objects as go
    except ImportError as error:
        raise ImportError(
            "view needs plotly: install geomtaichi's `plot` extra, or run `pip install plotly`"
        ) from error
    check_choice("up", up, "x", "y", "z")
    if values is None or isinstance(values, Tensor):
        values = [values, *[None] * len(shapes)][: len(shapes)]
    names = [f"shape {place}" for place in range(len(shapes))] if names is None else names
    if not len(shapes) == len(values) == len(names):
        raise ValueError(f"values and names must have an entry for each of the {len(shapes)} shapes")
    figure = go.Figure()
    for place, (shape, own, name) in enumerate(zip(shapes, values, names)):
        verts, faces, _ = parts_of(shape)
        check_shape(f"shapes[{place}]", verts, "N", 3, batched=False)
        rows, color = _array(verts), _COLORS[place % len(_COLORS)]
        common = dict(zip("xyz", rows.T), name=html.escape(name, quote=False), showlegend=len(shapes) > 1)
        if own is not None:
            check_shape(f"values[{place}]", own, len(rows), batched=False)
        if faces is None:
            paint = {"color": color} if own is None else {"color": _array(own), "coloraxis": "coloraxis"}
            figure.add_scatter3d(**common, mode="markers", marker={"size": 1.5, **paint})
            continue
        check_shape("faces", faces, "F", 3, batched=False)
        cells = checked_cells("faces", faces, 3, verts).cpu().numpy()
        cells = cells[(cells[:, 0] >= 0) & np.isfinite(rows[cells]).all((1, 2))]
        paint = {"color": color} if own is None else {"intensity": _array(own), "coloraxis": "coloraxis"}
        figure.add_mesh3d(**common, **paint, **dict(zip("ijk", cells.T)), lighting={"ambient": 0.55})
    low, high = (None, None) if limits is None else map(float, limits)
    upward, eye = (dict(zip("xyz", np.roll(x, "zxy".index(up)))) for x in ([0, 0, 1], [0.9, -2.4, 1.0]))
    return figure.update_layout(
        title=title and html.escape(title, quote=False),
        scene={"aspectmode": "data", "camera": {"up": upward, "eye": eye}},
        coloraxis={"colorscale": cmap, "cmin": low, "cmax": high},
        legend={"orientation": "h", "itemsizing": "constant"},
        template="plotly_white",
    )


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
