"""Cost functions and a sparse solver for theseus, which has to be installed separately."""

import warnings

try:
    import theseus
except ImportError as error:
    raise ImportError(
        f"geomtaichi.theseus needs theseus, which could not be imported ({error}). It builds against "
        "the installed torch, so install it in two steps:\n"
        "  pip install setuptools wheel scipy torchlie torchkin semantic-version\n"
        "  THESEUS_FORCE_CUDA=0 pip install --no-deps --no-build-isolation theseus-ai"
    ) from error

_TESTED = ("0.2.3",)
if theseus.__version__ not in _TESTED:  # Before the imports below, which would be the first thing to break.
    warnings.warn(
        f"geomtaichi.theseus is tested with theseus {', '.join(_TESTED)} and relies on its internals, "
        f"but theseus {theseus.__version__} is installed",
        stacklevel=2,
    )

from geomtaichi.stored import publish  # noqa: E402
from geomtaichi.theseus.autodiff import ForwardAutoDiffCost  # noqa: E402
from geomtaichi.theseus.collisions import CollisionCost, SelfCollisionCost  # noqa: E402
from geomtaichi.theseus.costs import PointMeshCost  # noqa: E402
from geomtaichi.theseus.depth import DepthCost  # noqa: E402
from geomtaichi.theseus.element import ElementCost  # noqa: E402
from geomtaichi.theseus.model import MeshModel  # noqa: E402
from geomtaichi.theseus.pictures import ProjectionCost, SilhouetteCost  # noqa: E402
from geomtaichi.theseus.rigid import RigidCloudCost, RigidMeshCost  # noqa: E402
from geomtaichi.theseus.scan import ScanMeshCost  # noqa: E402
from geomtaichi.theseus.shape import ArapCost, LandmarkCost, LaplacianCost  # noqa: E402
from geomtaichi.theseus.solver import SparseSolver  # noqa: E402

__all__ = [
    "ArapCost", "CollisionCost", "DepthCost", "ElementCost", "ForwardAutoDiffCost", "LandmarkCost",
    "LaplacianCost", "MeshModel", "PointMeshCost", "ProjectionCost", "RigidCloudCost", "RigidMeshCost",
    "ScanMeshCost", "SelfCollisionCost", "SilhouetteCost", "SparseSolver",
]  # fmt: skip
publish(__name__, __all__)
