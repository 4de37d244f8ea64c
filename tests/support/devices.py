"""What this machine has."""

import pytest
import torch

from geomtaichi_kernels.runtime import process

USABLE_CORES = process.cores
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
