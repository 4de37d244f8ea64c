"""What pickles and checkpoints hold, and every migration from an earlier version of that.

Version 1 is commit dde128a, 2 is ec9d794, 3 is 0e563cf, and 4 is release 0.2.0. From version 4 on, a pickle
names only public paths and holds no cache, so nothing here grows when code moves.
"""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from geomtaichi.status import Status

VERSION = 4

State = dict[str, Any]

_ROOT, _THESEUS, _LAYER = "geomtaichi", "geomtaichi.theseus", "geomtaichi.compat.pytorch3d"

# For each public module, the private paths that versions 1 to 3 stored. A name that the public module does
# not export was a cache or a part, and opens as a `Remnant`.
_OLD_PATHS = {
    _ROOT: {
        # Version 1
        "geomtaichi.fitting.nonrigid": "FitStep MeshFit",
        "geomtaichi.fitting.rigid": "Registration",
        "geomtaichi.index": "MeshIndex PointIndex",
        "geomtaichi.losses.penalty": "Penalty",
        "geomtaichi.mesh.topology": "MeshTopology",
        "geomtaichi.ops.faces": "ClosestPoint",
        "geomtaichi.ops.jacobian": "DistanceJacobian",
        "geomtaichi.ops.neighbors": "Neighbors",
        "geomtaichi.sampling": "SurfaceSamples",
        "geomtaichi.shapes": "Mesh",
        # Version 2
        "geomtaichi.blocks.memo": "Memo",
        "geomtaichi.blocks.residuals": "Blocks Slopes",
        "geomtaichi.blocks.sparse": "Layout Sparse",
        "geomtaichi.blocks.system": "System Term",
        # Versions 2 and 3
        "geomtaichi_kernels.runtime.backend": "Variant",
        "geomtaichi_kernels.sparse.matrix": "Matrix Pattern",
        "geomtaichi_kernels.sparse.solve": "Levels",
        # Version 3
        "geomtaichi.solve.border": "Bordered _Dense",
        "geomtaichi.solve.memo": "Memo",
        "geomtaichi.solve.residuals": "Blocks Factored SparseJacobian",
        "geomtaichi.solve.sparse": "Layout Linked Sparse",
        "geomtaichi.solve.system": "System Term",
    },
    _THESEUS: {
        # Version 1
        f"{_THESEUS}._autodiff": "ForwardAutoDiffCost _forward_mode _reverse_twice",
        f"{_THESEUS}._costs": "PointMeshCost RigidCloudCost RigidMeshCost",
        # Versions 2 and 3
        f"{_THESEUS}.autodiff": "_forward_mode _reverse_twice",
        f"{_THESEUS}.base": "BlockJacobians",
        f"{_THESEUS}.hooks": "_robust_blocks _update",
        f"{_THESEUS}.linearization": "BlockLinearization",
    },
    f"{_LAYER}.ops": {f"{_LAYER}.ops.knn": "KNN"},  # Version 1
    f"{_LAYER}.structures": {
        # Version 1
        f"{_LAYER}.structures.meshes": "Meshes",
        f"{_LAYER}.structures.pointclouds": "Pointclouds",
        f"{_LAYER}.structures.ragged": "Ragged",
        # Versions 2 and 3
        f"{_LAYER}.structures": "Ragged",
    },
}
# Versions 2 and 3 set these functions on theseus's objects, in place of the methods that they now open as.
_OLD_METHODS = {
    "_robust_blocks": ("RobustCostFunction", "weighted_jacobians_error"),
    "_update": ("Objective", "update_vectorization_if_needed"),
}


class Remnant:
    """An object of a class that is gone. It keeps its attributes, for a migration to read."""

    def __new__(cls, *fields: Any) -> "Remnant":
        return super().__new__(cls)

    def __init__(self, *fields: Any) -> None:
        raise TypeError("this class is gone; its name only lets old pickles open")  # They skip `__init__`.


def publish(module: str, names: Iterable[str]) -> None:
    """Make `module` the path under which these classes of it are stored, and open their earlier paths.

    Named tuples and enums only hold data, so a plain `torch.load` may make them.
    """
    values = {name: getattr(sys.modules[module], name) for name in names}
    classes = {name: value for name, value in values.items() if isinstance(value, type)}
    plain = {name: kind for name, kind in classes.items() if issubclass(kind, tuple | int)}
    for name, kind in classes.items():
        kind.__module__ = module
        if name in _ADDED_FIELDS:
            _complete_old_tuples(kind, _ADDED_FIELDS[name])
    torch.serialization.add_safe_globals([*plain.values()])
    for path, old in _OLD_PATHS.get(module, {}).items():
        vars(_module(path))["__getattr__"] = functools.partial(_old_name, path, old.split(), classes)
        torch.serialization.add_safe_globals([(plain[x], f"{path}.{x}") for x in old.split() if x in plain])


def _module(path: str) -> types.ModuleType:
    """The module, or an empty one in its place if it is gone."""
    parent = _module(path.rpartition(".")[0]) if "." in path else None
    if path in sys.modules or (hasattr(parent, "__path__") and importlib.util.find_spec(path)):
        return importlib.import_module(path)
    return sys.modules.setdefault(path, types.ModuleType(path))


def _old_name(path: str, old: list[str], classes: dict[str, type], name: str) -> Any:
    if name not in old:
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    if name in _OLD_METHODS:
        return functools.reduce(getattr, _OLD_METHODS[name], sys.modules["theseus"])
    return classes.get(name, Remnant)


def stamped(state: State) -> State:
    """What `__getstate__` returns."""
    return {**state, "format_version": VERSION}


def upgraded(thing: object, state: State) -> State:
    """The `state` that `__setstate__` got, as this version would have stored it."""
    state = dict(state)
    version = state.pop("format_version", None)
    if version is None:
        for kind in type(thing).__mro__:
            if kind.__module__.startswith(_ROOT) and kind.__name__ in _MIGRATIONS:
                _MIGRATIONS[kind.__name__](state)
    elif version > VERSION:
        raise ValueError(
            f"this {type(thing).__name__} was stored in format {version}; upgrade geomtaichi to open it"
        )
    return state


# Results. Version 4 gave three named tuples a further field, which is made from the others.

_POSE_FAULTS = {  # In the order in which version 3 numbered them, with words from version 2's messages.
    Status.UNKNOWN: "did not converge",
    Status.LOW_OVERLAP: "only",
    Status.POOR_FIT: "the gaps",
    Status.UNCONSTRAINED: "could slide",
    Status.UNSUPPORTED: "would pin",
    Status.STILL_MOVING: "still moving",
    Status.AMBIGUOUS: "another pose",
}
_FIT_FAULTS = {
    Status.STOPPED: "callback",
    Status.SELF_INTERSECTING: "crosses itself",
    Status.POOR_FIT: "still far",
    Status.DISTORTED: "stretched",
    Status.AMBIGUOUS: "turned far",
    Status.STILL_MOVING: "still moving",
}


def _named_in(message: str, faults: dict[Status, str]) -> Status:
    return next((status for status in reversed(faults) if faults[status] in message), Status.UNKNOWN)


def old_reasons(converged: Tensor) -> list[str] | None:
    """Version 2 kept a registration's messages on this tensor. Their figures cannot be computed again."""
    return getattr(converged, "geomtaichi_reasons", None)


def _pose_status(transform: Tensor, *fields: Tensor) -> Tensor:
    converged = fields[-1]
    if reasons := old_reasons(converged):
        faults = [_named_in(reason or "", _POSE_FAULTS) for reason in reasons]
    else:  # Version 3 numbered the fault in the signs of three zeros. In version 1 they are all positive.
        signs = transform[..., 3, :3].signbit().reshape(-1, 3).tolist()
        faults = [[*_POSE_FAULTS][(a + 2 * b + 4 * c) % len(_POSE_FAULTS)] for a, b, c in signs]
    status = torch.tensor(faults, dtype=torch.int64, device=converged.device).view(converged.shape)
    return status.masked_fill(converged, Status.CONVERGED)


def _fit_status(*fields: Any) -> Status:
    *_, converged, message, _ = fields
    return Status.CONVERGED if converged else _named_in(message, _FIT_FAULTS)


def _unknown_count(*fields: Tensor) -> Tensor:
    return fields[-1].new_full((), -1)


def _set_count(jacobian: Any, state: State) -> None:
    """Versions 1 to 3 kept `num_verts` beside the tuple, so it arrives after the fields."""
    jacobian.num_verts.fill_(state["num_verts"])


_ADDED_FIELDS: dict[str, Callable[..., Any]] = {
    "Registration": _pose_status,
    "MeshFit": _fit_status,
    "DistanceJacobian": _unknown_count,
}


def _complete_old_tuples(kind: Any, last_field: Callable[..., Any]) -> None:
    new = kind.__new__

    @functools.wraps(new)
    def completed(cls: type, *fields: Any, **named: Any) -> Any:
        old = len(fields) == len(kind._fields) - 1 and not named
        return new(cls, *fields, last_field(*fields)) if old else new(cls, *fields, **named)

    kind.__new__ = completed
    if last_field is _unknown_count:
        kind.__setstate__ = _set_count


# Objects. Each migration takes the state of versions 1 to 3 to that of version 4, in place.


def _defaults(state: State, **values: Any) -> None:
    state.update(values | state)


def _drop(state: State, *names: str) -> None:
    for name in names:
        state.pop(name, None)


def _index(state: State) -> None:
    _defaults(state, frozen=False, source=None)  # Version 1 had no frozen indexes.


def _topology(state: State) -> None:
    state["compact"] = state["edges"].shape[-2] < 3 * state["faces"].shape[-2]


def _structure(state: State) -> None:
    _drop(state, "_topologies")
    for name in "_coords", "_normals", "_features":
        if state.get(name) is not None:
            state[name] = vars(state[name])


def _cost(state: State) -> None:
    if "_penalty" in state:  # Version 1 held the losses' penalty, or None.
        state["_robust"] = getattr(state["_penalty"], "robust", None)
    _drop(state, "_penalty", "_spare", "__module__", "_stand_ins", "_weights_size")
    _defaults(state, _rows=1, _sources={name: [name] for name in state["_optim_vars_attr_names"]})


def _rename_normals(state: State, name: str) -> None:
    state[name] = state.pop("normals", None)
    state["_aux_vars_attr_names"] = [name if x == "normals" else x for x in state["_aux_vars_attr_names"]]
    _defaults(state, _max_distance=None, _max_angle=None)  # Version 1 dropped no pairs.


def _point_mesh_cost(state: State) -> None:
    _rename_normals(state, "point_normals")
    _defaults(state, _faces=None)


def _rigid_mesh_cost(state: State) -> None:
    _rename_normals(state, "point_normals")
    _defaults(state, target_pose=None)


def _rigid_cloud_cost(state: State) -> None:
    _rename_normals(state, "target_normals")
    _defaults(state, target_pose=None, point_normals=None, target_weights=None)


def _scan_cost(state: State) -> None:
    _rename_normals(state, "point_normals")
    function, names = state.pop("_function", None), state.pop("_inputs", None)
    if function is not None:  # Version 2 held a model in these two parts.
        state["verts"] = sys.modules[_THESEUS].MeshModel(function, [state[name] for name in names])
        state["_sources"] = {"verts": names}


def _cost_on_edges(state: State) -> None:
    """Versions 2 and 3 kept only the edges. A face that has collapsed onto an edge has just that edge."""
    state["_faces"] = state.pop("_mesh_edges")[:, [0, 1, 1]]


def _solver(state: State) -> None:
    linearization = state.pop("linearization")
    state.update(objective=linearization.objective, ordering=linearization.ordering)
    _drop(state, "_check_singular")


_MIGRATIONS: dict[str, Callable[[State], None]] = {
    "MeshIndex": _index,
    "PointIndex": _index,
    "MeshTopology": _topology,
    "Meshes": _structure,
    "Pointclouds": _structure,
    "BlockCost": _cost,
    "PointMeshCost": _point_mesh_cost,
    "RigidMeshCost": _rigid_mesh_cost,
    "RigidCloudCost": _rigid_cloud_cost,
    "ScanMeshCost": _scan_cost,
    "LaplacianCost": _cost_on_edges,
    "ArapCost": _cost_on_edges,
    "CollisionCost": lambda state: _defaults(state, _solid="auto"),  # Version 2 had no such options.
    "SelfCollisionCost": lambda state: _defaults(state, _groups=None),
    "ForwardAutoDiffCost": lambda state: _drop(state, "_differentiate"),
    "SparseSolver": _solver,
}


# Checkpoints


def predates_modules(checkpoint: State, prefix: str, metadata: State) -> bool:
    """In versions 1 and 2, indexes and topologies were no modules: they left neither tensors nor metadata."""
    return "version" not in metadata and not any(key.startswith(prefix) for key in checkpoint)


def drop_edges(checkpoint: State, prefix: str) -> None:
    """Version 3 stored a topology's edges, which follow from its faces."""
    _drop(checkpoint, f"{prefix}edges", f"{prefix}face_edges")
