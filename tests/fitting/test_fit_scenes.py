"""`fit_mesh` on small scenes of the benchmark's kinds."""

import importlib

import pytest
import torch

import geomtaichi as gt
from geomtaichi.core.connectivity import components
from geomtaichi.fitting.guard import Guard
from geomtaichi.fitting.levels import levels_of
from tests.support import ROOT
from tests.support import reference as ref
from tests.support.recording import recorded

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "benchmarks")
    scenes = importlib.import_module("fit_scenes")


@pytest.fixture(scope="module")
def beast():
    return scenes.Figure(scenes.beast(0.45), 0.05)


@pytest.fixture(scope="module")
def egg():
    verts, faces = gt.ico_sphere(3)
    return gt.Mesh(verts * torch.tensor([1, 0.7, 0.5]), faces)


def test_a_sphere_grows_legs_without_bridges_or_thin_faces(beast):
    fit = gt.fit_mesh(*gt.ico_sphere(5), beast.verts, beast.faces)
    assert fit.converged and fit.self_intersections == 0 and scenes.thin_share(*fit[:2]) < 0.01
    assert fit.relative_error < 3e-4
    assert gt.point_face_distance(fit.verts, beast.verts, beast.faces).max() < 0.02


@pytest.mark.parametrize("direction", ["target_to_mesh", "mesh_to_target"])
@pytest.mark.parametrize("regularizer", ["laplacian", "arap"])
def test_views_that_overlap_in_part_stay_on_their_shape(egg, direction, regularizer):
    verts, faces = egg
    ours, theirs = (faces[(side * verts[faces, 0] > -0.3).all(1)] for side in (1, -1))
    fit = gt.fit_mesh(verts, ours, verts, theirs, regularizer=regularizer, direction=direction, align=False)
    assert fit.converged and (fit.verts - verts).norm(dim=1).max() < 1e-3


@pytest.mark.parametrize("cloud", [False, True])
def test_an_index_is_the_same_target_as_its_data(egg, cloud):
    padded = torch.cat([egg.verts, torch.full((5, 3), 9.0)])
    index = gt.PointIndex(padded, lengths=torch.tensor(len(egg.verts))) if cloud else gt.MeshIndex(*egg)
    a, b = (gt.fit_mesh(*gt.ico_sphere(2), *target, steps=5) for target in ([index], egg[: 2 - cloud]))
    assert torch.equal(a.verts, b.verts)


@pytest.mark.parametrize(("offset", "stop"), [(0, None), (1000, None), (0, 7)])
def test_a_sphere_that_is_flattened_never_crosses_itself(offset, stop):
    sheet = torch.rand(2000, 3) * torch.tensor([1, 1, 0.002]) + offset
    options = {"steps": 10, "callback": lambda step, _: step.step == stop}
    guarded, free = (
        gt.fit_mesh(*gt.ico_sphere(2), sheet, allow_intersections=allow, **options) for allow in (False, True)
    )
    assert guarded.self_intersections == 0 < free.self_intersections
    assert ref.piercings(*guarded[:2]) == 0 < ref.piercings(*free[:2])
    assert guarded.relative_error < 0.02  # It stops short of the sheet, but does not collapse.


def test_the_guard_takes_back_only_moves_near_a_crossing():
    verts, faces = gt.ico_sphere(3)
    guard, after = Guard(levels_of(verts, faces, 1000)[0]), 1.01 * verts
    after[0] = -2 * verts[0]
    moved, far = guard.check(after, after - verts, True)[0], (verts @ verts[0]).abs() < 0.4
    assert len(gt.self_intersections(after, faces)) > 0 == len(gt.self_intersections(moved, faces))
    assert torch.equal(moved[far], after[far])
    assert guard.iron(torch.randn_like(verts)) is None


def test_a_mesh_that_starts_crossed_is_fitted(egg):
    verts, faces = scenes.joined(egg, gt.Mesh(egg.verts.roll(1, 1) + 0.3, egg.faces))
    truth = scenes.twisted(verts, 10)
    fit = gt.fit_mesh(verts, faces, truth, faces, regularizer="arap", steps=10)
    assert fit.converged and fit.self_intersections > 0 and fit.relative_error < 5e-4


@pytest.mark.parametrize("degrees", [23, 150])
def test_a_turned_template_lands_on_itself(degrees):
    verts, faces = gt.samples.dolphin()
    truth = scenes.apply(scenes.pose(degrees, 1), verts)
    fit = gt.fit_mesh(verts, faces, truth, faces, regularizer="arap")
    assert fit.converged and (fit.verts - truth).norm(dim=1).max() < 1e-4 and len(fit.history) < 10


@pytest.mark.parametrize("seed", range(3))
def test_a_template_finds_a_half_scan_that_is_turned_far(beast, seed):
    torch.manual_seed(seed)
    truth = scenes.apply(scenes.pose(100 + 40 * seed, 0.3), beast.bent(10, 3))
    scan = scenes.cloud(gt.Mesh(truth, beast.faces), 8000, 0.001)
    scan = scan[(scan - scan.mean(0)) @ scenes.direction() > 0]
    fit = gt.fit_mesh(beast.verts, beast.faces, scan, regularizer="arap", direction="target_to_mesh")
    assert fit.converged and scenes.vertex_error(fit.verts, truth) < 1e-2


@pytest.mark.parametrize("kind", ["twisted", "bent"])
def test_a_template_keeps_the_meaning_of_its_vertices(beast, kind):
    torch.manual_seed(1)
    truth = scenes.twisted(beast.verts, 30) if kind == "twisted" else beast.bent(35, 3)
    assert len(gt.self_intersections(truth, beast.faces)) == 0
    fit = gt.fit_mesh(beast.verts, beast.faces, truth, beast.faces, regularizer="arap")
    assert fit.converged and fit.self_intersections == 0 and scenes.vertex_error(fit.verts, truth) < 2e-3


@pytest.mark.parametrize("form", ["mesh", "soup", "cloud"])
def test_stray_pieces_are_left_out(egg, form):
    inner = scenes.box(torch.full((3,), 0.1))
    verts, faces = target = scenes.joined(scenes.with_debris(egg), inner)
    if form == "soup":
        target = verts[faces].flatten(0, 1), torch.arange(faces.numel()).view(-1, 3)
    if form == "cloud":
        target = (scenes.cloud(target, 6000),)
    fit = gt.fit_mesh(*gt.ico_sphere(3), *target, steps=10)
    assert fit.converged and gt.point_face_distance(fit.verts, *egg).max() < 0.02


def test_a_template_keeps_its_own_loose_pieces(egg):
    small, cells = gt.ico_sphere(1)
    verts, faces = scenes.joined(egg, gt.Mesh(0.1 * small + torch.tensor([0, 0, 0.8]), cells))
    truth = verts + 0.1 * (verts[:, 2:] > 0.6)
    fit = gt.fit_mesh(verts, faces, truth, faces, regularizer="arap")
    assert fit.converged and gt.point_face_distance(truth, *fit[:2]).max() < 0.005


def test_a_cloud_of_uneven_density(egg):
    fit = gt.fit_mesh(*gt.ico_sphere(3), scenes.uneven(egg, 30), steps=10)
    assert fit.converged and scenes.surface_error(fit[:2], egg) < 1e-3


@pytest.mark.parametrize("shift", [0, 9])
def test_a_small_scale_cannot_game_the_verdict(shift):
    verts, faces = gt.ico_sphere(2)
    options = {"direction": "target_to_mesh", "robust": "welsch", "scale": 0.01, "steps": 5}
    assert gt.fit_mesh(verts, faces, verts + shift, faces, **options).converged == (shift == 0)


def test_a_template_that_covers_another_shape_has_not_converged(egg):
    verts, faces = egg
    horned = verts * (1 + 2 * (30 * (verts[:, :1] - 1)).exp())
    fit = gt.fit_mesh(verts, faces, horned, faces, regularizer="arap")
    assert fit.relative_error < 1e-3 and not fit.converged and fit.status is gt.Status.DISTORTED


def test_components():
    order = torch.randperm(1000)
    links = torch.stack([order[:-1], order[1:]], 1)[torch.arange(999) % 250 != 249]
    assert torch.equal(
        components(links, 1000)[0][order].view(4, -1), order.view(4, -1).amin(1, True).expand(4, 250)
    )


@pytest.mark.parametrize("regularizer", ["laplacian", "arap"])
@pytest.mark.parametrize("cloud", [False, True])
def test_no_op_is_refused_in_deterministic_mode(egg, regularizer, cloud):
    target = scenes.joined(egg, gt.Mesh(0.1 * egg.verts + 2, egg.faces))
    with recorded() as recording:
        gt.fit_mesh(*gt.ico_sphere(1), *target[: 2 - cloud], regularizer=regularizer, steps=2)
    assert not recording.refused


def test_thin_legs_that_fit_already_are_not_pinched():
    bones = [
        (*bone[:3], bone[3] * (0.35 if number > 2 else 1)) for number, bone in enumerate(scenes.beast(0.5))
    ]
    figure = scenes.Figure(bones, 0.03)
    fit = gt.fit_mesh(figure.verts, figure.faces, figure.verts, figure.faces, align=False)
    shins = (figure.joints + figure.spans * torch.linspace(0.2, 0.8, 20)[:, None, None])[:, 4::2]
    assert fit.converged and gt.signed_distance(shins, *fit[:2]).max() < -0.7 * 0.35 * 0.09


def test_a_mesh_that_starts_crossed_is_guarded_elsewhere():
    verts, faces = gt.ico_sphere(3)
    verts, faces = scenes.joined(gt.Mesh(verts, faces), gt.Mesh(0.1 * verts + verts[0], faces))
    after, far = verts.clone(), int((verts @ verts[0]).abs().argmin())
    after[far] *= -2
    moved = Guard(levels_of(verts, faces, 10_000)[0]).check(after, after - verts, True)[0]
    assert torch.equal(gt.self_intersections(moved, faces), gt.self_intersections(verts, faces))


def test_a_template_that_starts_back_to_front_is_turned_round():
    figure = scenes.Figure(scenes.person(1.2, 0.3), 0.04)
    truth = figure.verts + 0.2 * figure.verts[:, 2:] ** 2 * torch.eye(3)[1]
    truth = truth * torch.tensor([-1, -1, 1])
    fit = gt.fit_mesh(
        figure.verts, figure.faces, scenes.cloud(gt.Mesh(truth, figure.faces), 8000), regularizer="arap"
    )
    assert fit.converged and scenes.vertex_error(fit.verts, truth) < 1e-2


def test_two_ways_round_that_fit_alike_are_ambiguous(egg):
    lumpy = egg.verts * (1 + 0.2 * (20 * (gt.ico_sphere(3).verts[:, :1] - 1)).exp())
    fit = gt.fit_mesh(lumpy, egg.faces, *egg, regularizer="arap")
    assert fit.status is gt.Status.AMBIGUOUS


def test_a_web_between_limbs_is_a_poor_fit():
    figure = scenes.Figure(scenes.person(1.2, 0.3), 0.04)
    fit = gt.fit_mesh(*gt.ico_sphere(4), figure.verts, figure.faces)
    assert (
        gt.signed_distance(gt.sample_surface(*fit[:2], 5000).points, figure.verts, figure.faces).max() > 0.03
    )
    assert fit.status is gt.Status.POOR_FIT


@pytest.mark.parametrize("cloud", [False, True])
def test_a_separate_piece_of_the_target_is_reported(egg, cloud):
    target = scenes.joined(egg, gt.Mesh(0.2 * egg.verts + 2, egg.faces))
    fit = gt.fit_mesh(*gt.ico_sphere(3), scenes.cloud(target, 10_000) if cloud else target)
    assert fit.status is gt.Status.POOR_FIT and "a separate piece, 4%" in fit.message


def test_a_target_may_have_collapsed_faces(egg):
    assert gt.fit_mesh(
        *gt.ico_sphere(3), egg.verts, torch.cat([egg.faces, egg.faces[:9, [0, 0, 1]]])
    ).converged
