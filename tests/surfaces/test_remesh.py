"""remesh and decimate."""

import pytest
import torch
import trimesh
from torch.nn.functional import pad
from torch.testing import assert_close

import geomtaichi as gt
from geomtaichi_kernels.runtime import backend
from tests.support import reference as ref
from tests.support.mesh_checks import edge_uses, euler, is_closed_manifold, least_angles, volume


def tensors(mesh):
    return torch.tensor(mesh.vertices), torch.tensor(mesh.faces)


def lengths(verts, faces):
    return verts[gt.mesh_edges(faces)].diff(dim=1).norm(dim=-1)[:, 0]


def edges_used(verts, faces, times):
    return verts[torch.tensor([edge for edge, count in edge_uses(faces).items() if count == times])]


def area(verts, faces):
    return trimesh.Trimesh(verts, faces, process=False).area


@pytest.mark.parametrize("edge", [0.02, 0.04])
def test_even_faces_on_the_old_surface(edge):
    verts, faces = gt.samples.dolphin()
    new = gt.remesh(verts, faces, edge)
    angles = least_angles(new.verts, new.faces)
    assert (
        is_closed_manifold(new.faces) and euler(new.faces) == 2 and len(new.faces.unique()) == len(new.verts)
    )
    assert angles.mean() > 49 and (angles < 30).float().mean() < 0.005
    assert lengths(new.verts, new.faces).mean() == pytest.approx(edge, rel=0.1)
    assert volume(new.verts, new.faces) == pytest.approx(volume(verts, faces), rel=0.04)
    assert_close(new.verts, (verts[faces[new.face]] * new.barycentric[..., None]).sum(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_result_is_the_same_for_any_order_of_threads(device, dtype, on_cuda, monkeypatch):
    verts, faces = gt.ico_sphere(2, dtype=dtype, device=device)
    verts = verts * verts.new_tensor([1, 2, 0.5]) + 0.02 * torch.randn_like(verts)
    first = gt.remesh(verts, faces[8:], 0.3)
    monkeypatch.setattr(backend, "cpu_variant", backend.WIDE)
    again = gt.remesh(verts, faces[8:], 0.3)
    assert torch.equal(first.faces, again.faces) and euler(first.faces) == euler(faces[8:])
    assert least_angles(*first[:2]).mean() > 45


@pytest.mark.parametrize("seed", range(6))
def test_noise_keeps_its_topology_at_any_length(seed):
    torch.manual_seed(seed)
    field = pad(torch.randint(-1, 2, (6, 6, 6)).float(), (1,) * 6, value=1)
    verts, faces = gt.isosurface(field)
    new = gt.remesh(verts, faces, 0.3 * 2**seed)
    assert is_closed_manifold(new.faces) and euler(new.faces) == euler(faces)


def test_creases_and_corners_stay():
    verts, faces = tensors(trimesh.creation.box([1, 2, 3]))
    new = gt.remesh(verts, faces, 0.17, crease_angle=30)
    assert volume(*new[:2]) == pytest.approx(6, abs=1e-12) and area(*new[:2]) == pytest.approx(22, abs=1e-12)
    assert volume(*gt.remesh(verts, faces, 0.17)[:2]) < 5.99


def test_slivers_and_a_fan():
    verts, faces = tensors(trimesh.creation.cylinder(1, 6, sections=300))
    new = gt.remesh(verts, faces, 0.25, crease_angle=45)
    assert is_closed_manifold(new.faces) and least_angles(*new[:2]).mean() > 49
    assert volume(*new[:2]) == pytest.approx(volume(verts, faces), rel=0.015)


def test_borders_and_a_branching_edge_stay():
    """Three squares on one hinge."""
    verts = torch.tensor([[x, y, z] for x, y in [(0, 0), (1, 0), (0, 1), (-1, 0)] for z in (0, 1)]).double()
    faces = torch.tensor([face for i in (2, 4, 6) for face in ([0, i, i + 1], [0, i + 1, 1])])
    verts, faces = gt.remesh(*gt.remesh(verts, faces, 0.05)[:2], 0.2)[:2]
    assert area(verts, faces) == pytest.approx(3, abs=1e-12) and euler(faces) == 1
    for times, total in (1, 9), (3, 1):
        assert edges_used(verts, faces, times).diff(dim=1).norm(dim=-1).sum() == pytest.approx(total)


def test_two_shapes_that_share_a_vertex_keep_it():
    verts, faces = gt.ico_sphere(2, dtype=torch.float64)
    other = (faces + len(verts)).flip(1).where(faces.flip(1) != 0, 0)
    new = gt.remesh(torch.cat([verts, 2 * verts[0] - verts]), torch.cat([faces, other]), 0.5)
    assert euler(new.faces) == 3 and (new.verts - verts[0]).norm(dim=1).min() < 1e-12


def test_a_soup_with_every_flaw_comes_out_closed():
    verts, faces = gt.ico_sphere(2)
    soup = torch.cat([verts[faces].flatten(0, 1), torch.full((1, 3), torch.nan)])
    faces = torch.arange(960).view(-1, 3)
    faces = torch.cat([torch.tensor([[-1, -1, -1], [0, 0, 1]]), faces, faces[5:6]])
    new = gt.remesh(soup, faces, 0.2)
    assert is_closed_manifold(new.faces) and euler(new.faces) == 2 and new.face.min() >= 2


def test_one_huge_face_among_fine_ones_is_split():
    verts, faces = gt.ico_sphere(4)
    verts = torch.cat([verts * 0.1, 1 + 2 * torch.eye(3)])
    new = gt.remesh(verts, torch.cat([faces, torch.tensor([[2562, 2563, 2564]])]), 0.03, steps=1)
    assert lengths(*new[:2]).max() < 0.06


def test_the_length_may_vary():
    verts, faces = gt.ico_sphere(3)
    new = gt.remesh(verts, faces, 0.12 + 0.08 * verts[:, 0])
    wanted = 0.12 + 0.08 * new.verts[gt.mesh_edges(new.faces)].mean(1)[:, 0]
    ratio = lengths(*new[:2]) / wanted
    # Botsch and Kobbelt leave an edge alone between 4/5 and 4/3 of its length.
    assert all(4 / 5 < ratio[part].mean() < 4 / 3 for part in (wanted < 0.06, wanted > 0.18))
    assert ratio.min() > 0.5 and ratio.max() < 1.6


@pytest.mark.parametrize("scale", [2.0**-90, 2.0**90])
def test_any_scale(scale):
    verts, faces = gt.ico_sphere(2)
    scaled, plain = (gt.remesh(verts * s, faces, 0.2 * s) for s in (scale, 1))
    assert torch.equal(scaled.faces, plain.faces) and torch.equal(scaled.verts, plain.verts * scale)


def test_new_vertices_move_with_their_faces():
    verts, faces = gt.ico_sphere(1, dtype=torch.float64)
    new = gt.remesh(verts, faces, 0.4)
    expected = torch.func.jacrev(lambda v: (v[faces[new.face]] * new.barycentric[..., None]).sum(1))(verts)
    for jacobian in torch.func.jacrev, torch.func.jacfwd:
        assert_close(jacobian(lambda v: gt.remesh(v, faces, 0.4).verts)(verts), expected)
    mapped = torch.vmap(lambda v: gt.remesh(v, faces, 0.4))(torch.stack([verts, 2 * verts]))
    assert torch.equal(mapped.faces[0, : len(new.faces)], new.faces) and mapped.faces[0, -1, 0] == -1


def test_nothing_gives_nothing():
    assert [len(part) for part in gt.remesh(torch.zeros(3, 3), torch.tensor([[0, 0, 1]]), 1.0)] == [0] * 4


@pytest.mark.parametrize(
    ("edge", "options", "message"),
    [
        (1e-6, {}, "too short for this mesh"),
        (1e-30, {}, "too short for this mesh"),
        (0.2 * gt.ico_sphere(0).verts[:, 2].abs() + 1e-7, {}, "too short for this mesh"),
        (0, {}, "positive and finite"),
        (torch.nan, {}, "positive and finite"),
        (torch.ones(5), {}, r"edge_length must have shape \(12\)"),
        (1, {"steps": 0}, "steps must be at least 1"),
        (1, {"crease_angle": 200}, "crease_angle must lie in"),
    ],
)
def test_bad_arguments(edge, options, message):
    with pytest.raises(ValueError, match=message):
        gt.remesh(*gt.ico_sphere(0), edge, **options)


def thin_shapes():
    verts, faces = gt.ico_sphere(4, dtype=torch.float64)
    ball, few = gt.ico_sphere(2, dtype=torch.float64)
    return {
        "rod": (verts * verts.new_tensor([1, 0.02, 0.02]), faces),
        "lens": (verts * verts.new_tensor([1, 0.7, 0.01]), faces),
        "plate": tensors(trimesh.creation.box([2, 2, 0.02])),
        "needle of long faces": tensors(trimesh.creation.cone(0.01, 2, sections=5)),
        "hollow ball": (torch.cat([ball / 2, 0.495 * ball]), torch.cat([few, few.flip(1) + len(ball)])),
    }


@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize("name", thin_shapes())
def test_thin_parts_are_neither_lost_nor_crossed(name, steps):
    verts, faces = thin_shapes()[name]
    new = gt.remesh(verts, faces, 0.1, steps=steps)
    old = torch.cat([verts, gt.sample_surface(verts, faces, 5000).points])
    assert gt.point_face_distance(old, *new[:2]).max() < 0.1 and not len(gt.self_intersections(*new[:2]))
    assert is_closed_manifold(new.faces) and euler(new.faces) == euler(faces)
    assert lengths(*new[:2]).max() < 0.25
    assert steps == 1 or len(new.faces) < 100 + 3 * area(verts, faces) / 0.00433


def test_a_small_piece_keeps_its_width():
    verts, faces = gt.ico_sphere(2)
    new = gt.remesh(
        torch.cat([verts, 0.1 * verts + 3]), torch.cat([faces, faces + len(verts)]), 0.2, steps=20
    )
    assert torch.pdist(new.verts[new.verts[:, 0] > 2]).max() > 0.1


def test_faces_with_no_area_do_not_cut_creases():
    nodes = torch.cartesian_prod(*[torch.arange(-8.0, 9.0).double()] * 3).view(17, 17, 17, 3)
    new = gt.remesh(*gt.isosurface(nodes.abs().sum(-1) - 6), 1.0, crease_angle=30)
    assert volume(*new[:2]) == pytest.approx(288, abs=1e-9) and least_angles(*new[:2]).min() > 10


@pytest.mark.parametrize("count", [500, 2001])
def test_decimation_is_nearer_than_even_faces_and_says_where_it_lies(count):
    verts, faces = dolphin = gt.samples.dolphin()
    new = gt.decimate(verts, faces, count)
    assert count - 1 <= len(new.faces) <= count and is_closed_manifold(new.faces) and euler(new.faces) == 2
    even = gt.remesh(verts, faces, (area(verts, faces) / count / 0.433) ** 0.5)
    assert (
        gt.compare(new, dolphin, samples=5000).chamfer_l1
        < gt.compare(even, dolphin, samples=5000).chamfer_l1 / 2
    )
    below = (verts[faces[new.face]] * new.barycentric[..., None]).sum(1)
    assert_close(below, gt.closest_point(new.verts, verts, faces).point)


def test_decimation_finds_a_box_and_an_outline_again(device, monkeypatch):
    box = gt.subdivide(*gt.subdivide(*tensors(trimesh.creation.box([1, 2, 3]))))
    new = gt.decimate(*box, 12)
    assert len(new.faces) == 12 and volume(*new[:2]) == pytest.approx(6, rel=1e-3)
    monkeypatch.setattr(backend, "cpu_variant", backend.WIDE)
    assert torch.equal(gt.decimate(*box, 12).faces, new.faces)
    square = gt.decimate(box.verts, box.faces[box.verts[box.faces][..., 0].amin(1) == 0.5], 2)
    assert len(square.faces) == 2 and area(square.verts.cpu(), square.faces.cpu()) == pytest.approx(6)
    assert (gt.face_normals(*square[:2])[:, 0] == 1).all()


def test_decimation_keeps_the_topology_and_gets_past_a_fan():
    ring = gt.decimate(*tensors(trimesh.creation.torus(1, 0.3)), 1)
    assert is_closed_manifold(ring.faces) and euler(ring.faces) == 0 and len(ring.faces) < 60
    can = gt.decimate(*tensors(trimesh.creation.cylinder(1, 2, sections=300)), 100)
    assert len(can.faces) == 100 and volume(*can[:2]) == pytest.approx(2 * torch.pi, rel=0.02)


@pytest.mark.parametrize(("dtype", "place"), [(torch.float64, 0), (torch.float32, 1000)])
def test_decimation_keeps_two_close_sheets_apart(device, dtype, place):
    verts, faces = gt.ico_sphere(3, dtype=dtype)
    x, y, z = verts.T
    lens = torch.stack([x, y, 0.004 * z + 0.3 * y * (3 * x).sin()], 1) + place
    guarded, free = (gt.decimate(lens, faces, 200, allow_intersections=allow) for allow in (False, True))
    assert ref.piercings(lens, faces) == ref.piercings(*guarded[:2]) == 0 < ref.piercings(*free[:2])
    errors = [gt.point_face_distance(lens, *new[:2]).mean() for new in (guarded, free)]
    # Rounding alone moves the ratio of the errors between 0.9 and 1.4.
    assert len(guarded.faces) == 200 and errors[0] < 2 * errors[1]


def test_decimated_vertices_move_with_their_faces():
    verts, faces = gt.ico_sphere(1, dtype=torch.float64)
    new = gt.decimate(verts, faces, 30)
    expected = torch.func.jacrev(lambda v: (v[faces[new.face]] * new.barycentric[..., None]).sum(1))(verts)
    assert_close(torch.func.jacfwd(lambda v: gt.decimate(v, faces, 30).verts)(verts), expected)
    assert len(gt.decimate(verts, faces, 1000).faces) == 80
