import pytest
import torch

import geomtaichi as gt
from geomtaichi import intersections, mesh_distance
from tests.support import contact_table as brute
from tests.support import reference as ref

DTYPES = [torch.float32, torch.float64]


def soup(count, size=0.3):
    verts = torch.rand(count, 1, 3, dtype=torch.float64) + size * torch.randn(
        count, 3, 3, dtype=torch.float64
    )
    return verts.flatten(0, 1), torch.arange(3 * count).view(-1, 3)


def check_points(found, verts_a, faces_a, verts_b, faces_b, tolerance):
    """Each point is on its face, and they are the distance apart."""
    for point, verts, face in (
        (found.point_a, verts_a, faces_a[found.face_a]),
        (found.point_b, verts_b, faces_b[found.face_b]),
    ):
        assert (
            gt.point_face_distance(point[..., None, :].double(), verts.double(), face[..., None, :]).max()
            <= tolerance
        )
    assert ((found.point_a - found.point_b).norm(dim=-1) - found.distance).abs().max() <= tolerance


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["random", "lattice", "slivers", "almost parallel"])
def test_single_pairs(device, dtype, kind):
    count, one = 100, torch.tensor([[0, 1, 2]])
    a, b = torch.randn(2, count, 3, 3, dtype=torch.float64)
    small = 10 ** -(16 * torch.rand(count, 1, 1, dtype=torch.float64))
    if kind == "lattice":  # Parallel, coplanar, touching and collapsed.
        a, b = a.round() * 0.1, b.round() * 0.1
    if kind == "slivers":
        a = a[:, :1] + (a[:, 1:2] - a[:, :1]) * torch.rand(count, 3, 1) + small * torch.randn_like(a)
    if kind == "almost parallel":
        b = a + 0.3 * b[:, :1] + small * b
    a, b = a.to(dtype), b.to(dtype)
    found = mesh_distance(a, one, b, one)
    meets = (intersections(a, one, b, one) == 0).any(-1).any(-1)
    assert torch.equal(found.distance[meets], a.new_zeros(int(meets.sum())))
    expected = torch.vmap(brute.distance, (0, None, 0, None))(a.double(), one, b.double(), one)[:, 0]
    # The reference gives the distance of two real points, so only an error of ours can be above it.
    tolerance = 64 * torch.finfo(dtype).eps
    assert (found.distance <= expected + tolerance).all()
    check_points(found, a, one, b, one, tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_search_finds_the_closest_pair(device, dtype):
    for shift in 1.1, 1.5, 30:
        (a, faces_a), (b, faces_b) = soup(70, 0.04), soup(150, 0.04)
        a, b = (a + a.new_tensor([shift, 0, 0])).to(dtype), b.to(dtype)
        gaps = brute.nearest_points(a.double(), faces_a, b.double(), faces_b)[0]
        found = mesh_distance(a, faces_a, b, faces_b)
        assert found.face_a * 150 + found.face_b == gaps.argmin()
        torch.testing.assert_close(found.distance, gaps.min().to(dtype))
        for power in (-100, 100) if dtype == torch.float32 else (-900, 900):
            scaled = mesh_distance(a * 2.0**power, faces_a, b * 2.0**power, faces_b)
            assert scaled.distance == found.distance * 2.0**power


def test_crossing_gives_zero_at_the_first_pair(device):
    verts, faces = gt.ico_sphere(2)
    moved = (verts + 0.3).requires_grad_()
    found = mesh_distance(moved, faces, verts, faces)
    assert found.distance == 0 and not torch.autograd.grad(found.distance, moved)[0].any()
    assert [found.face_a, found.face_b] == intersections(moved, faces, verts, faces)[0].tolist()
    check_points(found, moved, faces, verts, faces, 1e-6)


def test_meshes_of_very_different_sizes(device):
    verts, faces = gt.ico_sphere(1)
    large, tiny = (verts + 3) * 1e20, verts * 1e-20
    expected = ref.point_face(verts.new_zeros(1, 3).double(), large.double(), faces).sqrt()[0].float()
    for a, b in (large, tiny), (tiny, large):
        torch.testing.assert_close(mesh_distance(a, faces, b, faces).distance, expected)


def test_batches_padding_and_bad_values(device):
    verts, faces = gt.ico_sphere(1)
    batch = torch.cat([verts + 2, torch.full((1, 3), torch.nan)]).repeat(4, 1, 1)
    batch[3, 7, 0] = torch.inf
    padded = faces.repeat(4, 1, 1)
    padded[1, :50], padded[2] = -1, -1
    batch.requires_grad_()
    for found in mesh_distance(batch, padded, verts, faces), mesh_distance(verts, faces, batch, padded):
        alone = [mesh_distance(batch[0], part, verts, faces).distance for part in (faces, faces[50:])]
        expected = torch.stack([*alone, torch.tensor(torch.inf), torch.tensor(torch.nan)])
        torch.testing.assert_close(found.distance, expected, equal_nan=True)
        assert found.face_a[2:].tolist() == found.face_b[2:].tolist() == [-1, -1]
        assert found.point_a[2:].isnan().all() and found.point_b[2:].isnan().all()
        gradient = torch.autograd.grad(found.distance[:3].sum(), batch, retain_graph=True)[0]
        assert gradient[0].any() and gradient.isfinite().all() and not gradient[2:].any()
        assert torch.autograd.grad(found.distance.sum(), batch)[0][3].isnan().all()
    for meshes in (verts[:0], faces[:0], verts, faces), (verts, faces, verts[:0], faces[:0]):
        assert mesh_distance(*meshes).distance == torch.inf
    assert mesh_distance(batch[:0], faces, verts, faces).point_a.shape == (0, 3)
