"""The scene that a glTF file draws before any animation, as one mesh or cloud."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from geomtaichi.io.attributes import COLOR, NORMAL, UV
from geomtaichi.io.geometry import NO_FACES, Geometry, Request
from geomtaichi.io.gltf.asset import Asset, natural
from geomtaichi.io.polygons import checked_corners, strip_triangles

_POINTS, _LINES, _TRIANGLES, _STRIP, _FAN = 0, (1, 2, 3), 4, 5, 6
_MOST_COPIED = 1 << 27  # Vertices and corners that instances may add. A small file can ask for any number.


class _Placement(NamedTuple):
    """A mesh, and where a node draws it."""

    mesh: int
    node: Any
    matrices: np.ndarray  # (N, 4, 4): of each instance, or of each joint if the node has a skin


def read(data: bytes, request: Request) -> Geometry:
    try:
        asset = Asset(data, request)
        placements = sorted(_placements(asset), key=lambda placement: placement.mesh)
        _check_size(asset, placements)
        parts = [
            part
            for placement in placements
            for primitive in asset.item("meshes", placement.mesh)["primitives"]
            if (part := _read_primitive(asset, primitive, placement, request))
        ]
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"its JSON does not follow glTF 2.0: {cause}") from None
    if not parts:
        raise ValueError("it has no vertices: its scene draws no triangles or points")
    geometry = _joined(parts)
    geometry.unread += [
        kind for kind in ("textures", "materials", "skins", "animations") if asset.json.get(kind)
    ]
    return geometry


def _extension(node: Any, name: str) -> Any:
    return node.get("extensions", {}).get(name, {})


def _placements(asset: Asset) -> Iterator[_Placement]:
    nodes = asset.json.get("nodes", [])
    if not nodes and not asset.json.get("scenes"):  # A library of meshes.
        yield from (_Placement(i, {}, np.eye(4)[None]) for i in range(len(asset.json.get("meshes", []))))
        return
    roots, world = _hierarchy(asset)
    if asset.json.get("scenes"):
        roots = asset.item("scenes", asset.json.get("scene", 0)).get("nodes", [])
    else:
        coarser = {i for node in nodes for i in _extension(node, "MSFT_lod").get("ids", ())}
        roots = [i for i in roots if i not in coarser]
    stack, seen = roots[::-1], set()
    while stack:
        node = asset.item("nodes", index := stack.pop())
        if index in seen or _extension(node, "KHR_node_visibility").get("visible") is False:
            continue
        seen.add(index)
        stack += node.get("children", [])[::-1]
        if "mesh" not in node:
            continue
        instances = _extension(node, "EXT_mesh_gpu_instancing").get("attributes", {})
        if "skin" in node and instances:
            raise ValueError(f"node {index} has both a skin and EXT_mesh_gpu_instancing, which is undefined")
        if "skin" in node:  # The joints alone place a skinned mesh.
            matrices = _joints(asset, asset.item("skins", node["skin"]), world)
        else:
            matrices = world[index] @ _instances(asset, instances)
            matrices = matrices[matrices[:, :3, :3].any((1, 2))]  # A scale of zero hides a mesh.
        if matrices[:, :3, :3].any():
            yield _Placement(natural(node["mesh"], "a node's mesh"), node, matrices)


def _hierarchy(asset: Asset) -> tuple[list[int], dict[int, np.ndarray]]:
    """The nodes that have no parent, and every node's transform into the world."""
    nodes = asset.json.get("nodes", [])
    children = [child for node in nodes for child in node.get("children", [])]
    roots = sorted(set(range(len(nodes))).difference(children))
    world: dict[int, np.ndarray] = {}
    stack = [(root, np.eye(4)) for root in roots] if len(set(children)) == len(children) else []
    while stack:
        index, above = stack.pop()
        node = asset.item("nodes", index)
        world[index] = above @ _local(node)
        stack += [(child, world[index]) for child in node.get("children", [])]
    if len(world) < len(nodes):
        raise ValueError("its nodes do not form trees: one has two parents, or is its own ancestor")
    return roots, world


def _local(node: Any) -> np.ndarray:
    def numbers(key: str, *default: float) -> np.ndarray:
        values = np.array(node.get(key, default), np.float64)
        if values.shape != (len(default),) or not np.isfinite(values).all():
            raise ValueError(f"a node's {key} must be {len(default)} numbers, got {node[key]!r:.80}")
        return values[None]

    matrix = np.eye(4)
    if "matrix" in node:
        matrix = numbers("matrix", *matrix.ravel()).reshape(4, 4).T
        if not np.allclose(matrix[3], (0, 0, 0, 1), atol=1e-6):
            raise ValueError("a node's matrix must list columns, and have (0, 0, 0, 1) as its last row")
    if not node.keys() & {"translation", "rotation", "scale"}:
        return matrix
    parts = _compose(
        numbers("translation", 0, 0, 0), numbers("rotation", 0, 0, 0, 1), numbers("scale", 1, 1, 1)
    )
    # A node must not have both forms, but some writers spell out the identity in one of them.
    if not any(np.array_equal(*pair) for pair in [(matrix, np.eye(4)), (parts[0], np.eye(4))]):
        raise ValueError("a node has both a matrix and a translation, rotation or scale")
    return matrix @ parts[0]


def _compose(translation: np.ndarray, rotation: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Transforms (N, 4, 4) that scale, then turn by the quaternions (x, y, z, w), then shift."""
    length = np.linalg.norm(rotation, axis=1)
    if not (length > 0).all():
        raise ValueError("a rotation is not a unit quaternion")
    x, y, z, w = rotation.T / length
    turn = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    matrices = np.tile(np.eye(4), (len(translation), 1, 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = np.transpose(turn, (2, 0, 1)) * scale[:, None], translation
    return matrices


def _instances(asset: Asset, attributes: Any) -> np.ndarray:
    defaults = {"TRANSLATION": (0, 0, 0), "ROTATION": (0, 0, 0, 1), "SCALE": (1, 1, 1)}
    given = {
        key: asset.array(attributes[key], f"VEC{len(defaults[key])}") for key in defaults if key in attributes
    }
    if not given:
        return np.eye(4)[None]
    count, *others = {len(values) for values in given.values()}
    if others:
        raise ValueError("the attributes of EXT_mesh_gpu_instancing differ in their counts")
    return _compose(*(given.get(k, np.tile(v, (count, 1))).astype(np.float64) for k, v in defaults.items()))


def _joints(asset: Asset, skin: Any, world: dict[int, np.ndarray]) -> np.ndarray:
    matrices = np.array([world[joint] for joint in skin["joints"]]).reshape(-1, 4, 4)
    if "inverseBindMatrices" not in skin:
        return matrices
    inverses = asset.array(skin["inverseBindMatrices"], "MAT4")
    if len(inverses) < len(matrices):
        raise ValueError(f"a skin has {len(matrices)} joints, but {len(inverses)} inverse bind matrices")
    return matrices @ inverses[: len(matrices)].reshape(-1, 4, 4).transpose(0, 2, 1)


def _check_size(asset: Asset, placements: list[_Placement]) -> None:
    sizes, total = {}, 0
    for mesh, node, matrices in placements:
        for primitive in asset.item("meshes", mesh)["primitives"]:
            for index in {primitive.get("attributes", {}).get("POSITION"), primitive.get("indices")} - {None}:
                sizes[index] = natural(asset.item("accessors", index)["count"], "an accessor's count")
                total += sizes[index] * (1 if "skin" in node else len(matrices))
    if total - sum(sizes.values()) > _MOST_COPIED:
        raise ValueError(f"its instances come to {total} vertices and corners, too many for one mesh")


def _read_primitive(asset: Asset, primitive: Any, placement: _Placement, request: Request) -> Geometry | None:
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
        for name, values in _attributes(asset, primitive, placement, linear, part.unread, count).items():
            part.attributes[name] = np.broadcast_to(values, (copies, count))[:, drawn].ravel()
    return part


def _times(linear: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """(N, V, 3), from matrices (N, 1, 3, 3) or (N, V, 3, 3) and vectors (V, 3)."""
    if linear.shape[1] == 1:
        return vectors @ linear[:, 0].transpose(0, 2, 1)
    return np.einsum("nvij,vj->nvi", linear, vectors)


def _morphed(
    asset: Asset, primitive: Any, placement: _Placement, name: str, count: int | None = None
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
    asset: Asset, primitive: Any, placement: _Placement, linear: np.ndarray, unread: list[str], count: int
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
