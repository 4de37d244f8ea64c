"""Writing a file all at once or not at all."""

import os
import shutil
from pathlib import Path
from uuid import uuid4


def check_writable(path: str | os.PathLike[str]) -> Path:
    """The real file behind `path`, if it can be written. Call it early to fail before long work."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is a folder or a device, not a file")
    if not all(os.access(item, os.W_OK) for item in (target, target.parent) if item.exists()):
        raise PermissionError(f"cannot write {path}: it or its folder is read-only")
    return target


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write `data` to `path`. If that fails, what was there stays as it was."""
    target = check_writable(path)
    draft = target.with_name(f".{uuid4().hex}.part")
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
