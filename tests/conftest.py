import os
import time

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"

import pytest
import torch

import emulator
from geomtaichi_kernels.runtime import backend, cuda, process
from tests.support.devices import NO_GPU

process.cores = lambda: 1024  # So that tests can have more threads than cores.

PLACES = ["cpu", "cpu-gpu-shape", pytest.param("cuda", marks=[NO_GPU, pytest.mark.cuda])]
if emulator.running():
    PLACES = [pytest.param("emulated", marks=pytest.mark.emulated)]
    emulator.attach(os.environ["EMULATOR_ORDER"])


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case on every back end")
    parser.addoption(
        "--time-limit", type=float, help="skip the tests that have not begun after so many seconds"
    )


def pytest_runtest_setup(item, start=time.monotonic()):  # noqa: B008
    limit = item.config.getoption("--time-limit")
    if limit and time.monotonic() > start + limit:
        pytest.skip("out of time")


def repeats_another(item):
    place = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    stand_in = place in ("cpu-gpu-shape", "emulated")
    return item.get_closest_marker("exhaustive") or (stand_in and item.get_closest_marker("one_back_end"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=list(filter(repeats_another, items)))
        items[:] = [item for item in items if not repeats_another(item)]
    if config.getoption("--time-limit"):  # The many rows of the transform table would crowd out the rest.
        items.sort(key=lambda item: item.path.name == "test_transforms.py")
    for item in items:
        if item.get_closest_marker("emulated") and not emulator.running():
            item.add_marker(pytest.mark.skip("runs under `make check-cuda`"))


def pytest_sessionfinish():
    """Tell tools/check_cuda.py which kernels have run."""
    if "EMULATOR_KERNELS" in os.environ:
        with open(os.environ["EMULATOR_KERNELS"], "a") as log:
            ours = (key for key in cuda.compiled if key[0].__module__.startswith("geomtaichi_kernels"))
            log.write("".join(f"{kernel.__name__} {dtype}\n" for kernel, dtype, *_ in ours))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_races():
    """On the emulator, a conflict between threads fails the test, unless it is listed with its reason."""
    yield
    assert not emulator.races.take_unlisted()


@pytest.fixture
def monkeypatch(monkeypatch):
    """A replayed call would not see a changed threshold, so each change forgets the recorded ones."""

    def forget():
        backend.active(torch.device("cpu")).plans.clear()

    monkeypatch.setattr = lambda *arguments, change=monkeypatch.setattr: forget() or change(*arguments)
    yield monkeypatch
    forget()


@pytest.fixture
def on_cuda(device):
    """Whether kernels are compiled for CUDA, where each rounds in its own way."""
    return device.type == "cuda" or emulator.running()


@pytest.fixture(params=PLACES)
def device(request, monkeypatch):
    """Run a test on the CPU, on the CPU with the GPU's kernels, and on a GPU; or on emulated PTX.

    Tensors that the test makes are on that device by default.
    """
    if request.param == "cpu-gpu-shape":
        monkeypatch.setattr(backend, "cpu_variant", backend.NARROW)
    if request.param == "cuda":
        with torch.device("cuda"):
            yield torch.device("cuda", 0)
    else:
        yield torch.device("cpu")
