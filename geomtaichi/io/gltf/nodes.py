"""Which meshes the default scene draws, and where."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from geomtaichi.io.gltf.asset import Asset, natural


class Placement(NamedTuple):
    """A mesh, and where a node draws it."""

    mesh: int
    node: Any
    matrices: np.ndarray  # (N, 4, 4): of each instance, or of each joint if the node has a skin


def _extension(node: Any, name: str) -> Any:
    return node.get("extensions", {}).get(name, {})


def find_placements(asset: Asset) -> Iterator[Placement]:
    nodes = asset.json.get("nodes", [])
    if not nodes and not asset.json.get("scenes"):  # A library of meshes.
        yield from (Placement(i, {}, np.eye(4)[None]) for i in range(len(asset.json.get("meshes", []))))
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
            yield Placement(natural(node["mesh"], "a node's mesh"), node, matrices)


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
