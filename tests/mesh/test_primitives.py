import math

import pytest
import torch
import trimesh

from geomtaichi.mesh.primitives import ico_sphere


@pytest.mark.parametrize("level", range(5))
def test_ico_sphere_is_a_closed_outward_unit_sphere(level):
    verts, faces = ico_sphere(level, dtype=torch.float64)
    assert verts.shape == (10 * 4**level + 2, 3)
    assert faces.shape == (20 * 4**level, 3)
    assert (verts.norm(dim=1) - 1).abs().max() < 1e-15
    assert (torch.linalg.det(verts[faces]) > 0).all()
    mesh = trimesh.Trimesh(verts, faces, process=False)
    assert mesh.is_watertight and mesh.is_winding_consistent and mesh.euler_number == 2
    assert mesh.face_angles.min() > math.radians(53)


def test_level_zero_is_the_regular_icosahedron():
    verts, faces = ico_sphere(dtype=torch.float64)
    edges = (verts[faces] - verts[faces.roll(1, 1)]).norm(dim=-1)
    assert (edges - 1 / math.sin(2 * math.pi / 5)).abs().max() < 1e-15


def test_each_level_starts_with_the_one_before():
    assert torch.equal(ico_sphere(3).verts[:162], ico_sphere(2).verts)


def test_dtype_and_device():
    verts, faces = ico_sphere(1, device="meta")
    assert (verts.dtype, faces.dtype) == (torch.float32, torch.int64)
    assert verts.is_meta and faces.is_meta
    with torch.device("meta"):
        assert all(tensor.is_meta for tensor in ico_sphere(1))


@pytest.mark.parametrize("level", [-1, 1.0, 2562])
def test_bad_level(level):
    with pytest.raises((TypeError, ValueError), match="level must be"):
        ico_sphere(level)


def test_bad_dtype():
    with pytest.raises(ValueError, match="dtype must be"):
        ico_sphere(dtype=torch.int64)
