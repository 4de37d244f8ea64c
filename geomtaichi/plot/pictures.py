"""Still pictures of meshes and clouds, with matplotlib."""

import os
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from geomtaichi.core.checks import check_choice, check_shape
from geomtaichi.core.value_checks import checked_cells
from geomtaichi.io.atomic import write_atomically
from geomtaichi.render.cameras import Camera
from geomtaichi.render.raster import rasterize

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_BLUE, _ORANGE = (0.53, 0.70, 0.88), (0.90, 0.40, 0.10)
_LIGHT = np.array([-0.36, 0.48, 0.8])  # From the viewer's upper left.
_HEXAGON = np.array([(np.cos(angle), np.sin(angle)) for angle in np.arange(6) * np.pi / 3])
_PIXELS = 1200  # Along the longer side.
_DISTANCE = 1e4  # In sizes of the shape. From there a view is orthographic to within a fraction of a pixel.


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
    from matplotlib.image import AxesImage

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
    scale = plt.cm.ScalarMappable(cmap=plt.get_cmap(cmap).with_extremes(bad="0.7"))
    scale.set_clim(*((low[3], high[3]) if limits is None else map(float, limits)))

    def painted(corners: np.ndarray, plain: tuple[float, ...] | None) -> tuple[np.ndarray, np.ndarray]:
        colors = plain or scale.to_rgba(np.ma.masked_invalid(corners[..., 3].mean(1)))[:, :3]
        return corners[..., :3], _brightness(corners[..., :3])[:, None] * colors

    if faces is None:
        first = _dots(main, radius)
    else:
        check_shape("faces", faces, "F", 3, batched=False)
        faces = checked_cells("faces", faces.cpu(), 3, verts.detach().cpu())
        first = main[faces[faces[:, 0] >= 0].numpy()]
    layers = (
        painted(first, _BLUE if values is None else None),
        painted(_dots(extra, radius), _ORANGE if point_values is None else None),
    )
    corners, colors = map(np.concatenate, zip(*layers))
    dotted = faces is None or np.isfinite(extra[:, :3]).all(1).any()
    pad = np.array([2, 2, 0, 0]) * radius * (dotted or (high <= low)[:2].any())
    low, high = low - pad, high + pad  # Room for dots, and for a mesh that is seen edge on.

    ax = ax or plt.subplots(layout="constrained")[1]
    image = AxesImage(
        ax, extent=(low[0], high[0], low[1], high[1]), origin="lower", interpolation="antialiased"
    )
    image.set_data(_picture(corners, colors, low[:3], high[:3]))
    ax.add_image(image)
    ax.update_datalim([low[:2], high[:2]])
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


def _brightness(corners: np.ndarray) -> np.ndarray:
    """Of whichever side faces the viewer, as meshes may be open or inside out."""
    normals = np.cross(*(corners[:, 1:] - corners[:, :1]).swapaxes(0, 1))
    length = np.copysign(np.linalg.norm(normals, axis=1), normals[:, 2])
    return 0.42 + 0.58 * (normals @ _LIGHT / np.where(length == 0, 1, length)).clip(0, 1)


def _dots(rows: np.ndarray, radius: float) -> np.ndarray:
    """A hexagon of four faces for each row. It faces the light, just in front of its place."""
    offsets = np.column_stack([_HEXAGON, 2 - _HEXAGON @ _LIGHT[:2] / _LIGHT[2], np.zeros(6)])
    return (rows[:, None, None] + radius * offsets[[[0, 1, 2], [2, 3, 4], [4, 5, 0], [0, 2, 4]]]).reshape(
        -1, 3, 4
    )


def _picture(corners: np.ndarray, colors: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """RGBA bytes of the triangles `corners` (F, 3, 3), in a box that is seen along z from afar."""
    sound = np.isfinite(corners).all((1, 2))
    sides, distance = high - low, _DISTANCE * (high - low).max()
    width, height = np.ceil(_PIXELS * sides[:2] / sides[:2].max()).astype(int).tolist()
    intrinsics = np.diag([width * distance / sides[0], height * distance / sides[1], 1])
    points = (corners[sound].reshape(-1, 3) - low) * [1, 1, -1] + [0, 0, distance]
    camera = Camera(torch.from_numpy(intrinsics), torch.eye(4, device="cpu"), (height, width))
    face = rasterize(
        torch.from_numpy(points), torch.arange(len(points), device="cpu").view(-1, 3), camera
    ).face
    palette = np.vstack([np.column_stack([colors[sound], np.ones(sound.sum())]), [1, 1, 1, 0]])
    return (255 * palette).round().astype(np.uint8)[face.numpy()]
