"""The values that vertices carry besides their position. Known ones get PLY's names in every format."""

import re
from collections.abc import Iterable

import numpy as np

from geomtaichi.io.geometry import Geometry, Names

NORMAL, COLOR, UV = ("nx", "ny", "nz"), ("red", "green", "blue"), ("s", "t")

_SPELLINGS = {
    NORMAL: [
        " ".join(form.format(axis) for axis in axes)
        for form in ("n{}", "norm{}", "normal{}", "normals{}", "{}normal", "scalarn{}")
        for axes in ("xyz", "012")
    ],
    COLOR: ["red green blue", "r g b", "diffusered diffusegreen diffuseblue", "rgb0 rgb1 rgb2"],
    UV: ["s t", "textureu texturev"],
    ("intensity",): ["intensity"],
}
_IN_WORDS = {NORMAL: "normals", COLOR: "colours", UV: "texture coordinates"}
_IN_WORDS |= {("mtllib", "usemtl"): "materials", ("o", "g"): "groups"}


def with_usual_names(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The columns in the same order, with `normal_x` as `nx`, `R` as `red`, and so on."""
    plain = {re.sub(r"[\W_]", "", name.lower()): name for name in columns}
    renamed: dict[str, str] = {}
    for usual, spellings in _SPELLINGS.items():
        found = next((words for words in map(str.split, spellings) if plain.keys() >= set(words)), None)
        if found and not any(new in columns and plain[old] != new for old, new in zip(found, usual)):
            renamed |= {plain[old]: new for old, new in zip(found, usual)}
    return {renamed.get(name, name): values for name, values in columns.items()}


def name_unnamed(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Name the further columns of a table without a header, where their values leave little doubt."""
    names, values = list(columns), list(columns.values())
    for i in reversed(range(len(names) - 2)):
        if all(column.dtype != object for column in values[i : i + 3]):
            lengths = np.linalg.norm(values[i : i + 3], axis=0)
            lengths = lengths[lengths > 0]
            if len(lengths) and (abs(lengths - 1) < 0.02).all():
                names[i : i + 3] = NORMAL
                break
    # With more bytes than three, or than three and an opaque alpha, any of them may be the colour.
    small = [i for i, name in enumerate(names) if name.startswith("column_") and values[i].dtype == np.uint8]
    if len(small) == 3 or (len(small) == 4 and (values[small[3]] == 255).all()):
        for i, name in zip(small, (*COLOR, "alpha")):
            names[i] = name if small[2] == small[0] + 2 else names[i]
    return dict(zip(names, values))


def narrowed(values: np.ndarray) -> np.ndarray:
    """Numbers that were read from text, as small integers if they all are."""
    for dtype in np.uint8, np.uint16, np.int32:
        if np.array_equal(small := values.astype(dtype), values):
            return small
    return values


def take_colors(geometry: Geometry, top: int, channels: Names = COLOR) -> np.ndarray:
    """Remove the colours, and return them as (V, C) from 0 to `top`: in floats if that is 1."""
    colors = geometry.take(channels)
    # Files do not state the range, and LAS files often hold bytes in their 16-bit fields.
    most = np.nan_to_num(colors).max()
    full = 1 if colors.dtype.kind == "f" and most <= 1 else 255 if most <= 255 else 65535
    colors = np.nan_to_num(colors.astype(np.float64) * top / full).clip(0, top)
    return colors if top == 1 else colors.round().astype(np.min_scalar_type(top))


def restore_byte_colors(geometry: Geometry) -> None:
    """Make bytes of colours that were made from bytes. Many programs read no others."""
    names = [name for name in (*COLOR, "alpha") if geometry.has((name,))]
    if not geometry.has(COLOR):
        return
    colors = np.stack([geometry.attributes[name] for name in names])
    for step in [1 / 255] if colors.dtype.kind == "f" and colors.max() <= 1 else [1, 257, 256]:
        small = (colors / step).round().astype(np.uint8)
        if np.allclose(small * float(step), colors, rtol=0, atol=1e-6):
            geometry.attributes |= dict(zip(names, small))
            return


def fits_float64(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" or -(2**53) <= int(values.min()) <= int(values.max()) <= 2**53


def take_numbers(geometry: Geometry, *, long_integers: bool = True) -> dict[str, np.ndarray]:
    """Remove every attribute that is not text, and return them under names that suit any header.

    Without `long_integers`, those that float64 would round stay too.
    """
    taken: dict[str, np.ndarray] = {}
    for name, values in list(geometry.attributes.items()):
        if values.dtype.kind not in "iuf" or not (long_integers or fits_float64(values)):
            continue
        plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:30] or "column"
        while plain in taken or plain.lower() in ("x", "y", "z"):
            plain += "_"
        taken[plain] = geometry.attributes.pop(name)
    return taken


def move_corners_to_vertices(geometry: Geometry) -> None:
    """Make attributes of the corner values on which all the faces around each vertex agree."""
    for names, (values, rows) in list(geometry.corners.items()):
        shared = np.zeros((len(geometry.verts), len(names)))
        shared[geometry.faces] = values[rows, : len(names)]
        if rows.min() >= 0 and np.array_equal(shared[geometry.faces], values[rows, : len(names)]):
            geometry.attributes |= dict(zip(names, shared.T))
            del geometry.corners[names]


def in_words(names: Iterable[str]) -> list[str]:
    words = {name: word for group, word in _IN_WORDS.items() for name in group}
    return list(dict.fromkeys(words.get(name, name) for name in names))
