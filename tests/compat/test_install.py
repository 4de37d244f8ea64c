"""`install`. test_pytorch3d.py compares the adapters with recorded values."""

import importlib
import json
import os
import runpy
import sys
import types

import pytest
import torch
from torch.testing import assert_close

from geomtaichi.autograd.functions import terms
from geomtaichi.compat.pytorch3d import _C, install
from tests.support import DATA


@pytest.fixture
def forgotten():
    """Whatever of pytorch3d a test imports is forgotten afterwards."""
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "pytorch3d"]:
        del sys.modules[name]


def test_every_way_of_importing_gets_ours(tmp_path, monkeypatch, forgotten):
    (tmp_path / "pytorch3d").mkdir()
    (tmp_path / "pytorch3d" / "__init__.py").touch()
    (tmp_path / "pytorch3d" / "user.py").write_text("from pytorch3d import _C\nimport pytorch3d._C")
    monkeypatch.syspath_prepend(tmp_path)
    assert "pytorch3d._C" not in sys.modules
    install(), install()
    user = importlib.import_module("pytorch3d.user")
    assert user._C is user.pytorch3d._C is _C


def test_it_refuses_after_the_real_extension(forgotten):
    real = sys.modules["pytorch3d._C"] = types.ModuleType("pytorch3d._C")
    with pytest.raises(RuntimeError, match="already imported its own extension"):
        install()
    assert sys.modules["pytorch3d._C"] is real


@pytest.mark.parametrize("name", ["rasterize_points", "PulsarRenderer", "points_to_volumes_forward"])
def test_what_is_not_supplied_raises_by_name_when_called(name):
    function = getattr(_C, name)
    with pytest.raises(NotImplementedError, match=f"_C.{name};"):
        function(1, 2)


def rasterized(soup, size=(12, 9), blur=0.0, layers=3, options=(False, False)):
    first, count = torch.tensor([0]), torch.tensor([len(soup)])
    return _C.rasterize_meshes(
        soup, first, count, torch.full((len(soup),), -1), size, blur, layers, 0, 0, *options, False
    )


def test_a_tiny_face_is_drawn_and_no_pixel_slips_through_a_diagonal(device):
    tiny = torch.tensor([[[-1e-5, -1e-5, 1], [2e-5, -1e-5, 1], [-1e-5, 2e-5, 1]]])
    assert_close(rasterized(tiny, (1, 1), layers=1)[2].flatten(), torch.full((3,), 1 / 3))
    square = torch.tensor([[-1.0, -1, 1], [1, -1, 1], [1, 1, 1], [-1, 1, 1]])[
        torch.tensor([[0, 1, 2], [0, 2, 3]])
    ]
    assert (rasterized(square, (8, 8))[0][..., 0] >= 0).all()


@pytest.mark.parametrize("options", [(False, False), (False, True), (True, False), (True, True)])
def test_layers_and_their_gradients_against_every_face_at_every_pixel(device, options, monkeypatch):
    soup = (
        torch.rand(40, 1, 3, dtype=torch.float64) * 2 - 1 + 0.3 * torch.randn(40, 3, 3, dtype=torch.float64)
    )
    soup[..., 2] = 3 + 0.3 * soup[..., 2]
    face, *values = rasterized(soup, blur=0.02, options=options)
    pulls = [torch.randn_like(x) for x in values]
    gradient = _C.rasterize_meshes_backward(soup, face, *pulls, *options)

    monkeypatch.setattr(terms, "reaches", lambda tensor: False)  # The twin in torch.
    leaf, shape = soup.clone().requires_grad_(), (1, 12, 9, 40)
    places = torch.arange(12 * 9 * 40)
    every = [x.unflatten(0, shape) for x in _C.pictures._values(leaf, places % 40, places, shape, *options)]
    depth, order = every[0].where((every[2] < 0.02) & (every[0] > 0), torch.inf).sort(-1)
    order, seen = order[..., :3], depth[..., :3].isfinite()
    expected = [x.take_along_dim(order.view(*order.shape, *[1] * (x.ndim - 4)), 3) for x in every]
    expected = [x.where(seen.view(*seen.shape, *[1] * (x.ndim - 4)), -1) for x in expected]
    assert torch.equal(face, order.where(seen, -1)) and seen[..., 2].sum() > 10
    assert_close((values, gradient), (expected, torch.autograd.grad(expected, leaf, pulls)[0]))


@pytest.mark.parametrize("options", [(False, False), (False, True), (True, False), (True, True)])
def test_layers_to_second_order_against_finite_differences(options):
    soup = torch.randn(3, 3, 3, dtype=torch.float64)
    soup[..., 2] = 3 + 0.3 * soup[..., 2]
    face = rasterized(soup, (3, 4), blur=0.1, options=options)[0]
    places = _C.pictures._filled(face)

    def values(x):
        return _C.pictures._values(x, face.flatten()[places], places, face.shape, *options)

    assert len(places) > 3
    assert torch.autograd.gradcheck(values, soup.requires_grad_(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(values, soup)


def test_indices_on_another_device_are_refused():
    with pytest.raises(ValueError, match="first_idxs is on meta"):
        _C.packed_to_padded(torch.ones(3, 1), torch.tensor([0], device="meta"), 3)


def test_a_mesh_that_is_not_finite_gives_nan_and_one_without_faces_nothing():
    soup = torch.tensor([[[-1.0, -1, 1], [1, -1, 1], [torch.nan, 1, 1]]])
    assert rasterized(soup)[1].isnan().all()
    assert all((x == -1).all() for x in rasterized(soup[:0]))


def test_the_gradient_of_normals_against_finite_differences():
    """pytorch3d's own is wrong in z at each face's second corner, so it is not recorded."""
    (verts, pull, step), face = torch.randn(3, 3, 3, dtype=torch.float64), torch.tensor([[0, 1, 2]])
    ahead, behind = (_C.face_areas_normals_forward(verts + h * step, face)[1] for h in (1e-6, -1e-6))
    gradient = _C.face_areas_normals_backward(verts.new_zeros(1), pull[:1], verts, face)
    assert_close((gradient * step).sum(), ((ahead - behind) * pull[:1]).sum() / 2e-6)


def test_face_attributes_are_interpolated(device):
    face, weights, values = torch.tensor([2, -1, 0, 2]), torch.rand(4, 3), torch.randn(3, 3, 5)
    expected, pull = torch.func.vjp(
        lambda w, x: (w[..., None] * x[face]).sum(1) * (face >= 0)[:, None], weights, values
    )
    assert_close(_C.interp_face_attrs_forward(face, weights, values), expected)
    assert_close(_C.interp_face_attrs_backward(face, weights, values, expected), pull(expected))


@pytest.mark.skipif("PYTORCH3D" not in os.environ, reason="runs under `make check-pytorch3d`")
def test_pytorch3d_itself_gives_the_values_of_its_own_extension(monkeypatch, forgotten):
    monkeypatch.syspath_prepend(os.environ["PYTORCH3D"])
    install()
    recorded = json.loads((DATA / "pytorch3d.json").read_text())
    calls = dict(runpy.run_path(str(DATA / "pytorch3d_calls.py"))["calls"]("pytorch3d"))
    assert calls.keys() == recorded.keys() - {"version"}
    for name, call in calls.items():
        for got, (shape, values) in zip(call(), recorded[name], strict=True):
            assert_close(
                got,
                torch.tensor(values).reshape(shape),
                rtol=1e-4,
                atol=2e-5,
                check_dtype=False,
                msg=lambda text, name=name: f"{name}: {text}",
            )
