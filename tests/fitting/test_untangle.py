"""`untangle`, judged by the exact queries."""

import pytest
import torch
from torch.testing import assert_close

import geomtaichi as gt
from tests.support.scenes import bar, joined, tube

BALL = gt.ico_sphere(2)


def solid(field, edge):
    axis = torch.linspace(-1, 1, 40)
    values = field(*torch.cartesian_prod(axis, axis, axis).T).view(40, 40, 40)
    return gt.Mesh(*gt.remesh(*gt.isosurface(values, bounds=(-1, 1)), edge)[:2])


def norm(*parts):
    return torch.stack(parts).norm(dim=0)


@pytest.fixture(scope="module")
def body():
    """Hips on two legs, whose axes are 0.4 apart and whose radius is 0.15."""
    return solid(
        lambda x, y, z: (norm(x.abs() - 0.2, y, (z.abs() - 0.6).relu()) - 0.15).minimum(
            norm(x / 1.3, y, (z - 0.5) / 1.3) - 0.3
        ),
        0.08,
    )


def stretches(verts, rest, faces):
    a, b = gt.mesh_edges(faces).T
    return (verts[a] - verts[b]).norm(dim=1) / (rest[a] - rest[b]).norm(dim=1)


def freed(verts, faces, *other, margin=0.0):
    result = gt.untangle(verts, faces, *other, margin=margin)
    assert result.converged and result.status is gt.Status.CONVERGED
    assert not len(gt.self_intersections(result.verts, faces))
    if other:
        assert not len(gt.intersections(result.verts, faces, *other))
        assert gt.mesh_distance(result.verts, faces, *other).distance >= margin
    return result.verts


@pytest.mark.parametrize(("waist", "hem", "margin"), [(0.3, 0.3, 0.01), (0.42, 0.08, 0.01), (0.42, 0.08, 0)])
def test_a_skirt_ends_round_both_legs_and_no_wider_than_they_are(body, waist, hem, margin):
    rest, faces = tube(1, 1, around=32, along=13)
    radius = hem + (waist - hem) * (rest[:, 2:] + 0.5)
    rest = torch.cat([rest[:, :2] * radius, rest[:, 2:] + 0.1], 1)
    verts = freed(rest, faces, *body, margin=margin)
    demanded = max((0.8 + 2 * torch.pi * (0.15 + margin)) / (2 * torch.pi * hem), (0.39 + margin) / waist)
    assert stretches(verts, rest, faces).max() < 1.1 * demanded
    assert (gt.winding_number(torch.tensor([[0.2, 0, -0.1], [-0.2, 0, -0.1]]), verts, faces) > 0.5).all()
    assert (verts - rest)[:, 2].mean().abs() < 0.05


@pytest.mark.parametrize(
    ("shift", "most", "flipped"),
    [
        ((0, 0.04, 0), 0.12, slice(0)),
        *(((0, 0, 0.15), 0.26, flipped) for flipped in (slice(0), slice(None), slice(None, None, 3))),
    ],
)
def test_a_tight_shirt_ends_on_the_arms_even_if_they_have_missed_its_sleeves(shift, most, flipped):
    def torso(x, y, z):
        arms = norm(y, z - 0.4 + 0.5 * x.abs(), (x.abs() - 0.8).relu()) - 0.13
        return arms.minimum(norm(x, y, (z.abs() - 0.5).relu()) - 0.3)

    body, (rest, faces) = solid(torso, 0.08), solid(lambda *p: torso(*p) + 0.03, 0.08)
    middles = rest[faces].mean(1)
    faces = faces[(middles[:, 0].abs() < 0.7) & (middles[:, 2].abs() < 0.55)]
    faces[flipped] = faces[flipped].flip(1)
    rest = rest + torch.tensor(shift)
    assert (freed(rest, faces, *body) - rest).norm(dim=1).max() < most


@pytest.mark.parametrize(
    ("centre", "other", "distance"),
    [
        ((0, 0, 0.1), bar(1.5, 1.5, 0.02), 0.23),
        ((0.1, 0, 0.4), bar(2, 2, 1), 0.91),
        ((0.9, 0, 0), (bar(1, 1, 1)[0], bar(1, 1, 1)[1].flip(1)), 0.21),
    ],
    ids=["through a table", "buried", "in the wall of a room"],
)
def test_a_solid_takes_the_short_way_out_as_a_whole(centre, other, distance):
    rest = 0.3 * BALL.verts + torch.tensor(centre)
    verts = freed(rest, BALL.faces, *other, margin=0.01)
    assert (verts - rest).mean(0).norm() == pytest.approx(distance, abs=0.03)
    assert (stretches(verts, rest, BALL.faces) - 1).abs().max() < 0.05


def test_the_outer_of_two_layers_stays_outside():
    (rest, faces), inner = tube(0.33, 1), tube(0.3, 1.2, around=21)
    verts = freed(rest + torch.tensor([0.08, 0, 0]), faces, *inner)
    assert verts[:, :2].norm(dim=1).min() > 0.29


def test_two_parts_of_one_mesh_keep_their_shapes_and_the_margin():
    rest, faces = joined(*BALL, BALL.verts + torch.tensor([1.5, 0.1, 0]), BALL.faces)
    verts = freed(rest, faces, margin=0.05)
    assert 0.05 <= gt.mesh_distance(verts[:162], BALL.faces, verts[162:], BALL.faces).distance < 0.07
    assert (stretches(verts, rest, faces) - 1).abs().max() < 0.02


def test_folds_are_undone_where_they_are():
    rest, faces = gt.ico_sphere(3)
    noisy = rest + 0.06 * torch.randn_like(rest) * (rest[:, 2:] > 0.6)
    assert len(gt.self_intersections(noisy, faces)) > 10
    assert (freed(noisy, faces) - noisy)[rest[:, 2] < 0].norm(dim=1).max() < 0.02


@pytest.mark.parametrize(("scale", "place"), [(2.0**-40, 0), (2.0**40, 0), (1, 1000)])
def test_any_unit_and_place_with_seams_padding_and_unused_vertices(scale, place):
    ball, faces = gt.ico_sphere(1)
    soup = torch.cat([ball[faces].view(-1, 3), torch.full((1, 3), torch.nan)]) * scale + place
    cells = torch.cat([torch.arange(240).view(-1, 3), torch.full((1, 3), -1)])
    verts = freed(soup, cells, (ball + 0.8) * scale + place, faces, margin=0.01 * scale)
    assert verts[-1].isnan().all() and len(verts[:-1].unique(dim=0)) == len(ball)


def test_in_inference_mode():
    with torch.inference_mode():
        freed(*tube(0.9, 0.5), *BALL)


def test_a_free_mesh_is_left_as_it_is():
    assert torch.equal(gt.untangle(*BALL, gt.Mesh(BALL.verts + 2, BALL.faces), margin=0.1).verts, BALL.verts)
    assert torch.equal(gt.untangle(*BALL).verts, BALL.verts)


def test_it_says_when_there_is_no_way_out():
    verts, faces = gt.ico_sphere(0)
    result = gt.untangle(verts, torch.cat([faces, faces[:1]]))
    assert not result.converged and result.status is gt.Status.COLLIDING
    assert_close(result.verts, verts, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "margin", "message"),
    [
        ((BALL.verts[None], BALL.faces), 0, "verts must have shape"),
        ((*BALL, BALL.verts), 0, "other_faces must be a torch.Tensor"),
        ((*BALL, BALL.verts * torch.nan, BALL.faces), 0, "other_verts must be finite"),
        (BALL, -1, "margin must be at least 0"),
        (BALL, torch.inf, "margin must be positive and finite"),
    ],
)
def test_bad_arguments(arguments, margin, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gt.untangle(*arguments, margin=margin)
