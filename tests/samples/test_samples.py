import math

import pytest
import torch
import trimesh

from geomtaichi import samples
from geomtaichi.io import load_mesh


def test_dolphin_is_a_closed_well_triangulated_sphere():
    verts, faces = samples.dolphin()
    assert (verts.shape, faces.shape) == ((4000, 3), (7996, 3))
    assert verts.amin(0)[0] == -1 and verts.amax(0)[0] == 1 and verts.abs().max() == 1
    mesh = trimesh.Trimesh(verts, faces, process=False)
    assert mesh.is_volume and mesh.euler_number == 2 and len(faces.unique()) == len(verts)
    assert mesh.face_angles.min() > math.radians(20)
    assert mesh.face_adjacency_angles.max() < math.radians(80)


def crossings(verts, faces):
    """How many edges pass through a face with which they share no vertex."""
    corners = verts[faces]
    reach = 2 * (corners - corners.mean(1, keepdim=True)).norm(dim=-1).max()
    pairs = [(torch.cdist(part, corners.mean(1)) < reach).nonzero() for part in corners.mean(1).split(1000)]
    i, j = torch.cat([pair + torch.tensor([1000 * k, 0]) for k, pair in enumerate(pairs)]).T
    apart = (faces[i, :, None] != faces[j, None]).flatten(1).all(1)
    edges, (a, b, c) = corners[i[apart]], corners[j[apart], None].unbind(2)
    p, q = edges, edges.roll(1, 1)

    def side(w, x, y, z):
        return (torch.linalg.cross(x - w, y - w) * (z - w)).sum(-1) > 0

    around = side(p, q, a, b).int() + side(p, q, b, c) + side(p, q, c, a)
    return int(((side(a, b, c, p) != side(a, b, c, q)) & (around % 3 == 0)).sum())


def test_dolphin_does_not_cross_itself():
    verts, faces = samples.dolphin(dtype=torch.float64)
    assert crossings(verts, faces) == 0
    assert crossings(torch.cat([verts, verts + 0.01]), torch.cat([faces[:300], faces[:300] + len(verts)])) > 0


def test_pose_moves_the_scan_onto_one_side_of_the_dolphin():
    verts, faces = samples.dolphin(dtype=torch.float64)
    scan, pose = samples.dolphin_scan(dtype=torch.float64), samples.dolphin_scan_pose(dtype=torch.float64)
    rotation = pose[:3, :3]
    assert scan.shape == (5000, 3) and pose[3].tolist() == [0, 0, 0, 1]
    assert (rotation @ rotation.T - torch.eye(3)).abs().max() < 1e-15
    assert math.degrees(math.acos((rotation.trace() - 1) / 2)) == pytest.approx(18)

    points = (scan @ rotation.T + pose[:3, 3])[::5]
    near = torch.cdist(points, verts[faces].mean(1)).topk(8, largest=False).indices
    repeated = points.repeat_interleave(8, 0).numpy()
    closest = trimesh.triangles.closest_point(verts[faces[near.ravel()]].numpy(), repeated)
    distance = torch.from_numpy(closest - repeated).norm(dim=1).view(-1, 8).amin(1)
    assert distance.square().mean().sqrt() == pytest.approx(0.002, rel=0.1)
    assert (points[:, 1] < 0).float().mean() > 0.7


def test_dtype_and_device():
    for load in (lambda **k: samples.dolphin(**k).verts, samples.dolphin_scan, samples.dolphin_scan_pose):
        assert load().dtype == torch.float32
        tensor = load(dtype=torch.float64, device="meta")
        assert tensor.is_meta and tensor.dtype == torch.float64


def test_path():
    assert torch.equal(load_mesh(samples.path("dolphin")).faces, samples.dolphin().faces)
    with pytest.raises(ValueError, match="'dolphin_scan'"):
        samples.path("whale")
