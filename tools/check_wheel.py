"""Install the package from its wheel and from a git URL, and run a gradient outside the checkout."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = """
import os, torch, geomtaichi as gt, geomtaichi_kernels
for place in gt.__file__, geomtaichi_kernels.__file__, gt.samples.path("dolphin"):
    assert os.path.realpath(place).startswith(os.getcwd()), place
verts, faces = gt.samples.dolphin()
points = gt.samples.dolphin_scan().requires_grad_()
gt.point_face_distance(points, verts, faces).sum().backward()
torch.testing.assert_close(points.grad.norm(dim=1), torch.ones(len(points)))
"""


def run(*arguments: object, folder: Path = ROOT) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run("-m", "build", "--outdir", folder)  # The wheel is built from the sdist, which checks both.
        sources = {"wheel": next(Path(folder).glob("*.whl"))}
        if (ROOT / ".git").exists():
            sources["git"] = f"git+{ROOT.as_uri()}"
        for name, source in sources.items():
            target = Path(folder, name)
            run("-m", "pip", "install", "--quiet", "--no-deps", "--target", target, source)
            run("-c", PROGRAM, folder=target)
            print(f"installed from {name}: the gradient is right")


if __name__ == "__main__":
    main()
