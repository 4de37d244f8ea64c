import pytest
import torch

import geomtaichi as gt
from tests.support import ray_table, scenes

DTYPES = [torch.float32, torch.float64]


def rays_at(verts, faces, count=300):
    """From around the mesh, through points of its faces or at random."""
    weights = torch.rand(count, 3, 1, dtype=verts.dtype) + 0.1
    on = (verts[faces[torch.randint(len(faces), (count,))]] * weights / weights.sum(1, keepdim=True)).sum(1)
    origins = on + torch.randn_like(on) * verts.std(0).max()
    directions = (on - origins).where(torch.rand(count, 1) < 0.7, torch.randn_like(on))
    return origins, directions * 10 ** (4 * torch.rand(count, 1) - 2)


@pytest.mark.parametrize("mesh", [scenes.sphere, scenes.mixed_sizes, scenes.lattice, scenes.duplicates])
@pytest.mark.parametrize(("least", "most"), [(0, torch.inf), (0.4, 1.5)])
def test_against_brute_force(mesh, least, most, device):
    verts, faces = mesh()
    verts = verts.double()
    origins, directions = rays_at(verts, faces)
    got = gt.raycast(origins, directions, verts, faces, min_distance=least, max_distance=most)
    point, distance, face, weights = ray_table.raycast(origins, directions, verts, faces, least, most)
    hit = face >= 0
    assert 0.03 < hit.float().mean() < 1 and torch.equal(got.face, face)
    torch.testing.assert_close(got.distance, distance)
    torch.testing.assert_close((got.point[hit], got.barycentric[hit]), (point[hit], weights[hit]))
    assert got.point[~hit].isnan().all() and got.barycentric[~hit].isnan().all()


@pytest.mark.parametrize(("size", "length"), [(1, 1), (2.0**-100, 2.0**90), (2.0**100, 2.0**-90)])
def test_float32_at_any_scale(size, length, device):
    verts, faces = scenes.sphere()
    origins, directions = rays_at(verts, faces)
    got = gt.raycast(origins * size, directions * length, verts * size, faces)
    _, distance, face, _ = ray_table.raycast(origins.double(), directions.double(), verts.double(), faces)
    assert torch.equal(got.face, face)
    torch.testing.assert_close(got.distance / size, distance.float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stretch", [(1, 1, 1), (1000, 1, 0.01)])
@pytest.mark.parametrize("shift", [0, 300])
def test_no_ray_leaks_through_a_vertex_or_an_edge(dtype, stretch, shift, device):
    for verts, faces in gt.ico_sphere(3, device=device), scenes.sphere(), scenes.box(-1.0, 1.0):
        verts = verts.to(dtype) * torch.tensor(stretch) + shift
        a, b = verts[gt.mesh_edges(faces)].unbind(1)
        aims = torch.cat([verts, (a + b) / 2, a.lerp(b, torch.rand_like(a[:, :1]))])
        origins = torch.cat([torch.zeros(1, 1, 3), torch.rand(5, 1, 3) * 0.6 - 0.3]).to(dtype)
        origins = origins * torch.tensor(stretch) + shift
        found = gt.raycast(origins, aims - origins, verts, faces)
        assert (found.face >= 0).all()
        if shift == 0 and stretch == (1, 1, 1):
            torch.testing.assert_close(found.point[0], aims)


def test_rays_along_the_sides_of_boxes(device):
    verts, faces = scenes.lattice()
    steps = torch.arange(-1, 18) / 2
    origins = torch.cartesian_prod(steps, steps, torch.tensor([3.0, 0.0, 1e12]))
    over = ((origins[:, :2] >= 0) & (origins[:, :2] <= 8)).all(1)
    for turn in range(3):
        down = torch.tensor([0, -0.0, -2]).roll(turn)
        found = gt.raycast(origins.roll(turn, 1), down, verts.roll(turn, 1), faces)
        assert torch.equal(found.distance, origins[:, 2].where(over, torch.inf))
    assert gt.raycast(torch.tensor([-1.0, 2.5, 0]), torch.tensor([1.0, 0, 0]), verts, faces).face.item() == -1


def test_the_limits_hold_for_the_reported_distance():
    verts, faces = scenes.sphere()
    index = gt.MeshIndex(verts, faces)
    for direction in torch.randn(40, 3):
        origin = 0.2 * torch.rand(3)
        reach = index.raycast(origin, direction).distance[0]
        assert index.raycast(origin, direction, min_distance=reach, max_distance=reach).distance == reach
        assert index.raycast(origin, direction, max_distance=reach.nextafter(reach - 1)).face == -1
        assert index.raycast(origin, direction, min_distance=reach.nextafter(reach + 1)).face == -1


def test_a_bad_ray_spoils_only_its_own_row(device):
    verts, faces = scenes.box(-1.0, 1.0)
    origins, directions = torch.zeros(6, 3), torch.tensor([[0.1, 0.2, 1.0]]).repeat(6, 1)
    directions[1], directions[2, 0], directions[3, 1], origins[4, 2] = 0, torch.nan, torch.inf, torch.inf
    origins[5, 2] = 5
    inputs = [x.requires_grad_() for x in (origins, directions, verts)]
    found = gt.raycast(*inputs, faces)
    assert found.face[0] >= 0 and (found.face[1:] == -1).all()
    assert found.distance[1:5].isnan().all() and found.distance[5] == torch.inf
    to_origins, to_directions, to_verts = torch.autograd.grad(found.distance.sum(), inputs, retain_graph=True)
    for gradient in to_origins, to_directions:
        assert gradient[0].isfinite().all() and gradient[1:5].isnan().all() and not gradient[5].any()
    first = torch.autograd.grad(found.distance[0], inputs, create_graph=True)
    torch.testing.assert_close(first[2], to_verts)
    assert all(x.isfinite().all() for x in torch.autograd.grad(first[1].square().sum(), inputs))


def test_batches_padding_and_nothing(device):
    verts, faces = scenes.sphere()
    origins, directions = rays_at(verts, faces, 40)
    ragged = torch.stack([faces, faces.where(torch.arange(len(faces))[:, None] % 2 == 0, -1), faces * 0 - 1])
    eyes = origins[:2, None, None]
    found = gt.raycast(eyes, directions, verts, ragged)
    for i, j in torch.cartesian_prod(torch.arange(2), torch.arange(3)).tolist():
        alone = gt.raycast(origins[i], directions, verts, ragged[j])
        torch.testing.assert_close([x[i, j] for x in found], list(alone), rtol=0, atol=0, equal_nan=True)
    assert (found.distance[:, 2] == torch.inf).all()
    assert gt.raycast(origins[0], directions[:0], verts, faces).point.shape == (0, 3)
    assert gt.raycast(origins, directions, verts * torch.nan, faces).distance.isnan().all()


def test_bad_arguments_are_named():
    verts, faces = scenes.box()
    with pytest.raises(ValueError, match="origins and directions must have equally many rows"):
        gt.raycast(verts, verts[:3], verts, faces)
    with pytest.raises(ValueError, match="min_distance must be at least 0"):
        gt.raycast(verts, verts, verts, faces, min_distance=-1)
    with pytest.raises(ValueError, match="eye must have shape"):
        gt.visible(verts, verts[0, :2], verts, faces)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shift", [0, 100])
def test_a_convex_surface_is_visible_where_it_faces_the_eye(dtype, shift, device):
    verts, faces = gt.ico_sphere(2, dtype=dtype, device=device)
    eyes = torch.randn(4, 3, dtype=dtype) * torch.tensor([[3], [3], [30], [1e6]]) + 2
    weights = torch.rand(len(faces), 3, 1, dtype=dtype) + 0.1
    points = ((verts + shift)[faces] * weights / weights.sum(1, keepdim=True)).sum(1)
    towards = torch.nn.functional.normalize(eyes[:, None] - (points - shift), dim=-1)
    facing = (gt.face_normals(verts, faces) * towards).sum(-1)
    certain = facing.abs() > 0.02
    assert torch.equal(gt.visible(points, eyes + shift, verts + shift, faces)[certain], (facing > 0)[certain])
    touches = (faces[None] == torch.arange(len(verts))[:, None, None]).any(-1)
    best = facing[:, None].where(touches, -1).amax(-1)
    seen = gt.MeshIndex(verts + shift, faces).visible(verts + shift, eyes + shift)
    assert torch.equal(seen[best.abs() > 0.05], best[best.abs() > 0.05] > 0)


def test_visible_in_free_space(device):
    verts, faces = scenes.mixed_sizes()
    points, eye = torch.randn(500, 3), torch.tensor([0.3, 0.2, -0.5])
    distance = ray_table.raycast(eye[None].double(), (points - eye).double(), verts.double(), faces)[1]
    expected = distance > (points - eye).norm(dim=1)
    assert 0.1 < expected.float().mean() < 0.9
    assert torch.equal(gt.visible(points, eye, verts, faces), expected)
    assert gt.visible(torch.stack([eye, eye * torch.nan]), eye, verts, faces).tolist() == [True, False]
    assert gt.visible(points, eye, verts, faces[:0]).all()


def test_a_huge_floor_hides_what_is_just_under_it(device):
    verts, faces = torch.tensor([[-1e6, -1e6, 0], [1e6, -1e6, 0], [0, 1e6, 0]]), torch.tensor([[0, 1, 2]])
    points = torch.tensor([[1, 2, -1e-4], [1, 2, 0], [1, 2, 1e-4]])
    assert gt.visible(points, torch.tensor([9.0, 0, 1]), verts, faces).tolist() == [False, True, True]


@pytest.mark.parametrize("dtype", DTYPES)
def test_first_derivatives_in_each_precision(dtype, device):
    verts, faces = scenes.sphere()
    inputs = 0.2 * torch.randn(20, 3), 5 * torch.randn(20, 3), verts

    def results(cast):
        return lambda *xs: [cast(*xs, faces)[place] for place in (0, 1, 3)]

    for jacobian in torch.func.jacfwd, torch.func.jacrev:
        got = jacobian(results(gt.raycast), (0, 1, 2))(*(x.to(dtype) for x in inputs))
        expected = torch.func.jacrev(results(ray_table.raycast), (0, 1, 2))(*(x.double() for x in inputs))
        tolerance = 1e-4 if dtype == torch.float32 else 1e-11
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_each_ray_has_its_own_limits(device):
    ball, origins = gt.ico_sphere(2), torch.tensor([[-3.0, 0, 0], [-5, 0, 0], [-5, 9, 0], [torch.nan, 0, 0]])
    direction = torch.tensor([1.0, 0, 0])
    first = gt.raycast(origins, direction, *ball).distance
    second = gt.MeshIndex(*ball).raycast(origins, direction, min_distance=first + 1e-4).distance
    torch.testing.assert_close(second, torch.tensor([4, 6, torch.inf, torch.nan]), equal_nan=True)
    reach = torch.tensor([[1, 2.5, torch.nan], [3, 1, 9]])
    hit = gt.raycast(origins[0], direction, *ball, max_distance=reach).face >= 0
    assert hit.tolist() == [[False, True, False], [True, False, True]]
    with pytest.raises(ValueError, match="origins and max_distance must have equally many rows"):
        gt.raycast(origins, direction, *ball, max_distance=reach)
