"""Have Taichi emit PTX for every GPU kernel in both precisions, and assemble it with ptxas.

This needs Linux and a C compiler, but no GPU: a fake driver stands in, and nothing is executed.
"""

import ctypes
import importlib.metadata
import itertools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CPU_ONLY = {"build_wide", "farthest_wide"}


def use_every_kernel(dtype: object) -> None:
    import torch

    import geomtaichi as gt
    from geomtaichi.ops.neighbors import first_within

    def differentiate(op, a, b):
        y, pull = torch.func.vjp(op, a, b)
        pull(y)
        torch.func.jvp(op, (a, b), (a, b))

    verts, faces = gt.ico_sphere(1, dtype=dtype)
    for size, k in itertools.product([3, 5], [1, 4]):
        cloud = torch.rand(50, size, dtype=dtype)
        differentiate(gt.point_distance, cloud, cloud)
        first_within(cloud, cloud, k, 0.5)
        for norm in 1, 2:
            differentiate(lambda a, b, k=k, norm=norm: gt.knn(a, b, k, norm=norm).distance, cloud, cloud)
    differentiate(lambda a, b: gt.closest_point(a, b, faces).point, verts, verts)
    differentiate(lambda a, b: gt.signed_distance(a, b, faces), verts, verts)
    gt.face_point_distance(verts, verts, faces)
    gt.MeshIndex(verts, faces).refit()
    gt.farthest_points(verts, 3)


def emit() -> None:
    """Runs in a child process, which loads the fake driver."""
    import torch

    import geomtaichi  # noqa: F401
    from geomtaichi_kernels.runtime.backend import impl
    from geomtaichi_kernels.runtime.launch import compiles

    torch.Tensor.new_empty = torch.Tensor.new_zeros  # No kernel will write them.
    kernels = {k.func.__name__ for k in impl.get_runtime().kernels if "geomtaichi" in k.func.__module__}
    for dtype in torch.float32, torch.float64:
        compiles.clear()
        use_every_kernel(dtype)
        if set(compiles) != kernels - CPU_ONLY:
            sys.exit(f"{dtype}: not compiled, or not meant for a GPU: {set(compiles) ^ (kernels - CPU_ONLY)}")
        print(f"{dtype}: {compiles.total()} variants of {len(compiles)} kernels")

    driver = ctypes.CDLL("libcuda.so")
    counters = [ctypes.c_int.in_dll(driver, f"fake_{name}") for name in ("launches", "syncs", "downloads")]
    before = [counter.value for counter in counters]
    use_every_kernel(torch.float32)
    launches, syncs, downloads = (counter.value - old for counter, old in zip(counters, before))
    print(f"{launches} launches made Taichi sync {syncs} times and copy to the host {downloads} times")
    if syncs or downloads or not launches:
        sys.exit("launches on device memory must neither wait nor copy back")


def main() -> None:
    ptxas = next(f.locate() for f in importlib.metadata.files("nvidia-cuda-nvcc-cu12") if f.name == "ptxas")
    with tempfile.TemporaryDirectory() as folder:
        source, dump = Path(__file__).with_name("fake_driver.c"), Path(folder, "modules")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", Path(folder, "libcuda.so")], check=True)
        settings = {
            "LD_LIBRARY_PATH": folder,
            "FAKE_DRIVER_OUT": str(dump),
            "GEOMTAICHI_BACKEND": "cuda",
            "TI_OFFLINE_CACHE_FILE_PATH": folder,
            "TI_SKIP_VERSION_CHECK": "ON",
        }
        subprocess.run([sys.executable, __file__, "--emit"], env=os.environ | settings, check=True)
        usage: dict[str, list[tuple[int, int]]] = {}
        for ptx in dump.read_text().split("\0")[:-1]:
            module = Path(folder, "module.ptx")
            module.write_text(ptx)
            done = subprocess.run(
                [ptxas, "-arch=sm_80", "-v", module, "-o", os.devnull], capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(done.stderr)
            pattern = r"entry function '(\w+?)_c\d+_.*?(\d+) bytes spill stores.*?Used (\d+) registers"
            for name, spilled, registers in re.findall(pattern, done.stderr, re.DOTALL):
                usage.setdefault(name, []).append((int(registers), int(spilled)))
    if not usage:
        sys.exit("ptxas saw no kernel")
    for name, variants in sorted(usage.items()):
        registers, spilled = map(max, zip(*variants))
        print(f"{name:20} assembled; at most {registers:3} registers and {spilled} bytes spilled")


if __name__ == "__main__":
    emit() if "--emit" in sys.argv else main()
