import os

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"

import pytest
import torch

from geomtaichi_kernels.runtime import backend

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
# With a GPU, a process has to stay on one back end for the CPU's shape to be tested: see the Makefile.
PLACES = ["cpu", "cpu-gpu-shape", pytest.param("cuda", marks=[NO_GPU, pytest.mark.cuda])]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=PLACES)
def device(request, monkeypatch):
    """Run a test on the CPU, on the CPU with the GPU's shape of the kernels, and on a GPU.

    Tensors that the test makes are on that device by default.
    """
    if request.param == "cpu-gpu-shape":
        monkeypatch.setattr(backend, "forced_variant", backend.NARROW)
    if request.param == "cuda":
        with torch.device("cuda"):
            yield torch.device("cuda", 0)
    else:
        yield torch.device("cpu")
