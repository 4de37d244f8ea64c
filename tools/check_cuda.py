"""Run the tests on emulated PTX, with threads shuffled, and assemble every kernel that they used.

This needs Linux and a C compiler, but no GPU. `--all` runs every case, in both orders of threads. Any other
arguments go to one shuffled run of pytest.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulator

ROOT = Path(__file__).resolve().parent.parent
CPU_ONLY = {
    "add_parts",
    "auction_in_turn",
    "build_wide",
    "draw_bands",
    "farthest_wide",
    "farthest_pruned",
    "neighbors_adjoints",
    "link_corners",
    "search_all",
    "sort_edges",
    "sparse_sort",
}
# Registration finds features in float32, and poses in float64, as quadrics are. Marking reads only signs.
ONE_PRECISION = {
    **dict.fromkeys(["mark_cells", "read_keys"], (32,)),
    **dict.fromkeys(["bound_faces", "draw_tiles"], (64,)),
    **dict.fromkeys(["sum_planes", "price_edges", "collapse_cheapest"], (64,)),
    **dict.fromkeys(["neighborhood_axes", "pair_histograms", "compatible_matches"], (32,)),
    **dict.fromkeys(["pair_sums", "place_scan", "pose_step"], (64,)),
}


def pytest(environment: dict[str, str], order: str, *arguments: str) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "emulated", *arguments]
    settings = {"EMULATOR_ORDER": order, "OMP_WAIT_POLICY": "PASSIVE"}
    if subprocess.run(command, env=environment | settings, cwd=ROOT).returncode:
        sys.exit(f"the tests failed on emulated PTX, with threads in {order} order")


def assemble(module: str) -> list[tuple[str, int, int]]:
    """Each entry's kernel, spilled bytes and registers."""
    ptxas = next(f.locate() for f in importlib.metadata.files("nvidia-cuda-nvcc-cu12") if f.name == "ptxas")
    done = subprocess.run(
        [ptxas, "-arch=sm_80", "-v", module, "-o", os.devnull], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    pattern = r"entry function '(\w+?)_c\d+_.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    return [(name, int(a), int(b)) for name, a, b in re.findall(pattern, done.stderr, re.DOTALL)]


def main() -> None:
    environment = emulator.environment(ROOT / "build" / "emulator")
    everything = sys.argv[1:] == ["--all"]
    if sys.argv[1:] and not everything:
        pytest(environment, "shuffled", *sys.argv[1:])
        return
    with tempfile.TemporaryDirectory() as folder:
        logs = {name: Path(folder, name) for name in ("EMULATOR_LOG", "EMULATOR_KERNELS")}
        environment |= {name: str(path) for name, path in logs.items()}
        for order in emulator.ORDERS if everything else ["shuffled"]:
            pytest(environment, order, "--numprocesses", "2", "--dist", "worksteal", *sys.argv[1:])
        modules, ran = (set(path.read_text().splitlines()) for path in logs.values())

    sources = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    kernels = set(re.findall(r"@ti\.kernel\ndef (\w+)", sources)) - CPU_ONLY
    if wrong := ran ^ {
        f"{name} torch.float{bits}" for name in kernels for bits in ONE_PRECISION.get(name, (32, 64))
    }:
        sys.exit(f"no test ran these on the emulator, or they are not meant for a GPU: {sorted(wrong)}")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        entries = [entry for found in pool.map(assemble, modules) for entry in found]
    for kernel in sorted(kernels):
        spilled, registers = (max(entry[i] for entry in entries if entry[0] == kernel) for i in (1, 2))
        print(f"{kernel:24} assembled; at most {registers:3} registers and {spilled} bytes spilled")


if __name__ == "__main__":
    main()
