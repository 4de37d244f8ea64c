"""A sparse system on a mesh."""

import torch

import geomtaichi as gt
from geomtaichi.solve.hierarchy import levels_for
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.regularizers import Laplacian
from geomtaichi.solve.residuals import Blocks, SparseJacobian
from geomtaichi.solve.rings import Rings
from geomtaichi.solve.system import PlacedBlocks, System


def mesh_problem(level, batch, dtype):
    """Random rows on the faces of a sphere, and a stiff Laplacian."""
    verts, faces = gt.ico_sphere(level, dtype=dtype)
    count, rings = len(verts), Rings(gt.mesh_edges(faces), len(verts))
    corners = faces[torch.randint(len(faces), (batch, count))]
    derivatives = SparseJacobian.at_corners(corners, torch.randn(batch, count, 1, 3, 3, dtype=dtype))
    bending = Laplacian(rings, dtype)(verts.expand(batch, -1, -1)).scaled(verts.new_full((1, 1, 1), 30))
    terms = [Blocks(torch.randn(batch, count, 1, dtype=dtype), (derivatives,)), bending]
    return (
        terms,
        System([PlacedBlocks(blocks) for blocks in terms], count, Memo()),
        levels_for(rings.edges, count, dtype),
    )
