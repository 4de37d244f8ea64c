"""glTF 2.0, as JSON or as GLB. trimesh is not used: it ignores many of the rules that place a vertex."""

from geomtaichi.io.gltf.scene import read
from geomtaichi.io.gltf.writer import write

__all__ = ["read", "write"]
