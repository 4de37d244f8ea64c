"""The process that compiles for the CPU.

Taichi has one program in a process, which may be the user's, may be on CUDA, and does not survive a fork.
So it runs in a process of its own. That starts at the first kernel that the cache lacks, and ends when idle.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import IO, Any

from geomtaichi_kernels.runtime import cache, compiler, lowering, process

_IDLE_SECONDS = 30  # It holds as much memory as importing torch takes.

_lock = process.lock()
_running: list[tuple[subprocess.Popen[bytes], IO[bytes]]] = []  # The helper and its log, if there is one.


def compile(request: bytes) -> bytes:
    """The object file for the pickled arguments of `_compiled`."""
    with _lock:
        for _ in range(2):  # The first may have just ended.
            if not _running:
                _running.append(_start())
            helper: Any = _running[0][0]
            try:
                helper.stdin.write(pickle.dumps((cache.BUILD, request)))
                helper.stdin.flush()
                image, error = pickle.load(helper.stdout)
                break
            except (OSError, EOFError, pickle.UnpicklingError):
                image, error = None, f"{sys.executable} ended without an answer:\n{_stop()}"
            except BaseException:  # After Ctrl-C, its answer would go to the next request.
                _stop()
                raise
    if error:
        raise RuntimeError(f"geomtaichi could not compile a kernel: {error}")
    return image


def _start() -> tuple[subprocess.Popen[bytes], IO[bytes]]:
    """With our own modules, and without the user's settings for Taichi."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith(("TI_", "QD_"))}
    variables["GEOMTAICHI_COMPILER"] = compiler.NAME
    paths = [*filter(os.path.isabs, sys.path), str(Path(__file__).parents[2])]
    log = tempfile.TemporaryFile()  # noqa: SIM115
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
    helper = subprocess.Popen(
        [sys.executable, "-c", program, *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        env=variables,
    )
    return helper, log


@atexit.register
def _stop() -> str:
    """End the helper, and give what it printed."""
    if not _running:
        return ""
    helper, log = _running.pop()
    helper.kill()
    with contextlib.suppress(OSError), helper:  # Closes its pipes, and waits.
        pass
    with log:
        log.seek(0)
        return log.read().decode(errors="replace")[-2000:]


def _disown() -> None:
    """A forked child needs a helper of its own."""
    for helper, _ in _running:
        helper.returncode = 0  # So that it is neither killed nor waited for.
    _stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        idle.start()
        try:
            build, request = pickle.load(sys.stdin.buffer)
        except (EOFError, KeyboardInterrupt):
            os._exit(0)
        idle.cancel()
        answer: tuple[bytes, str | None]
        try:
            answer = _compiled(build, *pickle.loads(request)), None
        except Exception:
            answer = b"", traceback.format_exc()
        answers.write(pickle.dumps(answer))
        answers.flush()


def _compiled(build: str, signature: Any, fields: list[str], check_bounds: bool, source: bytes) -> bytes:
    if build != cache.BUILD:
        raise RuntimeError("geomtaichi or a compiler has changed since it was imported; start Python again")
    # Taichi writes no IR for a kernel whose code it has compiled before, as two variants' may be the same.
    stages = _stages(signature, check_bounds) if compiler.program() else []
    if not stages:
        # With one thread, it writes each stage's IR to the next numbered file in the working directory.
        compiler.start(compiler.ti.cpu, offline_cache=False, print_kernel_llvm_ir=True, num_compile_threads=1)
        stages = _stages(signature, check_bounds)
    return lowering.object_file(stages, fields)


def _stages(signature: Any, check_bounds: bool) -> list[str]:
    compiler.program().config().check_out_of_bound = check_bounds
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            signature.compile()
        finally:
            os.chdir(Path(folder).parent)
        files = sorted(Path(folder).glob("*.ll"), key=lambda path: int(path.stem.rpartition("_")[2]))
        return [path.read_text() for path in files]
