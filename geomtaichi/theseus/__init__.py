"""Cost functions for theseus, which has to be installed separately."""

try:
    import theseus  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"geomtaichi.theseus needs theseus, which could not be imported ({error}). It builds against "
        "the installed torch, so install it in two steps:\n"
        "  pip install setuptools wheel scipy torchlie torchkin semantic-version\n"
        "  THESEUS_FORCE_CUDA=0 pip install --no-deps --no-build-isolation theseus-ai"
    ) from error

import sys

from geomtaichi.naming import publish
from geomtaichi.theseus.autodiff import ForwardAutoDiffCost
from geomtaichi.theseus.costs import PointMeshCost, RigidCloudCost, RigidMeshCost

__all__ = ["ForwardAutoDiffCost", "PointMeshCost", "RigidCloudCost", "RigidMeshCost"]
publish(__name__, __all__)

# Pickles of format 1 name these modules.
sys.modules[f"{__name__}._autodiff"] = sys.modules[f"{__name__}._costs"] = sys.modules[__name__]
