"""What stands in for `pytorch3d._C`."""

from typing import Any, NoReturn

from geomtaichi.compat.pytorch3d.extension import distances, meshes, pictures

MAX_UINT, EPS = 2**32 - 1, 1e-6  # Pulsar's module reads these when it is imported.

_SUPPLIED = {
    name: value
    for module in (distances, meshes, pictures)
    for name, value in vars(module).items()
    if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
}


def __getattr__(name: str) -> Any:
    def missing(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            f"geomtaichi does not supply pytorch3d._C.{name}; it needs pytorch3d's own extension"
        )

    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _SUPPLIED.get(name, missing)
