"""reconstruct and poisson_field."""

import pytest
import torch
import trimesh
from torch.nn.functional import normalize
from torch.testing import assert_close

import geomtaichi as gt
from geomtaichi.samples.figure import BONES
from tests.support.mesh_checks import euler, is_closed_manifold, least_angles, volume


def assert_clean(mesh, euler_number):
    assert is_closed_manifold(mesh.faces) and euler(mesh.faces) == euler_number and volume(*mesh) > 0
    assert len(mesh.faces.unique()) == len(mesh.verts) and not len(gt.self_intersections(*mesh))
    assert least_angles(*mesh).mean() > 45


def ball(count):
    return normalize(torch.randn(count, 3), dim=1)


def test_a_scan_with_noise_holes_strays_and_missing_rows():
    ring = gt.as_mesh(trimesh.creation.torus(1, 0.3, 96, 48)).to(torch.float32)
    scan = torch.cat([gt.sample_surface(*ring, 15_000).points, 0.3 * ball(1200)])
    scan = scan[torch.cdist(scan, scan[:4]).amin(1) > 0.12]
    scan = torch.cat(
        [scan + 0.005 * torch.randn_like(scan), 4 * torch.rand(150, 3) - 2, scan[:9] * torch.nan]
    )
    mesh = gt.reconstruct(scan)
    assert_clean(mesh, 0 + 2)
    error = gt.point_face_distance(mesh.verts, *ring).minimum((mesh.verts.norm(dim=1) - 0.3).abs())
    assert error.mean() < 0.002 and error.max() < 0.025


@pytest.mark.parametrize("kind", ["uneven", "repeated", "lines", "inward normals"])
def test_other_scans_of_a_ball(kind):
    points = ball(60_000)
    points = {
        "uneven": points[torch.rand(60_000) < 0.3 * (1.5 * points[:, 0] - 1.5).exp()],
        "repeated": points[:2000].repeat(8, 1) + 1e-4 * torch.randn(16_000, 3),
        "lines": points[points[:, 0].acos() % 0.1 < 0.005],
    }.get(kind, points[:3000])
    mesh = gt.reconstruct(points, normals=-points if kind == "inward normals" else None)
    assert_clean(mesh, 2)
    assert (mesh.verts.norm(dim=1) - 1).abs().mean() < 0.003


@pytest.mark.parametrize(("unit", "offset"), [(1e-20, 0), (1e20, 0), (1, 5e6)])
def test_any_unit_and_offset(unit, offset):
    mesh = gt.reconstruct(ball(2000).double() * unit + offset, num_faces=1000)
    assert len(mesh.faces) == pytest.approx(1000, rel=0.15)
    assert (((mesh.verts - offset) / unit).norm(dim=1) - 1).abs().max() < 0.02


def test_parts_that_are_far_apart_each_get_a_grid():
    mesh = gt.reconstruct(torch.cat([ball(2000), ball(2000) + 1000]))
    assert_clean(mesh, 4)
    assert volume(*mesh) == pytest.approx(8 / 3 * torch.pi, rel=0.01)


def test_a_soup_that_is_open_flipped_and_crossing():
    verts, faces = gt.ico_sphere(3)
    corners = verts[faces[verts[faces[:, 0], 0] > -0.95]]
    corners = torch.cat([corners, verts[faces] + torch.tensor([1.0, 0, 0])])
    rows = torch.arange(3 * len(corners)).view(-1, 3)
    mesh = gt.reconstruct(
        (corners.flatten(0, 1), rows.where(torch.rand(len(rows), 1) < 0.6, rows.flip(1))), edge_length=0.1
    )
    assert_clean(mesh, 2)
    assert volume(*mesh) == pytest.approx((8 / 3 - 5 / 12) * torch.pi, rel=0.02)


def test_a_clean_mesh_is_kept_to_within_a_small_error():
    dolphin = gt.samples.dolphin()
    mesh = gt.reconstruct(dolphin, num_faces=24_000)
    assert_clean(mesh, 2)
    diagonal = (dolphin.verts.amax(0) - dolphin.verts.amin(0)).norm()
    assert gt.compare(mesh, dolphin, samples=10_000).chamfer_l1 < 1.5e-4 * diagonal


def test_overlapping_limbs_become_one_body_and_none_is_cut():
    figure = gt.samples.Figure()
    mesh = gt.reconstruct((figure.rest, figure.faces), edge_length=0.06)
    assert_clean(mesh, 2)
    bones = torch.tensor([bone[1:3] for bone in BONES])
    assert gt.contains(bones[:, 0].lerp(bones[:, 1], torch.rand(100, 1, 1)), *mesh).all()


def test_a_sheet_becomes_a_thin_solid():
    sheet = gt.Mesh(torch.eye(3), torch.arange(3)[None])
    mesh = gt.reconstruct(sheet, edge_length=0.03)
    assert_clean(mesh, 2)
    assert gt.compare(mesh, sheet, samples=5000).hausdorff < 0.02


def test_on_any_device(device):
    verts, faces = gt.ico_sphere(3, device=device)
    assert volume(*gt.reconstruct(verts)) == pytest.approx(volume(verts, faces), rel=0.02)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (torch.zeros(100, 3), {}, "1 distinct, finite points"),
        (torch.rand(2, 100, 3), {}, "shape must have shape"),
        (gt.ico_sphere(1), {"normals": torch.ones(42, 3)}, "normals are for a cloud"),
        (gt.ico_sphere(1), {"edge_length": 1e-5}, "too short"),
        (gt.ico_sphere(1), {"num_faces": 10**8}, "num_faces is too large"),
        (gt.Mesh(torch.eye(3), torch.tensor([[0, 0, 1]])), {}, "no face with an area"),
    ],
)
def test_bad_shapes(shape, options, message):
    with pytest.raises(ValueError, match=message):
        gt.reconstruct(shape, **options)


def test_the_field_of_a_ball_is_its_indicator(device):
    points = gt.ico_sphere(4, device=device).verts
    field, bounds = gt.poisson_field(points, points)
    assert field[0, 0, 0].item() == pytest.approx(0.5, abs=0.05)
    assert field[tuple(n // 2 for n in field.shape)].item() == pytest.approx(-0.5, abs=0.05)
    assert (gt.isosurface(field, bounds=bounds).verts.norm(dim=1) - 1).abs().max() < 0.01


def test_the_default_grid_is_shared_by_a_batch_and_does_not_spoil_derivatives():
    points = ball(30).double().requires_grad_()
    normals = (points.detach() + 0.1).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda *x: gt.poisson_field(*x)[0][7:9, 8, 8], (points, normals), fast_mode=True
    )
    both = torch.stack([points, 1.2 * points])
    assert_close(
        torch.vmap(lambda p: gt.poisson_field(p, normals)[0])(both), gt.poisson_field(both, normals)[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spacing": 1e-4}, "too fine"),
        ({"bounds": (0, 1)}, "must lie in bounds"),
        ({"bounds": (1, 0)}, "rise"),
    ],
)
def test_bad_grids(options, message):
    with pytest.raises(ValueError, match=message):
        gt.poisson_field(ball(50), ball(50), **options)
