"""What the commands read and write."""

import json
import re
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from geomtaichi import plot
from geomtaichi.io import save_mesh
from geomtaichi.io.atomic import check_writable
from geomtaichi.io.formats import format_of
from geomtaichi.io.load import load_geometry
from geomtaichi.ops import knn, point_face_distance


class Shape(NamedTuple):
    """A mesh, or a cloud if `faces` is None."""

    verts: Tensor
    faces: Tensor | None

    def distance_from(self, points: Tensor) -> Tensor:
        if self.faces is None:
            return knn(points, self.verts).distance[:, 0]
        return point_face_distance(points, self.verts, self.faces)


def device_of(options: Namespace) -> torch.device:
    device = torch.device(options.device)
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.is_available()):
        raise ValueError(f"--device {options.device} is not available; use cpu, or cuda if torch finds a GPU")
    return device


def read(path: str, options: Namespace) -> Shape:
    return Shape(*load_geometry(path, device=device_of(options)))


def read_transform(path: str) -> Tensor:
    text = Path(path).expanduser().read_text("utf-8-sig", errors="replace")
    try:
        if text.lstrip().startswith("{"):
            text = str(json.loads(text)["transform"])
        numbers = [float(word) for word in re.findall(r"[^\s,;\[\]]+", re.sub("#.*", "", text))]
        return torch.tensor(numbers, dtype=torch.float64).view(4, 4)
    except (ValueError, KeyError, RuntimeError):
        raise ValueError(f"{path}: expected 16 numbers, row by row, or the JSON report of register") from None


def check_outputs(options: Namespace, source: Shape) -> None:
    """Fail now on whatever would stop `write` after the work."""
    if options.output is not None:
        format_of(options.output, "cloud" if source.faces is None else "mesh")
        check_writable(options.output)
    if options.plot is not None:
        check_writable(options.plot)
        kinds = plot._pyplot().Figure().canvas.get_supported_filetypes()
        if Path(options.plot).suffix[1:].lower() not in kinds:
            raise ValueError(f"{options.plot}: unknown kind of picture; use .png, .jpg, .pdf or .svg")


def write(options: Namespace, result: Shape, target: Shape, title: str) -> None:
    """Save the picture and then `result`, which is last so that no failure comes after it."""
    if options.plot is not None:
        figure = plot._pyplot().Figure((12, 5.5), layout="constrained")
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        for ax, name, shape, other in zip(panels, (title, "target"), (result, target), (target, result)):
            errors = other.distance_from(shape.verts)
            plot.show(
                *shape, values=errors, ax=ax, title=name, up=options.up, colorbar="distance to the other"
            )
        plot.save(options.plot, figure)
    if options.output is not None:
        save_mesh(options.output, *result)
