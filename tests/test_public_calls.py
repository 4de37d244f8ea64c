"""Every public function keeps to its inputs' device, and to ops that CUDA's deterministic mode allows."""

import inspect

import pytest
import torch

import geomtaichi as gt
from geomtaichi.compat.pytorch3d import loss, ops
from geomtaichi.compat.pytorch3d.structures import Meshes
from geomtaichi_kernels.runtime import backend
from tests.support.calls import CALLS, scene, with_backward
from tests.support.recording import recorded

FILES = {"load_mesh", "load_points", "save_mesh"}
each_call = pytest.mark.parametrize("name", CALLS)


def test_every_public_function_is_called():
    names = {n for m in (gt, ops, loss) for n in m.__all__ if inspect.isfunction(getattr(m, n))}
    assert names - FILES <= CALLS.keys()


@each_call
def test_no_tensor_is_made_on_the_default_device(name, device):
    inputs = scene(device)
    with torch.device("meta"):
        results = with_backward(name, *inputs)
    assert {result.device for result in results} == {device}


def test_files_and_samples_ignore_the_default_device(tmp_path):
    verts, faces = gt.ico_sphere(0)
    with torch.device("meta"):
        gt.save_mesh(tmp_path / "mesh.ply", verts, faces)
        loaded = gt.load_mesh(tmp_path / "mesh.ply", device="cpu")
        assert torch.equal(loaded.verts, verts) and torch.equal(loaded.faces, faces)
        assert torch.equal(gt.load_points(tmp_path / "mesh.ply", device="cpu"), verts)
        assert gt.load_points(tmp_path / "mesh.ply", dtype=torch.float16, device="cpu").dtype == torch.float16


@each_call
def test_deterministic_mode_would_refuse_no_op(name, device):
    inputs = scene(device)
    torch.use_deterministic_algorithms(True)
    try:
        with recorded() as recording:
            with_backward(name, *inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert recording.ops and not recording.refused


@each_call
def test_a_replay_on_new_values_has_the_bits_of_a_fresh_call(name):
    def call(seed):
        torch.manual_seed(seed)
        points, verts, faces = scene(torch.device("cpu"))
        return with_backward(name, points, verts + 0.01 * torch.randn_like(verts), faces)

    *_, replayed = map(call, range(3))
    backend.active(torch.device("cpu")).plans.clear()
    torch.testing.assert_close(replayed, call(2), rtol=0, atol=0, equal_nan=True)


def test_a_refused_op_is_noticed():
    with recorded() as recording:
        torch.ones(3).cumsum(0).median(0), torch.ones(3).long().cumsum(0)
    assert recording.refused == {"cumsum.default", "median.dim"}


def test_reprs_are_short_and_say_something():
    verts, faces = mesh = gt.ico_sphere(2)
    fit, pose = gt.fit_mesh(*mesh, 2 * verts, faces, steps=3), gt.register(verts, *mesh)
    for thing in mesh, fit, pose, gt.MeshTopology(faces, 162), Meshes([verts], [faces]):
        assert "162" in repr(thing) and len(repr(thing)) < 600
