"""isosurface, subdivide, weld, components and orient_normals."""

import pytest
import torch
import trimesh
from torch.nn.functional import pad
from torch.testing import assert_close

import geomtaichi as gt
from geomtaichi.compat.pytorch3d.ops.marching_cubes import marching_cubes
from geomtaichi.core.connectivity import components, first_equal
from tests.support.mesh_checks import euler, is_closed_manifold, volume


def distances(*sizes, dtype=torch.float64):
    nodes = torch.cartesian_prod(*(torch.linspace(-1, 1, size, dtype=dtype) for size in sizes)).view(
        *sizes, 3
    )
    return nodes.norm(dim=-1), nodes


@pytest.mark.parametrize("shape", [(12, 13, 70), (7, 9, 30), (6, 5, 31), (1, 1, 1)])
@pytest.mark.parametrize("kind", ["noise", "at the level"])
def test_an_isosurface_is_closed_and_manifold(device, shape, kind):
    field = torch.randn(shape) if kind == "noise" else torch.randint(-1, 2, shape).float()
    field[0, 0, 0] = -1
    field = pad(field, (1,) * 6, value=1)
    verts, faces = gt.isosurface(field)
    low = field < 0
    assert len(verts) == len(faces.unique()) == sum(low.diff(dim=axis).sum() for axis in range(3))
    assert is_closed_manifold(faces) and volume(verts, faces) > 0
    assert kind != "noise" or not len(gt.self_intersections(verts, faces))
    at = (verts / (torch.tensor(field.shape) - 1) * 2 - 1).flip(1).view(1, 1, 1, -1, 3)
    assert torch.nn.functional.grid_sample(field[None, None], at, align_corners=True).abs().max() < 1e-4


def test_the_genus_and_the_volume_of_a_ring(device):
    _, nodes = distances(40, 44, 36)
    field = torch.hypot(nodes[..., :2].norm(dim=-1) - 0.6, nodes[..., 2])
    verts, faces = gt.isosurface(field, level=0.25, bounds=([-1, -1, -1], [1, 1, 1]))
    assert euler(faces) == 0
    assert volume(verts, faces) == pytest.approx(2 * torch.pi**2 * 0.6 * 0.25**2, rel=0.015)


@pytest.mark.parametrize("missing", [torch.nan, torch.inf])
def test_nodes_with_no_value_leave_a_hole_and_no_nan(device, missing):
    field = distances(14, 14, 40)[0] - 0.7
    whole = gt.isosurface(field)
    field[:, :, 20:] = missing
    verts, faces = gt.isosurface(field.requires_grad_())
    kept = whole.verts[whole.faces][(whole.verts[whole.faces][..., 2] <= 19).all(1)]
    assert torch.equal(verts[faces], kept) and len(verts) == len(faces.unique())
    assert torch.autograd.grad(verts.sum(), field)[0].isfinite().all()


def test_a_batch_of_isosurfaces_is_padded(device):
    field, levels = distances(9, 10, 11)[0], torch.tensor([0.5, -1, 0.9])
    verts, faces = gt.isosurface(field, level=levels)
    assert_same = lambda a, b: assert_close(a, b, rtol=0, atol=0)  # noqa: E731
    assert_same(tuple(torch.vmap(lambda level: gt.isosurface(field, level=level))(levels)), (verts, faces))
    for item, level in enumerate(levels):
        alone = gt.isosurface(field, level=level)
        assert_same(verts[item], pad(alone.verts, (0, 0, 0, verts.shape[1] - len(alone.verts))))
        assert_same(faces[item], pad(alone.faces, (0, 0, 0, faces.shape[1] - len(alone.faces)), value=-1))


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_the_scale_of_a_field_changes_nothing(scale):
    field = torch.randn(6, 7, 8)
    assert torch.equal(gt.isosurface(field * scale).verts, gt.isosurface(field).verts)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 1, 4), {}, "at least 2 nodes"),
        ((4, 4), {}, "field must have shape"),
        ((4, 4, 4), {"bounds": (1, -1)}, "bounds must be finite, and rise"),
        ((4, 4, 4), {"bounds": (0, 1, 2)}, "bounds must have shape"),
        ((4, 4, 4), {"level": torch.nan}, "level must be finite"),
        ((4, 4, 4), {"offsets": torch.zeros(4, 4, 4)}, "offsets must have shape"),
    ],
)
def test_bad_grids(shape, options, message):
    with pytest.raises(ValueError, match=message):
        gt.isosurface(torch.randn(shape), **options)


def test_pytorch3ds_axes_and_winding():
    volumes = torch.ones(2, 2, 3, 5)
    volumes[0, 0, 0, 0] = 0
    verts, faces = marching_cubes(volumes)
    assert verts[1] == faces[1] == []
    assert_close(verts[0].sum(0) + 3, torch.tensor([0.25, 0.5, 1]))
    assert (gt.face_normals(verts[0], faces[0]) > 0).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("value", "pieces"), [(0.9, 2), (1.1, 1)])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
def test_diagonal_nodes_are_joined_if_the_saddle_between_them_is_inside(sign, value, pieces, axes):
    field = -torch.ones(4, 4, 3)
    field[1, 1, 1] = field[2, 2, 1] = value
    for turned in field, field.flip(0):
        assert euler(gt.isosurface(sign * turned.permute(axes)).faces) == 2 * pieces


def test_pytorch3d_always_joins_high_nodes():
    volume = torch.zeros(1, 8, 8, 3)
    volume[0, range(1, 7), range(1, 7), 1] = 0.6
    (_,), (faces,) = marching_cubes(volume, 0.5)
    assert (euler(faces), len(faces)) == (2, 68)


def test_float64_bounds_promote_the_field():
    field, bounds = (
        distances(9, 9, 9, dtype=torch.float32)[0] - 0.7,
        torch.tensor([5e6, 5e6 + 2], dtype=torch.float64),
    )
    for given in bounds, tuple(bounds):
        assert torch.equal(
            gt.isosurface(field, bounds=given).verts, gt.isosurface(field.double(), bounds=bounds).verts
        )


def test_a_mask_at_the_level_of_its_outside_is_refused():
    mask = pad(torch.ones(2, 2, 2), (1,) * 6)
    for field in mask, torch.stack([mask - 0.5, mask]):
        with pytest.raises(ValueError, match="level is the field's lowest value"):
            gt.isosurface(field)
    assert not len(gt.isosurface(0 * mask).faces)


def test_nodes_on_the_level_leave_a_regulariser_smooth():
    def bending(radius):
        field = (distances(21, 21, 21, dtype=torch.float32)[0] - radius).requires_grad_()
        loss = gt.normal_consistency_loss(*gt.isosurface(field, bounds=(-1, 1)))
        return torch.stack([loss, torch.autograd.grad(loss, field)[0].abs().max()])

    assert (bending(0.5) < 3 * bending(0.501)).all()


def test_loop_moves_both_sides_of_a_seam_alike():
    verts, faces = gt.ico_sphere(1, dtype=torch.float64)
    whole = gt.subdivide(verts, faces[3:], method="loop")
    soup = gt.subdivide(verts[faces[3:]].flatten(0, 1), torch.arange(231).view(-1, 3), method="loop")
    assert_close(soup.verts[soup.faces], whole.verts[whole.faces])
    assert len(gt.weld(*soup).verts) == len(whole.verts)


def test_too_large_a_subdivision_is_refused():
    with pytest.raises(ValueError, match="the limit is"):
        gt.subdivide(torch.eye(3), torch.arange(3).expand(2**23 + 1, 3))


@pytest.mark.parametrize("tolerance", [0.002, 0.05, 0.3])
def test_a_tolerance_welds_chains_against_all_pairs(device, tolerance):
    verts = (torch.rand(20, 1, 3) + 0.003 * torch.randn(20, 30, 3)).flatten(0, 1).double()
    linked = torch.cdist(verts, verts) <= tolerance
    for _ in range(6):
        linked = linked.float() @ linked.float() > 0
    welded = gt.weld(verts, torch.arange(3)[None], tolerance=tolerance)
    assert torch.equal(welded.index[:, None] == welded.index, linked)
    assert_close(welded.verts[welded.index], linked.double() @ verts / linked.sum(1, keepdim=True))


def test_pieces_are_numbered_by_falling_area(device):
    verts, faces = gt.ico_sphere(0, device=device)
    soup = torch.cat([verts, 3 * verts[faces].flatten(0, 1), 2 * verts])
    rows = torch.cat([faces, torch.full((1, 3), -1), 12 + torch.arange(60).view(-1, 3), faces + 72])
    assert gt.components(soup, rows).tolist() == [2] * 20 + [-1] + [0] * 20 + [1] * 20
    assert gt.components(torch.stack([soup, soup]), rows[:0]).shape == (2, 0)


def test_midpoints_keep_the_shape(device):
    verts, faces = gt.ico_sphere(1, dtype=torch.float64, device=device)
    finer = gt.subdivide(verts, faces)
    assert_close(finer.verts, torch.cat([verts, verts[gt.mesh_edges(faces)].mean(1)]))
    assert_close(gt.face_normals(*finer), gt.face_normals(verts, faces).repeat_interleave(4, 0))
    assert is_closed_manifold(finer.faces)


@pytest.mark.parametrize("first", [0, 1], ids=["closed", "open"])
def test_loop_agrees_with_trimesh(first):
    verts, faces = gt.ico_sphere(1, dtype=torch.float64)
    verts, faces = verts + 0.1 * torch.randn_like(verts), faces[first:]
    theirs = torch.tensor(trimesh.remesh.subdivide_loop(verts.numpy(), faces.numpy())[0])
    assert gt.chamfer_loss(gt.subdivide(verts, faces, method="loop").verts, theirs) < 1e-28


@pytest.mark.parametrize("method", ["midpoint", "loop"])
def test_subdividing_a_ragged_batch(method):
    verts, faces = gt.ico_sphere(0)
    few = torch.cat([faces[:5], torch.tensor([[3, 3, 4]])])
    both = gt.subdivide(verts, torch.stack([faces, pad(few, (0, 0, 0, 14), value=-1)]), method=method)
    alone = gt.subdivide(verts, few, method=method)
    assert_close(both.verts[1], pad(alone.verts, (0, 0, 0, 42 - len(alone.verts))))
    assert torch.equal(both.faces[1], pad(alone.faces, (0, 0, 0, 56), value=-1)) and alone.faces.min() == 0


def test_weld(device):
    nan = torch.nan
    verts = torch.tensor(
        [[1, 2, 3], [0.0, 0, 0], [nan, 0, 0], [1, 2, 3], [-0.0, 0, 0], [nan, 0, 0], [1, 2, 4]]
    )
    welded = gt.weld(verts.requires_grad_(), torch.tensor([[3, 4, 6], [-1, -1, -1], [0, 3, 5]]))
    assert welded.index.tolist() == [0, 1, 2, 0, 1, 3, 4]
    assert welded.faces.tolist() == [[0, 1, 4], [-1, -1, -1], [0, 0, 3]]
    assert_close(welded.verts[welded.index], verts, rtol=0, atol=0, equal_nan=True)
    assert torch.autograd.grad(welded.verts[0, 0], verts)[0][:, 0].tolist() == [0.5, 0, 0, 0.5, 0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.float64])
def test_first_equal_against_all_pairs(dtype):
    rows = torch.randint(-5, 6, (1500, 3)).to(dtype)
    assert torch.equal(first_equal(rows), (rows[:, None] == rows).all(2).byte().argmax(1))


def test_components_keep_parity():
    side, links = torch.rand(300) < 0.5, torch.randint(300, (280, 2))
    lowest, opposed = components(links, 300, side[links[:, 0]] != side[links[:, 1]])
    assert torch.equal(opposed, side != side[lowest]) and (lowest[links].diff() == 0).all()


def shapes():
    verts, faces = gt.ico_sphere(3)
    _, nodes = distances(40, 40, 40, dtype=torch.float32)
    ring = gt.isosurface(torch.hypot(nodes[..., :2].norm(dim=-1) - 0.6, nodes[..., 2]), level=0.2)
    return {
        "dolphin": gt.samples.dolphin(),
        "ring": ring,
        "thin lens": (verts * torch.tensor([1, 1, 0.12]), faces),
        "holed": (verts, faces[verts[faces[:, 0], 0] < 0.7]),
        "two pieces": (torch.cat([verts, verts / 2 + 5]), torch.cat([faces, faces + len(verts)])),
    }


@pytest.mark.parametrize("name", ["dolphin", "ring", "thin lens", "holed", "two pieces"])
def test_normals_come_out_outwards(name):
    mesh = shapes()[name]
    drawn = gt.sample_surface(*mesh, 12_000)
    normals = gt.estimate_normals(drawn.points) * torch.randn(12_000, 1).sign()
    oriented = gt.orient_normals(drawn.points, normals)
    assert torch.equal(oriented.abs(), normals.abs())
    assert ((oriented * gt.face_normals(*mesh)[drawn.face]).sum(1) < 0).float().mean() < 0.01


def test_orienting_leaves_padding_alone_and_a_plane_as_most_of_it_is(device):
    points = pad(torch.rand(2, 300, 2), (0, 1), value=7)
    side = torch.tensor([1.0, -1])[:, None, None]
    normals = torch.tensor([0, 0, 1.0]) * side * torch.where(torch.arange(300) < 100, -1, 1)[:, None]
    points[0, 0], normals[1, 1] = torch.nan, 0
    expected = normals.abs() * side
    expected[0, 0] = normals[0, 0]
    assert torch.equal(gt.orient_normals(points, normals), expected)


def awkward_scans():
    """Points, of which the first have these true normals."""
    ball = torch.nn.functional.normalize(torch.randn(6000, 3), dim=1)
    points, face, _ = gt.sample_surface(*gt.samples.dolphin(), 6000)
    normals = gt.face_normals(*gt.samples.dolphin())[face]
    around, across = torch.cartesian_prod(torch.arange(400) / 400, torch.arange(20) / 20).T * 2 * torch.pi
    radial = torch.stack([around.cos(), around.sin(), 0 * around], 1)
    tube = radial * across.cos()[:, None] + pad(across.sin()[:, None], (2, 0))
    return {
        "strays": (torch.cat([ball, 10 * torch.rand(40, 3) - 5]), ball),
        "repeats": (points.repeat(8, 1), normals.repeat(8, 1)),
        "near repeats": (ball[:500].repeat(20, 1) + 1e-4 * torch.randn(10_000, 3), ball[:500].repeat(20, 1)),
        "scan lines": (radial + 0.5 * tube, tube),
        "a ball in a ball": (torch.cat([ball, ball / 2]), ball.repeat(2, 1)),
    }


@pytest.mark.parametrize("name", ["strays", "repeats", "near repeats", "scan lines", "a ball in a ball"])
def test_normals_of_awkward_scans_come_out_outwards(name):
    points, truth = awkward_scans()[name]
    normals = torch.cat([truth, torch.randn_like(points[len(truth) :])]) * torch.randn(len(points), 1).sign()
    assert ((gt.orient_normals(points, normals)[: len(truth)] * truth).sum(1) < 0).float().mean() < 0.01


def test_normals_agree_across_gaps():
    plan = 2 * torch.rand(8000, 2) - 1
    plan = plan[(plan.abs() > 0.07).all(1)]
    points = torch.cat([plan, 0.1 * (3 * plan[:, :1]).sin()], 1)
    assert gt.orient_normals(points, gt.estimate_normals(points))[:, 2].sign().std() == 0
