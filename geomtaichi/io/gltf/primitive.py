"""One part of a mesh: morphed, skinned or placed, and as triangles or points."""

from typing import Any

import numpy as np

from geomtaichi.io.attributes import COLOR, NORMAL, UV
from geomtaichi.io.geometry import NO_FACES, Geometry, Request, skipping_damage
from geomtaichi.io.gltf.asset import Asset
from geomtaichi.io.gltf.nodes import Placement
from geomtaichi.io.polygons import checked_corners, strip_triangles

_POINTS, _LINES, _TRIANGLES, _STRIP, _FAN = 0, (1, 2, 3), 4, 5, 6


def read_primitive(asset: Asset, primitive: Any, placement: Placement, request: Request) -> Geometry | None:
    attributes, mode = primitive.get("attributes", {}), primitive.get("mode", _TRIANGLES)
    if "POSITION" not in attributes or mode in _LINES:
        request.warn(f"its parts that {'are lines' if mode in _LINES else 'have no positions'} are left out")
        return None
    verts = _morphed(asset, primitive, placement, "POSITION")
    count = len(verts)
    if "indices" in primitive:
        corners = asset.array(primitive["indices"], "SCALAR")
        corners = checked_corners(corners, np.broadcast_to(3, len(corners) // 3), count)
    else:
        corners = np.arange(count)
    faces = _triangles(corners, mode, request)

    if "skin" in placement.node:
        matrices = _blended(asset, attributes, placement.matrices, count)[None]
    else:
        matrices = placement.matrices[:, None]
    linear, copies = matrices[..., :3, :3], len(matrices)
    if matrices.size > 16 or not np.array_equal(matrices[0, 0], np.eye(4)):
        verts = _times(linear, verts) + matrices[..., :3, 3]
        # A mirror turns faces inside out, unless their winding is reversed too.
        mirrored = np.sign(np.linalg.det(linear)).sum(1) < 0
        faces = (
            np.where(mirrored[:, None, None], faces[:, ::-1], faces)
            + count * np.arange(copies)[:, None, None]
        )
    drawn = corners if mode == _POINTS and "indices" in primitive else slice(None)
    part = Geometry(verts.reshape(copies, count, 3)[:, drawn].reshape(-1, 3), faces.reshape(-1, 3))
    if request.everything:
        with skipping_damage(part.unread):
            for name, values in _attributes(asset, primitive, placement, linear, part.unread, count).items():
                part.attributes[name] = np.broadcast_to(values, (copies, count))[:, drawn].ravel()
    return part


def _times(linear: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """(N, V, 3), from matrices (N, 1, 3, 3) or (N, V, 3, 3) and vectors (V, 3)."""
    if linear.shape[1] == 1:
        return vectors @ linear[:, 0].transpose(0, 2, 1)
    return np.einsum("nvij,vj->nvi", linear, vectors)


def _morphed(
    asset: Asset, primitive: Any, placement: Placement, name: str, count: int | None = None
) -> np.ndarray:
    values = asset.array(primitive["attributes"][name], "VEC3", count=count)
    weights = placement.node.get("weights", asset.item("meshes", placement.mesh).get("weights", ()))
    for weight, target in zip(weights, primitive.get("targets", ())):
        if weight != 0 and name in target:
            values = values + weight * asset.array(target[name], "VEC3", count=len(values)).astype(np.float64)
    return values.astype(np.result_type(np.float32, values))


def _triangles(corners: np.ndarray, mode: Any, request: Request) -> np.ndarray:
    if mode == _POINTS:
        return NO_FACES
    if mode == _STRIP:
        return strip_triangles(corners, np.array([len(corners)]))
    if mode == _FAN:
        return np.stack([corners[:1].repeat(len(corners[2:])), corners[1:-1], corners[2:]], 1)
    if mode != _TRIANGLES:
        raise ValueError(f"a part has the mode {mode!r:.20}, which is not in glTF 2.0")
    if len(corners) % 3:
        request.warn("a list of triangles ends with one that lacks corners, and is left out")
    return corners[: len(corners) // 3 * 3].reshape(-1, 3)


def _blended(asset: Asset, attributes: Any, joints: np.ndarray, count: int) -> np.ndarray:
    """Each vertex's transform (V, 4, 4), by linear blend skinning."""
    matrices, total = np.zeros((count, 4, 4)), np.zeros(count)
    for name in [name for name in attributes if name.startswith("JOINTS_")]:
        indices = asset.array(attributes[name], "VEC4", count=count)
        weights = asset.array(attributes[name.replace("JOINTS", "WEIGHTS")], "VEC4", count=count)
        indices = np.where(weights != 0, indices, 0).astype(np.int64)
        if not ((indices >= 0) & (indices < len(joints))).all():
            raise ValueError(f"a vertex uses a joint that is not among its skin's {len(joints)}")
        for index, weight in zip(indices.T, weights.T):
            matrices += weight[:, None, None] * joints[index]
            total += weight
    if not (total > 0).all():
        raise ValueError("a skinned mesh has vertices with no joints or weights")
    return matrices / total[:, None, None]


def _attributes(
    asset: Asset, primitive: Any, placement: Placement, linear: np.ndarray, unread: list[str], count: int
) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {}
    for name, index in primitive["attributes"].items():
        if name == "NORMAL":
            # Normals go by the inverse transpose: the cofactors, up to a factor.
            cofactors = np.cross(linear[..., [1, 2, 0], :], linear[..., [2, 0, 1], :])
            cofactors *= np.sign(np.linalg.det(linear))[..., None, None]
            normals = _times(cofactors, _morphed(asset, primitive, placement, name, count))
            normals = np.nan_to_num(normals / np.linalg.norm(normals, axis=-1, keepdims=True))
            columns |= dict(zip(NORMAL, normals.astype(np.float32).transpose(2, 0, 1)))
        elif name == "COLOR_0":
            colors = asset.array(index, "VEC3", "VEC4", count=count)
            columns |= dict(zip((*COLOR, "alpha"), colors.T))
        elif name == "TEXCOORD_0":  # glTF counts down from the top of the image.
            s, t = asset.array(index, "VEC2", count=count).T
            columns |= dict(zip(UV, (s, 1.0 - t)))
        elif name.startswith("_") and asset.item("accessors", index)["type"] == "SCALAR":
            columns[name[1:].lower()] = asset.array(index, "SCALAR", count=count)[:, 0]
        elif not name.startswith(("POSITION", "JOINTS", "WEIGHTS")):
            unread.append(name)
    unread += ["morph targets"] * bool(primitive.get("targets"))
    return columns
