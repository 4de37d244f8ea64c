import math
from itertools import pairwise

import pytest
import torch
import trimesh
from torch.overrides import TorchFunctionMode

import geomtaichi as gt
from geomtaichi.fitting import levels, regularizers
from geomtaichi.fitting.quality import folded_edges
from geomtaichi.solve.memo import Memo
from geomtaichi.solve.system import PlacedBlocks, System
from geomtaichi_kernels.runtime import backend
from tests.support import reference as ref


def surface_error(ours, theirs):
    pairs = (ours, theirs), (theirs, ours)
    gaps = [gt.point_face_distance(gt.sample_surface(*a, 20_000).points, *b).mean() for a, b in pairs]
    return float(sum(gaps) / 2 / (theirs[0].amax(0) - theirs[0].amin(0)).norm())


def blob(level=3):
    verts, faces = gt.ico_sphere(level)
    x, y, z = verts.T
    return verts * (1 + 0.3 * x * y + 0.2 * (3 * z).sin())[:, None] * torch.tensor([1, 0.7, 0.5]), faces


def twisted(verts, turn):
    x, y, z = verts.T
    cos, sin = (turn * x).cos(), (turn * x).sin()
    return torch.stack([x, cos * y - sin * z, sin * y + cos * z], 1)


@pytest.fixture(scope="module")
def plain():
    return gt.fit_mesh(*gt.ico_sphere(2), *blob(), steps=10)


def test_sphere_to_dolphin(device):
    sphere, dolphin = gt.ico_sphere(4), gt.samples.dolphin()
    fit = gt.fit_mesh(*sphere, *dolphin)
    error = surface_error(fit[:2], dolphin)
    assert error < 1e-3 and fit.relative_error == pytest.approx(error, rel=0.15)
    assert fit.error == pytest.approx(
        fit.relative_error * float((dolphin.verts.amax(0) - dolphin.verts.amin(0)).norm())
    )
    assert (
        fit.status is gt.Status.POOR_FIT and fit.folded_edges < 10
    )  # So few vertices leave a web at the tail.
    assert fit.verts.device == device and fit.faces is sphere.faces
    assert fit.history[-1].error < fit.history[0].error / 10
    assert fit.self_intersections == 0 == ref.piercings(*fit[:2])
    assert fit.verts[fit.faces].det().sum() > 0  # It is still wound outwards.


@pytest.mark.parametrize("seed", [2, 5, 7])
def test_the_verdict_on_the_dolphin_does_not_turn_on_rounding(seed):
    verts, faces = gt.ico_sphere(4)
    torch.manual_seed(seed)
    fit = gt.fit_mesh(verts + 1e-6 * seed * torch.randn_like(verts), faces, *gt.samples.dolphin())
    assert "web" in fit.message and gt.signed_distance(fit.verts, *gt.samples.dolphin()).max() > 0.03


def test_arap_follows_a_twist():
    verts, faces = gt.samples.dolphin()
    fine, fine_faces = map(torch.as_tensor, trimesh.remesh.subdivide(verts.numpy(), faces.numpy()))
    target = twisted(fine, 0.35), fine_faces
    fit = gt.fit_mesh(verts, faces, *target, regularizer="arap")
    assert fit.converged and surface_error(fit[:2], target) < 2e-4
    assert (fit.verts - twisted(verts, 0.35)).norm(dim=1).mean() < 0.01


@pytest.mark.parametrize(
    ("unit", "offset", "dtype"),
    [(1e-6, 0, torch.float32), (1e6, 1e7, torch.float32), (1, 1e7, torch.float64)],
)
def test_any_unit_and_offset(plain, unit, offset, dtype):
    verts, faces = blob()
    fit = gt.fit_mesh(*gt.ico_sphere(2), unit * verts.to(dtype) + offset, faces, steps=10)
    assert fit.verts.dtype == dtype and fit.error == pytest.approx(unit * plain.error, rel=0.01)
    assert ((fit.verts - offset) / unit - plain.verts).abs().max() < 0.01


@pytest.mark.parametrize("flipped", [slice(None), slice(300), slice(None, None, 2)])
def test_the_targets_winding_does_not_matter(plain, flipped):
    verts, faces = blob()
    faces[flipped] = faces[flipped].flip(1)
    fit = gt.fit_mesh(*gt.ico_sphere(2), verts, faces, steps=10)
    assert surface_error(fit[:2], blob()) < 1.05 * surface_error(plain[:2], blob())


def test_cloud_with_outliers():
    target = blob()
    scattered, clump = 3 * torch.rand(1000, 3) - 1.5, 0.07 * torch.randn(300, 3) + torch.tensor([0, 0, 0.65])
    cloud = torch.cat([gt.sample_surface(*target, 4000).points, scattered, clump])
    robust, naive = (
        gt.fit_mesh(*gt.ico_sphere(3), cloud, **way) for way in ({"scale": 0.02}, {"robust": None})
    )
    assert robust.converged and surface_error(robust[:2], target) < 1e-3
    assert surface_error(naive[:2], target) > 1.5 * surface_error(robust[:2], target)


def test_repeated_points_of_a_cloud_count_once():
    verts, faces = blob()
    once, often = (
        gt.fit_mesh(*gt.ico_sphere(2), cloud, steps=10) for cloud in (verts, verts[faces.flatten()])
    )
    assert often.error == pytest.approx(once.error, rel=0.05)


def test_stiffness_smooths_noise():
    cloud = gt.sample_surface(*blob(), 2000).points + 0.02 * torch.randn(2000, 3)
    supple, stiff = (gt.fit_mesh(*gt.ico_sphere(3), cloud, stiffness=s, steps=10) for s in (1, 10))
    assert surface_error(stiff[:2], blob()) < 0.8 * surface_error(supple[:2], blob())


@pytest.mark.parametrize("regularizer", ["laplacian", "arap"])
def test_a_partial_scan_leaves_the_far_side_in_shape(regularizer):
    verts, faces = blob()
    truth = twisted(verts, 0.15) + 0.05
    scan = gt.sample_surface(truth, faces, 4000).points
    fit = gt.fit_mesh(verts, faces, scan[scan[:, 2] > 0], regularizer=regularizer, direction="target_to_mesh")
    assert fit.converged and fit.relative_error < 5e-4
    assert surface_error(fit[:2], (truth, faces)) < 0.3 * surface_error((verts, faces), (truth, faces))


def test_a_patch_settles_on_a_larger_target():
    verts, faces = gt.ico_sphere(3)
    patch = faces[(verts[faces, 2] > 0.6).all(1)]
    fit = gt.fit_mesh(verts, patch, *blob(), direction="mesh_to_target")
    moved = fit.verts[patch.unique()]
    assert fit.converged and gt.point_face_distance(moved, *blob()).max() < 0.005 and moved[:, 2].min() > 0


@pytest.mark.parametrize("direction", ["both", "target_to_mesh"])
def test_landmarks_find_a_turned_and_scaled_target(direction):
    verts, faces = blob()
    truth, marked = 50 * twisted(verts, 0.3).roll(1, 1) + 200, gt.farthest_points(verts, 8)
    fit = gt.fit_mesh(
        verts, faces, truth, faces, regularizer="arap", direction=direction, landmarks=(marked, truth[marked])
    )
    gaps = (fit.verts - truth).norm(dim=1) / 50
    assert fit.converged and gaps[marked].max() < 0.002 and surface_error(fit[:2], (truth, faces)) < 5e-4
    # A smooth surface lets the others slide, but not out of their own neighbourhood.
    assert gaps.mean() < gt.edge_loss(verts, faces).sqrt()


def test_without_align_the_fit_starts_in_place():
    verts, faces = gt.ico_sphere(2)
    aligned, raw = (gt.fit_mesh(verts + 3, faces, verts, faces, steps=1, align=a) for a in (True, False))
    assert aligned.history[0].error < 0.01 and raw.history[0].error > 3


def test_a_large_mesh_is_fitted_coarse_to_fine():
    seen = []
    fit = gt.fit_mesh(
        *gt.ico_sphere(5), *blob(4), steps=8, callback=lambda _, verts: seen.append(verts.shape)
    )
    assert fit.converged and fit.folded_edges == 0 and surface_error(fit[:2], blob(4)) < 2e-4
    assert len(seen) > 8 and set(seen) == {(10242, 3)}


def test_seams_padding_and_unused_vertices(plain):
    verts, faces = gt.ico_sphere(2)
    soup = torch.cat([verts[faces].flatten(0, 1), torch.full((1, 3), torch.nan)])
    cells = torch.cat([torch.arange(faces.numel()).view(-1, 3), torch.full((1, 3), -1)]).int()
    fit = gt.fit_mesh(soup, cells, *blob(), steps=10)
    assert fit.verts[-1].isnan().all() and len(fit.verts[:-1].unique(dim=0)) == len(verts)
    assert (fit.verts[:-1] - plain.verts[faces].flatten(0, 1)).abs().max() < 0.01


def test_failure_is_reported():
    torus = trimesh.creation.torus(1, 0.3)
    fit = gt.fit_mesh(*gt.ico_sphere(3), torch.tensor(torus.vertices), torch.tensor(torus.faces))
    assert not fit.converged and fit.status is gt.Status.POOR_FIT
    fit = gt.fit_mesh(*gt.ico_sphere(3), *blob(), steps=1)
    assert not fit.converged and fit.status is gt.Status.STILL_MOVING


def test_callback_and_progress(capsys):
    seen = []

    def callback(step, verts):
        seen.append((step, verts))
        return step.step == 2

    fit = gt.fit_mesh(*gt.ico_sphere(2), *blob(), callback=callback, progress=True)
    assert fit.history == tuple(step for step, _ in seen) and torch.equal(fit.verts, seen[-1][1])
    assert len(seen) == 3 and not fit.converged and fit.status is gt.Status.STOPPED
    out, err = capsys.readouterr()
    assert out == "" and "8%" in err and "error" in err and err.endswith("\n")


@pytest.mark.filterwarnings("error")
def test_quiet_repeatable_and_without_side_effects(plain, capsys):
    verts, faces = gt.ico_sphere(2)
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        fit = gt.fit_mesh(verts.requires_grad_(), faces, *blob(), steps=10)
    assert torch.equal(fit.verts, plain.verts) and not fit.verts.requires_grad
    assert torch.equal(verts, gt.ico_sphere(2).verts) and torch.equal(state, torch.get_rng_state())
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("faces", [[[0, 1, 2], [1, 0, 3]], [[0, 1, 2], [0, 1, 3]]])
@pytest.mark.parametrize(("degrees", "count"), [(180, 0), (31, 0), (29, 1)])
def test_folded_edges(faces, degrees, count):
    angle = math.radians(degrees)
    verts = torch.tensor([[0, 0, 0], [0, 0, 1], [1, 0, 0], [math.cos(angle), math.sin(angle), 0]])
    assert folded_edges(verts, torch.tensor(faces)) == count


class Waits(TorchFunctionMode):
    """Counts the calls for which the host would wait for a GPU."""

    NAMES = "__bool__ __float__ __int__ __index__ item tolist nonzero equal unique bincount cpu tensor inv"
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        masked = function.__name__ == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        self.count += masked or function.__name__ in self.NAMES.split()
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("regularizer", ["laplacian", "arap"])
@pytest.mark.parametrize("cloud", [False, True])
@pytest.mark.parametrize("checked", [False, True])
def test_a_step_waits_for_a_gpu_three_times_and_twice_for_a_check(regularizer, cloud, checked, monkeypatch):
    monkeypatch.setattr(backend, "cpu_variant", backend.NARROW)
    counts, target = [], blob(2)[: 1 if cloud else 2]
    options = {"regularizer": regularizer, "allow_intersections": not checked, "align": False, "steps": 4}
    with Waits() as waits:  # Stiff, so that solves run to the end.
        gt.fit_mesh(
            *gt.ico_sphere(2),
            *target,
            stiffness=1e4,
            callback=lambda *_: counts.append(waits.count),
            **options,
        )
    # The step that begins the second stage sets it up too, and one whose check finds a crossing repeats it.
    waited = sorted(b - a for a, b in pairwise(counts))
    assert 1 <= waited[len(waited) // 2 if checked else -2] <= 3 + 2 * checked


def gradient_of(blocks):
    return System([PlacedBlocks(part) for part in blocks], 42, Memo()).gradient()[0]


def test_the_bending_gradient_is_that_of_its_energy():
    verts, faces = gt.ico_sphere(1, dtype=torch.float64)
    (level,) = levels.levels_of(verts, faces, 100)
    moved = twisted(verts, 1.0).requires_grad_()
    move, (first, second) = moved - verts, level.rings.edges.T
    joined = torch.zeros(42, 42, dtype=torch.float64)
    joined[first, second] = joined[second, first] = 1
    bending = move - joined @ move / joined.sum(1, keepdim=True)
    energy = bending.square().sum() + 0.03 * (move[first] - move[second]).square().sum()
    blocks = regularizers.Displacement(level).blocks(moved.detach(), None, torch.zeros(42), 3.0)
    torch.testing.assert_close(gradient_of(blocks), torch.autograd.grad(3 * energy / 2, moved)[0])


def test_the_arap_gradient_is_that_of_the_loss():
    verts, faces = gt.ico_sphere(1, dtype=torch.float64)
    (level,) = levels.levels_of(verts, faces, 100)
    moved = twisted(verts, 1.0).requires_grad_()
    (expected,) = torch.autograd.grad(gt.arap_loss(moved, verts, faces) * len(level.rings.edges) / 2, moved)
    torch.testing.assert_close(
        gradient_of(regularizers.Rigid(level).blocks(moved.detach(), None, None, 1.0)[:1]), expected
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"verts": torch.zeros(2, 12, 3)}, r"verts must have shape \(V, 3\)"),
        ({"verts": torch.full((12, 3), torch.nan)}, "verts must be finite"),
        ({"verts": torch.zeros(12, 3)}, "verts has no face with an area"),
        ({"target_verts": torch.full((12, 3), torch.inf)}, "target_verts must be finite"),
        ({"target_verts": torch.zeros(0, 3)}, "target_verts is empty"),
        ({"target_faces": torch.tensor([[0, 1, 12]])}, "target_faces must lie in"),
        ({"regularizer": "rigid"}, "regularizer must be one of"),
        ({"direction": "up"}, "direction must be one of"),
        ({"robust": None, "scale": 1.0}, "needs a robust weight"),
        ({"stiffness": -1.0}, "stiffness must be positive"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"landmarks": (torch.tensor([12]), torch.zeros(1, 3))}, "landmarks must name vertices"),
        ({"landmarks": (torch.tensor([1]), torch.zeros(2, 3))}, r"landmarks\[1\] must have shape"),
    ],
)
def test_bad_input(change, message):
    verts, faces = gt.ico_sphere()
    with pytest.raises(ValueError, match=message):
        gt.fit_mesh(**{"verts": verts, "faces": faces, "target_verts": verts, **change})
