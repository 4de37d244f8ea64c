"""No public call or solver mixes the host's tensors with the GPU's, which the emulator alone cannot see."""

import pytest
import torch

import geomtaichi as gt
from tests.support.calls import CALLS, scene, with_backward
from tests.support.two_devices import GPU, HOST, on_host, two_devices

pytestmark = pytest.mark.emulated
EITHER_DEFAULT = pytest.mark.parametrize("default", [HOST, GPU], ids=["host", "gpu"])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.numpy(),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
        lambda x: gt.point_distance(x.cpu(), x.cpu()),
    ],
)
def test_a_mistake_is_noticed(mistake):
    with two_devices(), pytest.raises(AssertionError):
        mistake(torch.ones(3, device=GPU))


@EITHER_DEFAULT
@pytest.mark.parametrize("name", CALLS)
def test_a_call(name, default):
    inputs = scene(GPU)
    with two_devices(default):
        assert not any(map(on_host, with_backward(name, *inputs)))


@EITHER_DEFAULT
@pytest.mark.parametrize("cloud", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"regularizer": "arap"},
        {"regularizer": "arap", "direction": "target_to_mesh"},
        {"direction": "mesh_to_target", "scale": 0.1},
    ],
    ids=str,
)
def test_a_fit(options, cloud, default):
    verts, faces = gt.ico_sphere(2)
    target = verts * verts.cos() + 0.1
    with two_devices(default):
        assert not on_host(
            gt.fit_mesh(verts, faces, target, None if cloud else faces, steps=2, **options).verts
        )


@EITHER_DEFAULT
@pytest.mark.parametrize("starts", [1, 8, "features"])
@pytest.mark.parametrize("flat", [False, True])
def test_a_registration(flat, starts, default):
    points = gt.sample_surface(*gt.samples.dolphin(), 600).points * torch.tensor([1, 1, 1 - flat])
    options = {"lock_rotation": "x", "lock_translation": "z", "initial": torch.eye(4), "similarity": True}
    with two_devices(default):
        for more in {}, options:
            assert not on_host(
                gt.register(points[:300] + 0.01, points[300:], starts=starts, steps=2, **more).points
            )


@EITHER_DEFAULT
def test_a_theseus_layer(default):
    costs = pytest.importorskip("tests.support.costs")
    with two_devices(GPU):
        made = costs.Scene()
        made.scan.requires_grad_()
        layer = costs.layer_of([*map(made.cost, costs.KINDS)], steps=1)
    with two_devices(default):
        solution = layer(None, {"backward_mode": "implicit"})[0]["verts"]
        assert not on_host(torch.autograd.grad(solution.sum(), made.scan)[0])


@EITHER_DEFAULT
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_files(tmp_path, dtype, default):
    verts, faces = gt.ico_sphere(0)
    with two_devices(default):
        gt.save_mesh(tmp_path / "mesh.ply", verts, faces)
        assert not any(map(on_host, gt.load_mesh(tmp_path / "mesh.ply", dtype=dtype, device=GPU)))
