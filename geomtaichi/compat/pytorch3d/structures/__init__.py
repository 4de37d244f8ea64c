"""Light versions of `pytorch3d.structures`, without textures."""

from geomtaichi.compat.pytorch3d.structures.meshes import Meshes, join_meshes_as_batch
from geomtaichi.compat.pytorch3d.structures.pointclouds import Pointclouds
from geomtaichi.stored import publish

__all__ = ["Meshes", "Pointclouds", "join_meshes_as_batch"]
publish(__name__, __all__)
