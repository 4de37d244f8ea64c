"""Wavefront OBJ. trimesh's reader splits, drops and reorders vertices, so it is not used."""

import re
from collections import defaultdict
from itertools import groupby, pairwise

import numpy as np

from geomtaichi.io.attributes import COLOR, NORMAL, UV, take_colors
from geomtaichi.io.geometry import Geometry, Indexed, Request, skipping_damage
from geomtaichi.io.polygons import checked_corners, spans, triangle_corners
from geomtaichi.io.text import COMMENT, Block, as_text, blank, blocks, check_last_line, encoded, format_rows

_SIGNATURE = "# Written by geomtaichi\n"
_STATEMENTS = ("mtllib", "usemtl", "o", "g", "s")
# A backslash before a new statement continues nothing: it ends a Windows path.
_CONTINUATION = re.compile(rb"(?i)\\(?:\s*\Z|[ \t]*\n\s*(?!\s|(?:v[tn]?|f|usemtl|mtllib|[ogs])[ \t]))")


def read(data: bytes, request: Request) -> Geometry:
    original = text = as_text(data)
    check_last_line(text, ours=text.startswith(_SIGNATURE.encode()))
    if b"\\" in text:
        text = blank(_CONTINUATION, blank(COMMENT, text))
    reader = _Reader(request)
    for block in blocks(text, original=original, separator=b"/"):
        reader.add(block)
    geometry = reader.finish()
    _check_whole(original, geometry)
    return geometry


class _Reader:
    """Gathers the arrays of one block after another."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self.counts: dict[str, int] = defaultdict(int)
        self.statements: list[tuple[int, str]] = []  # By the number of polygons before them.
        self.unread: set[str] = set()
        self.damage: list[str] = []

    def add(self, block: Block) -> None:
        v, vt, vn, f, fo = block.starting_with("v", "vt", "vn", "f", "fo")
        f |= fo
        self._add_others(block, ~(v | vt | vn | f), f)
        # In 1/2/3 and 1//3, the fields after the first are tied to it.
        tied = block.raw[block.starts - 1] == ord("/")
        widths = block.widths
        if tied.any():
            widths = widths - np.add.reduceat(tied, block.first, dtype=np.int64)
            if (slashed := v & (widths != block.widths)).any():
                raise ValueError(f"line {block.line(block.first[slashed.argmax()])}: a coordinate has a /")
        fields, sizes = spans(block.first[f] + 1, block.widths[f] - 1), widths[f] - 1
        corners = fields[~tied[fields]]
        self._keep("f", sizes)
        self._keep("v of f", self._from_zero(block.numbers(corners, whole=True), "v", v, f, sizes))
        self._keep("v", block.after_keyword(v, 3))
        if self.request.everything and not self.damage:
            with skipping_damage(self.damage):
                self._add_values(block, (v, vt, vn, f), tied, fields, sizes)

    def _add_values(
        self,
        block: Block,
        kinds: tuple[np.ndarray, ...],
        tied: np.ndarray,
        fields: np.ndarray,
        sizes: np.ndarray,
    ) -> None:
        """Colours, texture coordinates and normals. `fields` are those of the faces."""
        (v, vt, vn, f), corners = kinds, fields[~tied[fields]]
        colored = v & (block.widths >= 7)
        self._keep("colors", block.after_keyword(colored, 3, skip=3))
        if (v & ~np.isin(block.widths, (4, 7))).any():
            self.unread.add("further numbers of vertices")
        third = (block.raw[block.starts - 2] == ord("/")) | np.roll(tied, 1)
        for name, lines, is_one in ("vt", vt, tied & ~third), ("vn", vn, tied & third):
            chosen, indices = fields[is_one[fields]], np.zeros(len(corners), np.int64)
            indices[np.searchsorted(corners, chosen) - 1] = block.numbers(chosen, whole=True)
            self._keep(f"{name} of f", self._from_zero(indices, name, lines, f, sizes))
            values = np.zeros((len(lines), 3))
            for i in range(3):
                present = lines & (block.widths > i + 1)
                values[present, i] = block.after_keyword(present, 1, skip=i)[:, 0]
            self._keep(name, values[lines])

    def _keep(self, name: str, values: np.ndarray) -> None:
        self.parts[name].append(values)
        self.counts[name] += len(values)

    def _joined(self, name: str) -> np.ndarray:
        return np.concatenate(self.parts.pop(name))

    def _from_zero(
        self, indices: np.ndarray, name: str, lines: np.ndarray, faces: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        if indices.min(initial=0) >= 0:
            return indices - 1
        # A negative index counts back from the last one defined so far.
        defined = (self.counts[name] + lines.cumsum()[faces]).repeat(sizes)
        return indices + np.where(indices < 0, defined, -1)

    def _add_others(self, block: Block, lines: np.ndarray, faces: np.ndarray) -> None:
        if not self.request.everything and lines.any():
            lines = lines & ~np.any(block.starting_with(*_STATEMENTS), 0)
        for field, before in zip(block.first[lines], self.counts["f"] + faces.cumsum()[lines]):
            keyword = block.word(field).lower()
            if not keyword[0].isalpha() or re.match(r"[vf][^a-z]", keyword):
                raise ValueError(
                    f"line {block.line(field)}: expected a keyword such as v or f, got {keyword[:40]!r}"
                )
            if keyword in _STATEMENTS:
                start = block.offset + block.starts[field]
                line = re.compile(rb"[^\n]*").match(block.original, start)
                statement = line[0].decode(errors="surrogateescape") if line else keyword
                self.statements.append((before, keyword + statement[len(keyword) :].rstrip("\\ \t")))
            elif keyword == "surf":
                self.request.warn("its free-form surfaces are left out; export them as polygons")
            else:
                self.unread.add(f"{keyword[:20]} statements")

    def finish(self) -> Geometry:
        verts, sizes = self._joined("v"), self._joined("f")
        corners = checked_corners(self._joined("v of f"), sizes, len(verts))
        places = triangle_corners(verts, corners, sizes, self.request)
        geometry = Geometry(verts, corners[places].reshape(-1, 3), unread=self.damage)
        if self.damage or not self.request.everything:
            return geometry
        if len(colors := self._joined("colors")) == len(verts):
            geometry.attributes |= dict(zip(COLOR, colors.T))
        elif len(colors):
            self.unread.add("colours")
        for name, names in ("vt", UV), ("vn", NORMAL):
            values, rows = self._joined(name), self._joined(f"{name} of f")[places].reshape(-1, 3)
            if 0 <= rows.max(initial=-1) < len(values):
                geometry.corners[names] = Indexed(values, rows.clip(-1))
            elif len(values) == len(verts):
                geometry.attributes |= dict(zip(names, values.T))
            elif len(values):
                self.unread.add(f"{name} statements")
        first_corners = np.arange(len(corners))[places].reshape(-1, 3)[:, 0]
        next_face = np.searchsorted(first_corners, np.append(0, sizes.cumsum()))
        geometry.statements = [(int(next_face[before]), line) for before, line in self.statements]
        geometry.unread = sorted(self.unread)
        return geometry


def _check_whole(text: bytes, geometry: Geometry) -> None:
    """The format has no counts, but our own files open with them."""
    declared = re.match(
        re.escape(_SIGNATURE).encode() + rb"# Vertices: (\d{1,18})\n# Faces: (\d{1,18})\n", text
    )
    if declared and (len(geometry.verts) < int(declared[1]) or len(geometry.faces) < int(declared[2])):
        raise ValueError(
            f"the file is truncated: it has {len(geometry.verts)} vertices and {len(geometry.faces)} faces, "
            "fewer than its opening comments say; if you removed some, remove those comments too"
        )


def write(geometry: Geometry) -> bytes:
    verts, faces = geometry.verts, geometry.faces
    columns = [*verts.T, *(take_colors(geometry, 1).T if geometry.has(COLOR) else ())]
    parts = [f"{_SIGNATURE}# Vertices: {len(verts)}\n# Faces: {len(faces)}\n"]
    parts += [f"{line}\n" for _, line in geometry.statements if line.startswith("mtllib")]
    parts.append(format_rows(columns, "v %r %r %r" + " %.9g" * (len(columns) - 3)))
    indices = np.full((len(faces), 3, 3), -1)  # For each corner, those of v, vt and vn.
    indices[..., 0] = faces
    for i, (keyword, names) in enumerate([("vt", UV), ("vn", NORMAL)], 1):
        if geometry.has(names):
            geometry.corners[names] = Indexed(geometry.take(names), faces)
        if names in geometry.corners:
            values, indices[..., i] = geometry.corners.pop(names)
            values = values if values[:, len(names) :].any() else values[:, : len(names)]
            parts.append(format_rows([*values.T], keyword + " %r" * values.shape[1]))
    # Write runs of faces that have the same kinds of index, and no statement between them.
    present = indices.min(1) >= 0
    others = [(face, line) for face, line in geometry.statements if not line.startswith("mtllib")]
    before = {face: [line for _, line in lines] for face, lines in groupby(others, lambda pair: pair[0])}
    changes = np.flatnonzero((present[1:] != present[:-1]).any(1)) + 1
    cuts = sorted({0, len(faces), *before, *changes.tolist()})
    for start, stop in pairwise(cuts):
        _, textured, shaded = present[start]
        corner = " %d" + ("/%d" if textured else "/" * int(shaded)) + "/%d" * int(shaded)
        parts += [f"{line}\n" for line in before.get(start, ())]
        rows = indices[start:stop, :, present[start]].reshape(stop - start, -1) + 1
        parts.append(format_rows([*rows.T], "f" + corner * 3))
    geometry.statements = []
    return encoded("".join(parts))
