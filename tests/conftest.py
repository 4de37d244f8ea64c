import os

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
