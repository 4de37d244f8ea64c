"""The earth mover's distance, against SciPy's exact assignment."""

import pytest
import torch

import geomtaichi as gt
from geomtaichi_kernels.runtime import launch
from geomtaichi_kernels.runtime.launch import launches
from geomtaichi_kernels.search import auction

assign = pytest.importorskip("scipy.optimize").linear_sum_assignment


def exact(x, y, squared):
    costs = (x.double()[:, None] - y.double()).norm(dim=-1).cpu() ** (1 + squared)
    return costs[assign(costs.numpy())].mean().item()


def check(x, y, squared=False, tolerance=0.01):
    distance, index, bound = gt.match_points(x, y, squared=squared, tolerance=tolerance)
    assert torch.equal(index.sort().values, torch.arange(len(x)))
    torch.testing.assert_close(
        distance.double(), (x.double() - y.double()[index]).norm(dim=-1) ** (1 + squared), rtol=1e-6, atol=0
    )
    best, mean, rounding = exact(x, y, squared), distance.double().mean(), 300 * torch.finfo(x.dtype).eps
    assert bound <= best * (1 + 8 * torch.finfo(x.dtype).eps) and best <= mean * (1 + rounding)
    assert mean <= bound * (1 + tolerance + rounding)


SCENES = {
    "random": lambda x, y: (x, y),
    "equal": lambda x, y: (x, x.flip(0)),
    "nearly equal": lambda x, y: (x, (x + 1e-4 * y).flip(0)),
    "x collapsed": lambda x, y: (0 * x, y),
    "y collapsed": lambda x, y: (x, 1e-30 * y),
    "both collapsed": lambda x, y: (0 * x, 0 * y + 1),
    "repeated": lambda x, y: (x.round(), y.round()),
    "far apart": lambda x, y: (x, y + 50),
    "an outlier": lambda x, y: (torch.cat([x[:1] + 1e3, x[1:]]), y),
    "far from the origin": lambda x, y: (x + 1e4, y + 1e4),
    "tiny": lambda x, y: (1e-15 * x, 1e-15 * y),
    "huge": lambda x, y: (1e15 * x, 1e15 * y),
    "a line": lambda x, y: (x[:, :1], y[:, :1]),
    "a plane": lambda x, y: (x[:, :2], y[:, :2]),
    "one point": lambda x, y: (x[:1], y[:1]),
    "two points": lambda x, y: (x[:2], y[:2]),
}


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("scene", SCENES)
def test_the_mean_is_proven_near_the_best(scene, squared):
    check(*SCENES[scene](torch.randn(300, 3), torch.randn(300, 3)), squared)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scene", ["random", "repeated"])
@pytest.mark.parametrize(("squared", "tolerance"), [(False, 0), (True, 1e-3)])
def test_on_each_back_end_down_to_rounding(scene, squared, tolerance, dtype, device):
    check(*SCENES[scene](*torch.randn(2, 37, 3, dtype=dtype)), squared, tolerance)


def test_ragged_batches_and_bad_values(device):
    x, y, lengths = torch.randn(4, 30, 3), torch.randn(30, 3), torch.tensor([30, 11, 0, 20])
    x[1, 11:], x[3, 5] = torch.nan, torch.inf
    found = gt.match_points(x.requires_grad_(), y, lengths=lengths)
    losses = gt.emd_loss(x, y, lengths=lengths, reduction="none")
    for item in 0, 1:
        alone = gt.match_points(x[item, : lengths[item]], y[: lengths[item]])
        assert torch.equal(found.index[item, : lengths[item]], alone.index)
        torch.testing.assert_close(losses[item], alone.distance.mean())
    assert (found.index[1, 11:] == -1).all() and found.distance[1, 11:].isinf().all()
    assert (found.index[2:] == -1).all() and losses[2] == 0 and losses[3].isnan()
    gradient = torch.autograd.grad(losses[:3].sum(), x)[0]
    assert gradient[0].all() and not gradient[1, 11:].any() and not gradient[2:].any()
    assert gt.emd_loss(x[:, :0], y[:0]) == 0


def test_short_launches_give_the_same_matching(monkeypatch):
    x, y = torch.randn(2, 200, 3)
    expected, before = gt.match_points(x, y).index, launches["auction_in_turn"]
    monkeypatch.setattr(auction, "SECOND", 200 * 50)
    assert torch.equal(gt.match_points(x, y).index, expected) and launches["auction_in_turn"] > before + 20


def test_bad_arguments_are_named():
    x = torch.randn(9, 3)
    with pytest.raises(ValueError, match=r"x has 9 and y has 5.*farthest_points"):
        gt.emd_loss(x, x[:5])
    with pytest.raises(ValueError, match="one to three coordinates"):
        gt.emd_loss(x.T, x.T)
    with pytest.raises(ValueError, match="tolerance must be at least 0"):
        gt.emd_loss(x, x, tolerance=-1)


def test_a_far_point_starts_no_price_war(monkeypatch):
    x, y = torch.rand(2, 300, 3)
    monkeypatch.setattr(auction, "SECOND", 300 * 1000)  # A launch then makes at most 1,000 bids.

    def launched():
        launch.launches.clear()
        gt.emd_loss(x, y, squared=True, tolerance=0)
        return launch.launches["auction_in_turn"]

    usual = launched()
    x[0] = 1e4
    assert 0 < launched() < 5 * usual
