"""`register` on what scanners give: the benchmark's scenes, its verdicts, and its options."""

import importlib.util
import sys
from itertools import islice

import pytest
import torch
from torch.testing import assert_close

import geomtaichi as gt
from geomtaichi.registration import solver
from geomtaichi.registration.poses import join
from tests.support import ROOT

spec = importlib.util.spec_from_file_location("scan_scenes", ROOT / "benchmarks/scan_scenes.py")
sys.modules["scan_scenes"] = scan_scenes = importlib.util.module_from_spec(spec)
spec.loader.exec_module(scan_scenes)
apply, pose = scan_scenes.apply, scan_scenes.pose

KINDS = [
    "overlap 20%", "overlap 50%", "heavy noise", "clutter", "scan to mesh, clutter", "repeated points",
    "far strays", "dominant floor", "lidar rings", "markers", "wire", "flat outline",
]  # fmt: skip


@pytest.fixture(scope="module")
def scenes():
    return {scene.kind: scene for scene in scan_scenes.scenes(1, 1)}


def run(scene, away, **options):
    """The result, and how far it leaves the scan from its place."""
    result = gt.register(apply(away, scene.scan), *scene.target, **options)
    return result, (apply(result.transform @ away, scene.checked) - scene.checked).norm(dim=1).mean()


def rock_samples(count=1500):
    mesh = scan_scenes.rock()
    return mesh, gt.sample_surface(*mesh, count).points


@pytest.mark.parametrize(("degrees", "shift", "starts"), [(0, 0, 1), (8, 0.04, 1), (140, 2, "features")])
@pytest.mark.parametrize("kind", KINDS)
def test_the_pose_is_kept_or_found(scenes, kind, degrees, shift, starts):
    result, off = run(scenes[kind], pose(degrees, shift), starts=starts)
    assert off < scenes[kind].limit and result.converged and result.status == gt.Status.CONVERGED


@pytest.mark.parametrize("scale", [None, 0.002, 0.5])
@pytest.mark.parametrize("kind", ["overlap 30%", "dominant floor", "markers", "another shape"])
def test_at_any_scale_the_verdict_tells_a_right_pose_from_a_wrong_one(scenes, kind, scale):
    for away in pose(150, 0.2), pose(3, 0.01):
        result, off = run(scenes[kind], away, scale=scale)
        assert result.converged == (result.status == gt.Status.CONVERGED) == (off < scenes[kind].limit)
    # So wide a scale gives weight to the points that a small overlap leaves without a partner.
    assert result.converged or kind == "another shape" or (kind, scale) == ("overlap 30%", 0.5)


def test_a_given_scale_holds_a_small_overlap(scenes):
    result, off = run(scenes["overlap 20%"], torch.eye(4), scale=0.02)
    assert off < 0.005 and result.converged and 0.15 < result.inliers.float().mean() < 0.3


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("shape", ["plane", "pipe", "corner", "line", "ball"])
def test_what_can_slide_stays_and_says_so(shape, noise):
    def sample():
        u, v = 2 * torch.rand(2, 2000) - 1
        ring = (1 - u**2).sqrt() if shape == "ball" else 0.4 * (shape == "pipe")
        flat = {"plane": (v, 0 * v), "corner": (v.clamp(min=0), v.clamp(max=0))}
        across = flat.get(shape, (ring * (3 * v).cos(), ring * (3 * v).sin()))
        return torch.stack([u, *across], -1) + noise * torch.randn(2000, 3)

    scan = sample()
    result = gt.register(scan, sample())
    assert not result.converged and result.status == gt.Status.UNCONSTRAINED
    assert (result.points - scan).norm(dim=1).mean() < 0.005


def test_a_room_turned_half_way_round_is_turned_back_or_noticed(scenes):
    result, off = run(scenes["lidar rings"], pose(180, 0, torch.eye(3)[2]))
    assert result.status == (
        gt.Status.CONVERGED if off < scenes["lidar rings"].limit else gt.Status.AMBIGUOUS
    )


@pytest.mark.parametrize("starts", ["features", 24])
def test_a_planar_scan_is_not_turned_over_to_match_its_mirror_image(starts):
    waves = scan_scenes.curve(flat=True)
    scan, target = (scan_scenes.on_curve(waves, 500, 0.002) for _ in range(2))
    mirrored = gt.register(scan * torch.tensor([1, -1, 1]), target, starts=starts)
    assert mirrored.transform[2, 2] > 0 and not mirrored.converged


def test_a_few_points_do_not_converge_on_an_unrelated_sparse_cloud():
    assert not gt.register(torch.randn(30, 15, 3), torch.randn(30, 200, 3)).converged.any()


def test_repeats_and_far_points_change_nothing():
    mesh, scan = rock_samples()
    scan = apply(pose(10, 0.05), scan + 0.002 * torch.randn_like(scan))
    plain = gt.register(scan, *mesh)
    repeated = gt.register(torch.cat([scan, scan[:1].expand(5000, 3), scan[:700]]), *mesh)
    assert_close((repeated.transform, repeated.error), (plain.transform, plain.error))
    assert torch.equal(repeated.inliers[-700:], plain.inliers[:700])
    strayed = gt.register(torch.cat([scan, 1e20 * torch.randn(5, 3)]), *mesh)
    assert strayed.converged and (strayed.points[:-5] - plain.points).abs().max() < 1e-3


@pytest.mark.parametrize("size", [1, 25.4])
def test_a_rounded_initial_is_made_rigid(size):
    (mesh, scan), truth = rock_samples(), pose(70, 1)
    truth[:3, :3] *= size
    result = gt.register(apply(truth.inverse(), scan), *mesh, initial=truth.round(decimals=3))
    stretch = torch.linalg.svdvals(result.transform[:3, :3].double()) / size
    assert result.converged and stretch.std() < 1e-6 and abs(stretch[0] - 1) < (1e-6 if size == 1 else 1e-4)


@pytest.mark.parametrize("kind", [gt.MeshIndex, gt.PointIndex])
def test_an_index_is_prepared_once_and_followed(kind, monkeypatch):
    (mesh, points), made, make = rock_samples(6000), [], solver.UnitShape
    monkeypatch.setattr(
        solver, "UnitShape", lambda *given, **more: made.append(given[0]) or make(*given, **more)
    )
    target, scan = tuple(mesh) if kind is gt.MeshIndex else (points,), apply(pose(5, 0.02), points[:999])
    index, plain = kind(*target), gt.register(scan, *target)
    assert all(torch.equal(gt.register(scan, index).transform, plain.transform) for _ in range(3))
    assert made.count("verts") == 2
    target[0].numpy()[:] += 0.03  # No version counter sees this.
    assert_close(gt.register(scan, index).points, plain.points + 0.03, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="its own faces"):
        gt.register(scan, index, mesh.faces)


@pytest.mark.parametrize(("degrees", "starts"), [(15, 1), (170, 12), (170, "features")])
def test_a_levelled_scanner(degrees, starts):
    (mesh, points), truth = rock_samples(), pose(degrees, 0, torch.eye(3)[2])
    truth[:3, 3], initial = torch.tensor([0.1, -0.05, 0.5]), torch.eye(4)
    initial[2, 3], options = 0.5, {"lock_rotation": "xy", "lock_translation": "z", "starts": starts}
    result = gt.register(apply(truth.inverse(), points), *mesh, initial=initial, **options)
    assert result.converged and (result.transform - truth).abs().max() < 1e-5


@pytest.mark.parametrize("axes", ["x", "yz", "xyz"])
def test_locks_hold_against_the_data(axes):
    mesh, points = rock_samples()
    scan, locked = apply(pose(10, 0.1), points), ["xyz".index(axis) for axis in axes]
    transform = gt.register(scan, *mesh, lock_rotation=axes, lock_translation=axes).transform
    turn = (transform - transform.T)[[2, 0, 1], [1, 2, 0]]
    assert max(turn[locked].abs().max(), transform[locked, 3].abs().max()) < 1e-6
    assert axes == "xyz" or turn.norm() > 0.01


def test_locks_pin_a_floor():
    scan, target = (torch.rand(2000, 3) * torch.tensor([1, 1, 0.001]) for _ in range(2))
    result = gt.register(scan + torch.tensor([0, 0, 0.05]), target, lock_rotation="z", lock_translation="xy")
    assert result.converged and (result.points - scan).abs().max() < 2e-4


def test_features_in_a_batch_and_with_a_scaling(device):
    (mesh, points), moves = rock_samples(4000), torch.stack([pose(100, 3), pose(170, 3)])
    scans = torch.stack([40 * apply(move, points) for move in moves])
    result = gt.register(scans, gt.sample_surface(*mesh, 6000).points, starts="features", similarity=True)
    assert result.converged.all() and (result.points - points).norm(dim=-1).max() < 0.005


def test_the_status_goes_with_each_item_of_a_batch():
    mesh, points = rock_samples()
    result = gt.register(torch.stack([points, torch.rand_like(points)]), *mesh)
    assert result.converged.tolist() == (result.status == gt.Status.CONVERGED).tolist() == [True, False]
    first, second = (gt.Registration(*(part[item].clone() for part in result)) for item in range(2))
    assert first.message == "converged" and result.message == f"item 1: {second.message}"
    assert not result.transform[:, 3].signbit().any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"starts": "fpfh"}, "starts must be a number"),
        ({"lock_rotation": "w"}, "lock_rotation must name axes"),
        ({"initial": torch.diag(torch.tensor([1, 1.1, 1, 1]))}, "initial must be a rotation"),
        ({"initial": torch.full((4, 4), torch.nan)}, "initial must be a rotation"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        gt.register(torch.randn(9, 3), torch.randn(9, 3), **options)


# The seed, rounds and number of a scene, and a wrong pose in which it fits.
WRONG = {
    "corners that touch": (
        2,
        2,
        16,
        [[0.593, -0.035, 0.805, 0.01], [-0.76, -0.355, 0.544, -0.516], [0.267, -0.934, -0.237, 0.057]],
    ),
    "faces of a block": (
        5,
        8,
        24,
        [[-0.606, 0.121, -0.786, -0.627], [0.123, -0.962, -0.243, -0.052], [-0.786, -0.244, 0.568, -0.322]],
    ),
    "a turned room": (5, 8, 58, [[0.0, -1.0, -0.0, -0.0], [1.0, 0.0, -0.0, 0.0], [0.0, -0.0, 1.0, 0.0]]),
    "another turned room": (
        5,
        8,
        106,
        [[1.0, 0.0, -0.0, -0.0], [0.0, -0.0, 1.0, -0.524], [0.0, -1.0, -0.0, 0.524]],
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_pose_that_fits_is_replaced_or_ambiguous(name, monkeypatch):
    """The search is held at that pose, so the verdict is tested however good the search is."""
    seed, rounds, number, wrong = WRONG[name]
    scene, search = next(islice(scan_scenes.scenes(seed, rounds), number, None)), solver.search

    def in_place(problem, initial, starts, steps):
        ours, theirs = problem.scan.frame, problem.target.frame
        here = join(torch.eye(3).double() * ours.radius / theirs.radius, theirs.enter(ours.center))
        return search(problem, here[None], 1, steps)

    monkeypatch.setattr(solver, "search", in_place)
    result, off = run(scene, torch.tensor([*wrong, [0, 0, 0, 1]]), initial=pose(120, 1.0))
    assert off < scene.limit or result.status == gt.Status.AMBIGUOUS


@pytest.mark.parametrize(("degrees", "shift", "starts"), [(10, 0.05, 1), (120, 1.0, "features")])
def test_a_small_object_on_a_noisy_floor_is_found(degrees, shift, starts):
    scene = next(islice(scan_scenes.scenes(8, 4), 57, None))
    torch.manual_seed(57)
    assert scene.kind == "dominant floor" and run(scene, pose(degrees, shift), starts=starts)[1] < scene.limit


@pytest.mark.parametrize("number", range(4))
def test_a_near_symmetry_is_seen_through_even_from_a_guess(number):
    scene = list(scan_scenes.lookalikes(5, 4))[3 * number + 2]
    turn = pose(360 / (2, 2, 3, 4)[number], 0, torch.eye(3)[2])
    result, off = run(scene, turn, initial=torch.eye(4))
    assert scene.kind == "near symmetry" and off < scene.limit and result.converged


def test_a_view_of_a_bracket_never_converges_in_a_wrong_place():
    scenes = list(scan_scenes.lookalikes(6, 6))[::3]
    found = [run(scene, pose(120, 1.0), starts="features") for scene in scenes]
    right = [bool(off < scene.limit) for scene, (_, off) in zip(scenes, found)]
    assert sum(right) >= 5 and all(ok or not result.converged for ok, (result, _) in zip(right, found))
