from fractions import Fraction

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx

import geomtaichi as gt
from geomtaichi_kernels.runtime.launch import launches
from tests.support import reference as ref
from tests.support import scenes


def whole(verts, faces):
    return verts, faces


def unwelded(verts, faces):
    return scenes.soup(verts[faces])


def inside_out(verts, faces):
    return verts, faces.flip(1)


def with_a_hole(verts, faces):
    return verts, faces[verts[faces].mean(1)[:, 2] < 0.3]


def riddled(verts, faces):
    return verts, faces[torch.rand(len(faces)) < 0.55]


def overlapping(verts, faces):
    return torch.cat([verts, verts + 0.4]), torch.cat([faces, faces + len(verts)])


def cracked(verts, faces):
    verts, faces = unwelded(verts, faces)
    return verts * (1 + 1e-3 * torch.randn_like(verts)), faces


CHANGES = [whole, unwelded, inside_out, with_a_hole, riddled, overlapping, cracked]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e-6, torch.float32), (1e6, torch.float32), (1, torch.float64)]
)
def test_sign_is_that_of_the_exact_winding_number(change, scale, dtype, device):
    verts, faces = gt.ico_sphere(3, dtype=dtype, device=device)
    verts, faces = change(verts * (1 + 0.3 * torch.rand(len(verts), 1)) * scale, faces)
    points = torch.cat([scenes.queries_for(verts, faces, 150)[160:], torch.randn(300, 3) * 0.6 * scale])
    winding = ref.winding_number(points.double(), verts.double(), faces).abs()
    distance, signed = gt.point_face_distance(points, verts, faces), gt.signed_distance(points, verts, faces)
    certain = ((winding - 0.5).abs() > 1e-3) & (distance > 1e-5 * scale)
    assert certain.float().mean() > 0.9 and 0.1 < (winding > 0.5).float().mean() < 0.9
    assert torch.equal(signed.abs(), distance)
    assert torch.equal((signed < 0)[certain], (winding > 0.5)[certain])
    assert torch.equal(gt.contains(points, verts, faces)[certain], (winding > 0.5)[certain])


def test_a_box_contains_its_inside_but_not_its_surface_or_nan(device):
    steps = torch.tensor([-0.5, 0, 2.0**-12, 0.75, 2, 2 + 2.0**-12, torch.nan])
    points = torch.cartesian_prod(steps, steps, steps)
    assert torch.equal(gt.contains(points, *scenes.box()), ((points > 0) & (points < 2)).all(1))


@pytest.mark.parametrize("change", [whole, inside_out])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_is_smooth_through_the_surface(change, dtype, device):
    verts, faces = scenes.box()
    verts, faces = change(verts.to(dtype), faces)
    turn = torch.linalg.matrix_exp(torch.tensor([[0, 0.3, -1], [-0.3, 0, 0.6], [1, -0.6, 0]], dtype=dtype))
    spots = torch.cat([0.1 + 1.8 * torch.rand(40, 2), torch.linspace(0.1, 1.9, 20)[:, None].repeat(1, 2)]).to(
        dtype
    )
    for rotation in torch.eye(3, dtype=dtype), turn:
        for height in -1e-3, -1e-7, 0, 1e-7, 1e-3:
            points = torch.cat([spots, torch.full_like(spots[:, :1], 2 + height)], 1) @ rotation
            gradient = torch.func.grad(lambda p, v: gt.signed_distance(p, v, faces).sum())(
                points, verts @ rotation
            )
            torch.testing.assert_close(gradient, rotation[2].expand_as(gradient), rtol=0, atol=1e-3)


def test_ragged_batch_and_a_refitted_index(device):
    verts, faces = gt.ico_sphere(2, device=device)
    ragged = torch.stack([faces, faces.where(verts[faces].mean(1)[:, 2:] < 0.5, -1)])
    points, index = torch.randn(100, 3) * 0.7, gt.MeshIndex(verts, ragged)
    for moved in verts, verts * 0.7 + 0.3:
        got = index.refit(moved).signed_distance(points)
        for item, cells in zip(got, ragged):
            expected = ref.signed_distance(points.double(), moved.double(), cells[cells[:, 0] >= 0])
            torch.testing.assert_close(item, expected.float())


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_winding_number_is_within_its_tolerance(change, dtype, rounding, device):
    verts, faces = gt.ico_sphere(3, dtype=dtype, device=device)
    verts, faces = change(verts * (1 + 0.1 * torch.rand(len(verts), 1)), faces)
    # Some lie exactly over or under a vertex.
    points = torch.cat([torch.randn(150, 3), verts[:150] * torch.tensor([1, 1, 0]) + torch.eye(3)[2] * 0.37])
    points = torch.cat([points, points[150:] - torch.eye(3)[2], points[:20] * 30])
    expected, index = ref.winding_number(points.double(), verts.double(), faces), gt.MeshIndex(verts, faces)
    for tolerance in 0, 1e-3, 0.03, 1:
        got = index.winding_number(points, tolerance=tolerance)
        assert got.dtype == dtype and (got - expected).abs().max() <= tolerance + rounding


def test_winding_number_of_nothing_and_of_nan(device):
    verts, faces = scenes.box()
    points = torch.tensor([[1.0, 1, 1], [1, torch.nan, 1], [1e30, 1, 1]])
    meshes = torch.stack([faces, faces.flip(1), faces * 0 - 1])
    expected = torch.tensor([[1, torch.nan, 0], [-1, torch.nan, 0], [0, torch.nan, 0]])
    torch.testing.assert_close(gt.winding_number(points, verts, meshes), expected, equal_nan=True)
    torch.testing.assert_close(gt.winding_number(points, verts, faces[:0]), expected[2], equal_nan=True)
    assert gt.winding_number(points, verts * torch.nan, faces).isnan().all()
    assert gt.winding_number(points[:0], verts, faces).shape == (0,)


def winding_sum(points, verts):
    return gt.winding_number(points, verts, scenes.box()[1]).sum()


def backward(f, place):
    return lambda *xs: f(*(x.requires_grad_(i == place) for i, x in enumerate(xs))).backward()


def dual(f, place):
    def run(*xs):
        with torch.autograd.forward_ad.dual_level():
            f(*(torch.autograd.forward_ad.make_dual(x, x) if i == place else x for i, x in enumerate(xs)))

    return run


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="aot_eager")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    "transform",
    [
        backward,
        dual,
        func.grad,
        func.jacrev,
        func.jacfwd,
        func.hessian,
        lambda f, place: lambda p, v: func.vmap(func.grad(f, place), (0, None))(p[None], v),
        lambda f, place: lambda *xs: torch.autograd.functional.jacobian(f, xs, vectorize=True),
        lambda f, place: backward(compiled(f), place),
        lambda f, place: compiled(func.jacfwd(f, place)),
        lambda f, place: lambda *xs: backward(make_fx(f)(*xs), place)(*xs),
        lambda f, place: lambda *xs: dual(make_fx(f)(*xs), place)(*xs),
    ],
)
def test_a_derivative_of_the_winding_number_raises(transform, place):
    with pytest.raises(NotImplementedError, match="winding_number has no derivative"):
        transform(winding_sum, place)(torch.ones(2, 3), scenes.box()[0])


def test_the_winding_number_itself_maps_and_compiles():
    points, verts = torch.ones(4, 2, 3), scenes.box()[0].requires_grad_()
    assert func.vmap(winding_sum, (0, None))(points, verts).tolist() == [2] * 4
    assert compiled(winding_sum)(points, verts) == 8


def tilted(points):
    turn = torch.tensor([[0, 0.3, -1], [-0.3, 0, 0.6], [1, -0.6, 0]], dtype=torch.float64)
    return (points.double() @ torch.linalg.matrix_exp(turn)).to(points.dtype)


def pipe(sides, length, radius):
    turn, i = torch.arange(sides) * (2 * torch.pi / sides), torch.arange(sides)
    ring, half = torch.stack([turn.cos(), turn.sin(), 0 * turn], 1) * radius, torch.eye(3)[2:] * length / 2
    j, n = (i + 1) % sides, sides
    rows = (i, j, j + n), (i, j + n, i + n), (j, i, 0 * i + 2 * n), (i + n, j + n, 0 * i + 2 * n + 1)
    return torch.cat([ring - half, ring + half, -half, half]), torch.cat([torch.stack(r, 1) for r in rows])


@pytest.mark.parametrize("turn", [torch.clone, tilted])
@pytest.mark.parametrize("kept", [slice(None), slice(128), slice(1, 128)], ids=["closed", "open", "slit"])
def test_a_long_thin_pipe(turn, kept, device):
    verts, faces = pipe(64, 10.0, 5e-4)
    points = (2 * torch.rand(600, 3) - 1) * torch.tensor([8e-4, 8e-4, 4.9])
    points, verts, faces = turn(points), turn(verts), faces[kept]
    winding = ref.winding_number(points.double(), verts.double(), faces)
    certain = (winding - 0.5).abs() > 0.01
    assert 0.2 < (winding > 0.5).float().mean() < 0.4 and certain.float().mean() > 0.99
    assert torch.equal(gt.contains(points, verts, faces)[certain], (winding > 0.5)[certain])


@pytest.mark.parametrize("change", [whole, with_a_hole, cracked])
def test_many_layers(change, device):
    verts, faces = change(*scenes.sphere())
    points = torch.randn(200, 3) * 0.8
    winding = 16 * ref.winding_number(points.double(), verts.double(), faces).abs()
    certain = (winding - 0.5).abs() > 0.01
    assert torch.equal(gt.contains(points, verts, faces.repeat(16, 1))[certain], (winding > 0.5)[certain])


def exactly_inside(point, verts, faces):
    """Of a convex mesh, in rational arithmetic."""
    for corners in verts[faces].tolist():
        a, b, c = ([Fraction(x) - Fraction(p) for x, p in zip(corner, point)] for corner in corners)
        if sum(a[i] * (b[i - 2] * c[i - 1] - b[i - 1] * c[i - 2]) for i in range(3)) <= 0:
            return False
    return True


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_signs_are_exact_within_rounding_of_a_surface(dtype, device):
    verts = tilted(torch.tensor([[-3, -2, 0], [5, -1, 0], [0, 4, 0], [0, 0, 1e-3]], dtype=dtype))
    faces = torch.tensor([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
    weights = torch.rand(400, 3, 1, dtype=dtype) * (torch.rand(400, 3, 1) < 0.85) + 1e-30
    points = (verts[faces.repeat(100, 1)] * (weights / weights.sum(1, keepdim=True))).sum(1)
    expected = torch.tensor([exactly_inside(point, verts, faces) for point in points.tolist()])
    assert 0.2 < expected.float().mean() < 0.6
    assert torch.equal(gt.contains(points, verts, faces), expected)
    assert torch.equal(gt.signed_distance(points, verts, faces) < 0, expected)


def test_thin_walls_and_small_things_beside_huge_faces(device):
    verts, faces = scenes.box(0.0, 1.0)
    slab = (verts - torch.tensor([0.5, 0.5, 1])) * torch.tensor([1e4, 1e4, 1e-4])
    verts, faces = torch.cat([slab, verts * 1e-4 + torch.eye(3)[2] * 1e-4]), torch.cat([faces, faces + 8])
    heights = torch.tensor([-1.1, -0.9, -0.1, 0.1, 0.9, 1.1, 1.9, 2.1]) * 1e-4
    points = torch.cartesian_prod(torch.tensor([5e-5]), torch.tensor([3e-5]), heights).requires_grad_()
    signed = gt.signed_distance(points, verts, faces)
    torch.testing.assert_close(signed * 1e5, torch.tensor([1.0, -1, -1, 1, 1, -1, -1, 1]))
    assert torch.autograd.grad(signed.sum(), points)[0][:, 2].tolist() == [-1, -1, 1, 1, -1, -1, 1, 1]


@pytest.mark.parametrize("change", [whole, unwelded, with_a_hole, riddled])
def test_contains_agrees_with_the_sign_everywhere(change, device):
    verts, faces = change(*gt.ico_sphere(2, device=device))
    steps = torch.linspace(-1, 1, 9)
    points = torch.cat([scenes.queries_for(verts, faces, 200), torch.cartesian_prod(steps, steps, steps)])
    assert torch.equal(gt.contains(points, verts, faces), gt.signed_distance(points, verts, faces) < 0)


@pytest.mark.parametrize("change", [whole, inside_out])
def test_at_a_vertex_the_gradient_is_an_outward_normal(change, device):
    verts, faces = change(*gt.ico_sphere(2, device=device))
    for move in 0, 1e-8, -1e-8:
        gradient = func.grad(lambda p: gt.signed_distance(p, verts, faces).sum())(verts * (1 + move))
        assert ((gradient * verts).sum(1) > 0.95).all()


@pytest.mark.parametrize("turn", [torch.clone, tilted])
@pytest.mark.parametrize("size", [3, 40])
def test_nothing_is_inside_a_flat_sheet(turn, size, device):
    verts, faces = scenes.lattice(size)
    points = torch.rand(600, 3) * (size - 1)
    points[:, 2] = torch.randn(600) * 10 ** (-12 * torch.rand(600)) if turn is torch.clone else 1e-3
    assert not gt.contains(turn(points), turn(verts), faces).any()


@pytest.mark.parametrize("change", [whole, with_a_hole, riddled])
def test_a_kept_index_prepares_once(change, device):
    index, points = gt.MeshIndex(*change(*gt.ico_sphere(3, device=device))), torch.randn(50, 3)
    first, before = index.signed_distance(points), launches.total()
    assert torch.equal(index.signed_distance(points), first)
    assert launches.total() - before <= 3


@pytest.mark.parametrize("flipped", [1, 100])
def test_flipped_faces_are_refused_by_every_signed_query(device, flipped):
    verts, faces = gt.ico_sphere(2, device=device)
    mixed = torch.cat([faces[:flipped].flip(1), faces[flipped:]])
    soup, centre = gt.Mesh(verts[mixed].flatten(0, 1), torch.arange(960).view(-1, 3)), torch.zeros(1, 3)
    index = gt.MeshIndex(verts, torch.stack([faces, mixed]))
    assert index.winding_number(centre)[1] < 1
    for query in index.contains, index.signed_distance, lambda points: gt.contains(points, *soup):
        with pytest.raises(ValueError, match="orient_faces"):
            query(centre)
    assert gt.contains(centre, verts, gt.orient_faces(verts, mixed))


def test_sheets_that_meet_at_one_edge_may_be_wound_in_any_way():
    verts = torch.tensor([[0, 0, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0.0]])
    faces = torch.tensor([[0, 1, 2], [0, 1, 3], [0, 1, 4], [1, 0, 5]])
    assert gt.signed_distance(torch.tensor([[0, 0, 3.0]]), verts, faces) == 2
