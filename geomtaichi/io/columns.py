"""Which columns of a table hold x, y and z."""

import re
from collections import defaultdict
from collections.abc import Sequence
from numbers import Integral

from geomtaichi.io.geometry import Columns, Request

CHOOSE = "choose those of x, y and z, by name or by number from 0, with columns= (--columns in the command)"
WIDEST = 16  # With more columns than this and no names, a row may well not be a point.

_SYNONYMS = (
    {"east", "easting", "eastings"},
    {"north", "northing", "northings"},
    {"elevation", "elev", "height", "altitude", "alt", "up"},
)
# What may stand beside an axis in a name, as in `posx`, `Points:0` or `x_mm`.
_POSITION = re.compile(
    r"p|pos|.*positions?|pts?|points?|coord(inate)?s?|vert(ex|s|ices)?|loc(ation)?|[mck]?m"
)
_OTHER = re.compile(
    r"[nvafrs]|.*(norm|vel|acc|dir|rot|force|gyr|mag|err|std|sigma|scale|delta|disp|rgb|colou?r|tex|uv).*"
)
_NO_COORDINATE = re.compile(
    r"t|(time|norm|rgb).*|id|index|intensity|red|green|blue|lat(itude)?|lon(g|gitude)?|range|azimuth|theta|phi"
)


def checked_columns(columns: Columns) -> list[str | int]:
    """Three different names or numbers. One string lists them with commas, as the command does."""
    if isinstance(columns, str):
        columns = [int(word) if word.strip().isdecimal() else word for word in columns.split(",")]
    chosen = [int(column) if isinstance(column, Integral) else column for column in columns]
    if len(chosen) != 3 or not all(isinstance(c, str | int) for c in chosen) or len(set(chosen)) != 3:
        raise ValueError(f"columns must be three different names or numbers, for x, y and z; got {chosen}")
    return chosen


def asked_columns(request: Request, names: Sequence[str], width: int) -> list[int]:
    """The numbers of the columns that were asked for, if any. Case matters only between names that differ by
    it."""
    found = []
    for column in request.columns or ():
        if isinstance(column, str):
            matches = [i for i, name in enumerate(names) if name == column.strip()]
            matches = matches or [i for i, name in enumerate(names) if name.lower() == column.strip().lower()]
        else:
            matches = [column % width] if -width <= column < width else []
        if len(matches) != 1:
            there = listed(names) if names else f"numbered from 0 to {width - 1}"
            lack = "several columns" if matches else "no column"
            request.lack(f"it has {lack} {column!r}; its columns are {there}")
            return []
        found += matches
    if len(set(found)) < len(found):
        raise ValueError(f"{request.columns} names one column twice")
    return found


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:50]) + ", ..." * (len(names) > 50)


def _plain(name: str) -> str:
    """In lower case, without units, remarks or punctuation: `Pos_X (mm)` is `posx`, and `p[0]` is `p0`."""
    return re.sub(r"[(\[](?![012xyz][)\]])[^()\[\]]*[)\]]| # .*|[\W_]", "", name[:100].lower())


def _vectors(names: Sequence[str]) -> dict[str, list[list[int]]]:
    """For each stem, such as `pos` of `posx` or `xpos`, the columns that it has for each axis."""
    stems: dict[str, list[list[int]]] = defaultdict(lambda: [[], [], []])
    for i, name in enumerate(map(_plain, names)):
        for axis in range(3):
            if name.endswith("xyz"[axis]):
                stems[name[:-1]][axis].append(i)
            elif name.startswith("xyz"[axis]):
                stems[name[1:]][axis].append(i)
            if name[1:] and name.endswith("012"[axis]):
                stems[name[:-1] + "#"][axis].append(i)
    for axis, synonyms in enumerate(_SYNONYMS):
        spelled_out = [i for i, name in enumerate(names) if _plain(name).removesuffix("m") in synonyms]
        stems[""][axis] = stems[""][axis] or spelled_out
    return stems


def mentions_axes(names: Sequence[str]) -> bool:
    return any(sum(map(bool, axes)) >= 2 for stem, axes in _vectors(names).items() if stem[-1:] != "#")


def is_no_axis(name: str) -> bool:
    return bool(_NO_COORDINATE.fullmatch(_plain(name)))


def named_columns(names: Sequence[str], numeric: Sequence[int]) -> list[int]:
    """The columns that these names show to be x, y and z, or [] if they leave any doubt."""
    whole = {stem: axes for stem, axes in _vectors(names).items() if all(axes)}
    positions = [axes for stem, axes in whole.items() if _POSITION.fullmatch(stem.rstrip("#"))]
    # A vector of an unknown name will do only if there is no room for another.
    unknown = [axes for stem, axes in whole.items() if stem[-1:] != "#" and not _OTHER.fullmatch(stem)]
    known = sum(bool(_OTHER.fullmatch(stem)) for stem in whole)
    candidates = positions or unknown * (len(numeric) - 3 * known < 6)
    if "" in whole:  # x, y and z themselves outrank other positions, but their synonyms do not.
        candidates = [whole[""], *positions * (not {*"xyz"} <= {*map(_plain, names)})]
    if len(candidates) == 1 and all(len(axis) == 1 for axis in candidates[0]):
        return [axis[0] for axis in candidates[0]]
    return []


def only_columns(names: Sequence[str], numeric: Sequence[int]) -> list[int]:
    """The numeric columns, if there are just three and their names do not say they are something else."""
    own = [_plain(names[i]) for i in numeric]
    if len(own) != 3 or own == [*"rgb"] or mentions_axes(own) or any(map(is_no_axis, own)):
        return []
    return [] if any(name in {*"xyz"} - {axis} for name, axis in zip(own, "xyz")) else list(numeric)
