"""Normals and connectivity of triangle meshes."""

from geomtaichi.mesh.normals import face_normals, vertex_normals
from geomtaichi.mesh.topology import MeshTopology, mesh_edges

__all__ = ["MeshTopology", "face_normals", "mesh_edges", "vertex_normals"]
