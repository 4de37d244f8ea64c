"""The scene that a glTF file draws before any animation, as one mesh or cloud."""

import numpy as np

from geomtaichi.io.geometry import Geometry, Request
from geomtaichi.io.gltf.asset import Asset, natural
from geomtaichi.io.gltf.nodes import Placement, find_placements
from geomtaichi.io.gltf.primitive import read_primitive

_MOST_COPIED = 1 << 27  # Vertices and corners that instances may add. A small file can ask for any number.


def read(data: bytes, request: Request) -> Geometry:
    try:
        asset = Asset(data, request)
        placements = sorted(find_placements(asset), key=lambda placement: placement.mesh)
        _check_size(asset, placements)
        parts = [
            part
            for placement in placements
            for primitive in asset.item("meshes", placement.mesh)["primitives"]
            if (part := read_primitive(asset, primitive, placement, request))
        ]
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"its JSON does not follow glTF 2.0: {cause}") from None
    if not parts:
        raise ValueError("it has no vertices: its scene draws no triangles or points")
    if len(parts) > 1 or len(asset.json.get("nodes", ())) > 1:
        request.simplified.add("separate parts")
    geometry = _joined(parts)
    geometry.unread += [
        kind for kind in ("textures", "materials", "skins", "animations") if asset.json.get(kind)
    ]
    return geometry


def _check_size(asset: Asset, placements: list[Placement]) -> None:
    sizes, total = {}, 0
    for mesh, node, matrices in placements:
        for primitive in asset.item("meshes", mesh)["primitives"]:
            for index in {primitive.get("attributes", {}).get("POSITION"), primitive.get("indices")} - {None}:
                sizes[index] = natural(asset.item("accessors", index)["count"], "an accessor's count")
                total += sizes[index] * (1 if "skin" in node else len(matrices))
    if total - sum(sizes.values()) > _MOST_COPIED:
        raise ValueError(f"its instances come to {total} vertices and corners, too many for one mesh")


def _joined(parts: list[Geometry]) -> Geometry:
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *(len(part.verts) for part in parts)])
    whole = Geometry(
        np.concatenate([part.verts for part in parts]),
        np.concatenate([part.faces + start for part, start in zip(parts, starts)]),
        unread=[name for part in parts for name in part.unread],
    )
    for name in dict.fromkeys(name for part in parts for name in part.attributes):
        if all(name in part.attributes for part in parts):
            whole.attributes[name] = np.concatenate([part.attributes[name] for part in parts])
        else:
            whole.unread.append(name)
    return whole
