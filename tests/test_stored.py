"""What each release stored opens and gives that release's results, and new pickles hold nothing private."""

import io
import json
import pickle
import pickletools
import subprocess
import sys
from functools import cache

import pytest
import torch

import geomtaichi as gt
from geomtaichi import stored
from tests.support import DATA, ROOT, releases

FOLDER = DATA / "stored"
VALUES = {
    (path.parent.name, name): values
    for path in sorted(FOLDER.glob("*/values.json"))
    for name, values in json.loads(path.read_text()).items()
}
NEWEST = max(version for version, _ in VALUES)
NAMES = [name for version, name in VALUES if version == NEWEST]
# No release has stored these yet.
NAMES += ["Camera", "Fragments", "MeshOptimizer", "ProjectionCost", "SilhouetteCost", "Untangled"]
LAYER = "geomtaichi.compat.pytorch3d"
PUBLIC = {"geomtaichi", "geomtaichi.samples", "geomtaichi.theseus"}
PUBLIC |= {f"{LAYER}.{part}" for part in ("io", "ops", "structures")}
pytestmark = pytest.mark.filterwarnings("ignore:Computing the robust cost error")


def needs_theseus(name):
    return name not in releases.RESULTS | releases.OBJECTS


def opened(version, name, **options):
    if needs_theseus(name):
        pytest.importorskip("theseus")
    return torch.load(FOLDER / version / f"{name}.pt", **{"weights_only": False, **options})


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return io.BytesIO(file.getvalue())


@cache
def makers():
    pytest.importorskip("theseus")
    return releases.RESULTS | releases.OBJECTS | releases.for_theseus()


def assert_values(got, expected, tolerance):
    if isinstance(expected, dict):  # A named tuple may gain fields, but only at its end.
        assert [key for key in got if key in expected] == list(expected)
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_values(*pair, tolerance)
    elif isinstance(expected, float):
        assert got == pytest.approx(expected, abs=tolerance, nan_ok=True)
    else:
        assert got == expected


def tolerance_for(name):
    """Results are read. The rest is computed again in float32, perhaps by another processor."""
    solved = name.startswith(("TheseusLayer", "Objective", "Solver"))
    return 0 if name in releases.RESULTS else 2e-5 if solved else 2e-6


@pytest.mark.parametrize(("version", "name"), VALUES)
def test_what_a_release_stored_gives_its_results(version, name):
    expected = VALUES[version, name]
    if (version, name) in (("2", "CollisionCost"), ("2", "SelfCollisionCost")):
        expected = VALUES["3", name]  # Version 3 corrected their errors, and recorded the same scene.
    thing = opened(version, name)
    assert type(thing).__name__ == name.partition("-")[0]
    again = torch.load(saved(thing), weights_only=False)
    for each in thing, again:
        assert_values(releases.values(each), expected, tolerance_for(name))


def paths_in(thing):
    codes = pickletools.genops(pickle.dumps(thing, 2))
    return {text for code, text, _ in codes if code.name == "GLOBAL" and text.startswith("geomtaichi")}


def assert_public(thing):
    for module, name in map(str.split, paths_in(thing)):
        assert module in PUBLIC and name in {*sys.modules[module].__all__, "KNN", "Faces", "Properties"}


@pytest.mark.parametrize(("version", "name"), VALUES)
def test_an_old_pickle_is_stored_again_under_public_paths(version, name):
    assert_public(opened(version, name))


@pytest.mark.parametrize("name", NAMES)
def test_a_new_pickle_names_only_public_paths_and_gives_the_same_results(name):
    thing = releases.made(name, makers())
    assert_public(thing)
    again = pickle.loads(pickle.dumps(thing))
    assert_values(releases.values(again), releases.values(thing), tolerance_for(name))
    assert_public(thing)


@pytest.mark.parametrize(
    "name", [x for x in NAMES if (x not in releases.RESULTS and "Cost" in x) or "Index" in x]
)
def test_use_leaves_nothing_in_a_pickle(name):
    thing = releases.made(name, makers())
    before = len(saved(thing).getvalue())
    releases.values(thing)
    assert len(saved(thing).getvalue()) == before


def test_a_topology_stores_only_its_faces():
    topology = gt.MeshTopology(gt.ico_sphere(3).faces, 642)
    assert list(topology.state_dict()) == ["faces"]
    assert len(pickle.dumps(topology)) < 1.05 * topology.faces.nbytes


def test_every_public_class_is_recorded():
    pytest.importorskip("theseus")
    modules = gt, gt.samples, gt.theseus, gt.compat.pytorch3d.ops, gt.compat.pytorch3d.structures
    classes = {name for m in modules for name in m.__all__ if isinstance(getattr(m, name), type)}
    # Those two are parts of a fit and of a layer.
    assert classes - {name.partition("-")[0] for name in makers()} == {"Status", "SparseSolver"}


@pytest.mark.parametrize(("version", "name"), [key for key in VALUES if key[1] in releases.RESULTS])
def test_results_open_with_a_plain_load(version, name):
    thing = opened(version, name, weights_only=True)
    for each in thing, torch.load(saved(thing), weights_only=True):
        assert_values(releases.values(each), VALUES[version, name], 0)


@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_an_old_result_gains_its_status(version):
    status = gt.Status
    poses = [status.CONVERGED, status.UNCONSTRAINED, status.LOW_OVERLAP, status.POOR_FIT]
    batch = opened(version, "Registration-batch")
    if version == "1":  # It gave no reasons.
        poses = [status.CONVERGED if flag else status.UNKNOWN for flag in batch.converged]
    assert batch.status.tolist() == poses
    fits = [opened(version, f"MeshFit{kind}").status for kind in ("", "-rough", "-stopped")]
    assert fits == [status.CONVERGED, status.POOR_FIT, status.STOPPED]


@pytest.mark.parametrize("version", ["2", "3"])
def test_a_frozen_index_opens_frozen(version):
    index = opened(version, "MeshIndex-frozen")
    index.verts.zero_()
    assert_values(releases.values(index), VALUES[version, "MeshIndex-frozen"], 2e-6)


def test_a_later_format_is_refused_by_name(monkeypatch):
    index = gt.PointIndex(torch.zeros(3, 3))
    with monkeypatch.context() as patch:
        patch.setattr(stored, "VERSION", stored.VERSION + 1)
        data = pickle.dumps(index)
    with pytest.raises(ValueError, match="upgrade geomtaichi"):
        pickle.loads(data)


def test_a_stored_layer_is_still_sparse():
    pytest.importorskip("theseus")
    for layer in (
        opened("2", "TheseusLayer-mesh-solved"),
        pickle.loads(pickle.dumps(opened("3", "TheseusLayer-mesh-solved"))),
    ):
        layer()
        terms = layer.optimizer.linear_solver.linearization.terms
        assert not any(isinstance(part, torch.Tensor) for term in terms for part in term.blocks.derivatives)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["1/Meshes.pt", "1/RigidMeshCost.pt", "2/TheseusLayer-mesh-solved.pt"])
def test_a_process_that_has_imported_nothing_opens_it(file):
    script = f"import torch; torch.load({str(FOLDER / file)!r}, weights_only=False)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
