"""Still pictures of meshes and clouds, with matplotlib."""

import os
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from geomtaichi.core.checks import check_choice, check_shape
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.io.atomic import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_BLUE, _ORANGE = (0.53, 0.70, 0.88), (0.90, 0.40, 0.10)
_LIGHT = np.array([-0.36, 0.48, 0.8])  # From the viewer's upper left.
_HEXAGON = np.array([(np.cos(angle), np.sin(angle)) for angle in np.arange(6) * np.pi / 3])
_DEPTH_STEP = 0.012  # How finely depths are told apart, as a share of the picture's size.
_MOST_PIECES = 60_000


class _Layer(NamedTuple):
    """Shapes to paint: outlines (N, 6, 2), and one depth, value and brightness for each."""

    outlines: np.ndarray
    depths: np.ndarray
    values: np.ndarray
    light: np.ndarray


def pyplot() -> Any:
    """matplotlib.pyplot, or an error that says how to get it."""
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError(
            "plotting needs matplotlib: install geomtaichi's `plot` extra, or run `pip install matplotlib`"
        ) from error
    return matplotlib.pyplot


def show(
    verts: Tensor,
    faces: Tensor | None = None,
    *,
    values: Tensor | None = None,
    points: Tensor | None = None,
    point_values: Tensor | None = None,
    ax: "Axes | None" = None,
    title: str | None = None,
    view: tuple[float, float] = (25.0, -70.0),
    up: str = "z",
    limits: tuple[float, float] | None = None,
    cmap: str = "viridis",
    colorbar: bool | str = True,
) -> "Axes":
    """Draw a shaded mesh, or a cloud if `faces` is None, and return the matplotlib axes.

    Args:
        verts, faces: (V, 3) and (F, 3). Padding, and whatever has a non-finite position, is left out.
        values: (V,) numbers to colour `verts` by. Non-finite ones are grey.
        points, point_values: a cloud (P, 3) to draw as well, and (P,) numbers to colour it by.
        ax: ordinary 2-D axes, as from `plt.subplots(1, 2, sharex=True, sharey=True)`. By default, new ones.
        view: elevation and azimuth of the orthographic camera in degrees, as in matplotlib's 3-D axes.
        up: the axis that points up: "x", "y" or "z".
        limits: the values at the two ends of `cmap`; by default, their range. Pass the same to compare plots.
        colorbar: whether values get a colour bar, or its label.
    """
    plt = pyplot()
    from matplotlib.collections import PolyCollection

    if ax is not None and ax.name != "rectilinear":
        raise ValueError(f"ax must be ordinary 2-D axes, got projection {ax.name!r}")
    camera = camera_axes(view, up)
    main = _project(camera, "verts", verts, "values", values)
    extra = np.zeros((0, 4))
    if points is not None or point_values is not None:
        extra = _project(camera, "points", points, "point_values", point_values)
    both = np.concatenate([main, extra])
    low, high = _bounds(both)
    size = (high - low)[:2].max() or 1.0
    radius = size * np.clip(0.18 / np.sqrt(1 + len(both if faces is None else extra)), 0.0005, 0.008)
    step = _DEPTH_STEP * size
    scale = plt.cm.ScalarMappable(cmap=plt.get_cmap(cmap).with_extremes(bad="0.7"))
    scale.set_clim(*((low[3], high[3]) if limits is None else map(float, limits)))

    def paint(layer: _Layer, plain: tuple[float, ...] | None) -> np.ndarray:
        colors = plain or scale.to_rgba(np.ma.masked_invalid(layer.values))[:, :3]
        return layer.light[:, None] * colors

    if faces is None:
        first = _dots(main, radius, step)
    else:
        check_shape("faces", faces, "F", 3, batched=False)
        faces = checked_cells("faces", faces.cpu(), 3, verts.detach().cpu())
        first = _triangles(main[faces[faces[:, 0] >= 0].numpy()], step)
    second = _dots(extra, radius, step)
    colors = np.concatenate(
        [
            paint(first, _BLUE if values is None else None),
            paint(second, _ORANGE if point_values is None else None),
        ]
    )
    # Faces and dots are painted together from back to front, so that each can hide the other.
    depths = np.concatenate([first.depths, second.depths])
    order = depths.argsort()[: np.isfinite(depths).sum()]
    outlines = np.concatenate([first.outlines, second.outlines])[order]

    ax = ax or plt.subplots(layout="constrained")[1]
    # A thin edge closes the cracks that anti-aliasing leaves between faces.
    shapes = PolyCollection(outlines, color=colors[order], linewidth=0.3, rasterized=True)  # type: ignore
    ax.add_collection(shapes)
    ax.set(aspect="equal", xmargin=0.02, ymargin=0.02, title=title or ax.get_title())
    ax.autoscale_view()
    ax.set_axis_off()
    if colorbar and (values is not None or point_values is not None):
        bar = ax.figure.colorbar(scale, cax=ax.inset_axes((0.2, -0.06, 0.6, 0.035)), orientation="horizontal")
        bar.set_label(colorbar if isinstance(colorbar, str) else "")
        bar.locator = plt.MaxNLocator(4, steps=[1, 2, 5, 10])
    return ax


def save(path: str | os.PathLike[str], figure: "Figure | None" = None, *, dpi: float = 150) -> None:
    """Save a figure, by default the current one, cropped. A failure leaves an existing file as it was."""
    picture = BytesIO()
    (figure or pyplot().gcf()).savefig(
        picture, format=Path(path).suffix[1:] or "png", dpi=dpi, bbox_inches="tight"
    )
    write_atomically(path, picture.getvalue())


def camera_axes(view: tuple[float, float], up: str) -> np.ndarray:
    """Rows: the directions right, up and towards the viewer."""
    check_choice("up", up, "x", "y", "z")
    elevation, azimuth = np.radians(view)
    right = np.array([-np.sin(azimuth), np.cos(azimuth), 0])
    back = np.array(
        [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
    )
    return np.roll([right, np.cross(back, right), back], "zxy".index(up), axis=1)


def _project(
    camera: np.ndarray, name: str, points: Any, values_name: str, values: Tensor | None
) -> np.ndarray:
    """Rows of right, up, depth and value. Whatever is missing or infinite is NaN."""
    check_shape(name, points, "N", 3, batched=False)
    rows = np.full((len(points), 4), np.nan)
    rows[:, :3] = points.detach().cpu().double().numpy()
    if values is not None:
        check_shape(values_name, values, len(points), batched=False)
        rows[:, 3] = values.detach().cpu().double().numpy()
    rows[np.isinf(rows)] = np.nan
    rows[:, :3] = rows[:, :3] @ camera.T
    return rows


def _bounds(rows: np.ndarray) -> np.ndarray:
    """The least and the greatest in each column, without NaN; zero where there is nothing else."""
    return np.nan_to_num([pick.reduce(rows, initial=np.nan) for pick in (np.fmin, np.fmax)])


def _triangles(corners: np.ndarray, step: float) -> _Layer:
    """Sorting by depth misplaces deep triangles, so they are halved until none spans more than `step`."""
    while len(corners) < _MOST_PIECES and (deep := np.ptp(corners[..., 2], axis=1) > step).any():
        order = corners[deep, :, 2].argsort(1)
        far, other, near = np.take_along_axis(corners[deep], order[..., None], 1).swapaxes(0, 1)
        middle = (far + near) / 2
        halves = [np.stack([end, middle, other], 1) for end in (far, near)]
        corners = np.concatenate([corners[~deep], *halves])
    normals = np.cross(*(corners[:, 1:, :3] - corners[:, :1, :3]).swapaxes(0, 1))
    # Light whichever side faces the viewer, as meshes may be open or inside out.
    length = np.copysign(np.linalg.norm(normals, axis=1), normals[:, 2])
    facing = normals @ _LIGHT / np.where(length == 0, 1, length)
    _, _, depths, values = corners.mean(1).T
    return _Layer(corners[:, [0, 1, 2, 2, 2, 2], :2], depths, values, 0.42 + 0.58 * facing.clip(0, 1))


def _dots(rows: np.ndarray, radius: float, step: float) -> _Layer:
    """A dot is moved forward by `step`, or the face that it lies on could hide it."""
    return _Layer(rows[:, None, :2] + radius * _HEXAGON, rows[:, 2] + step, rows[:, 3], np.ones(len(rows)))
