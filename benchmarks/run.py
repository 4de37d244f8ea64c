"""Measure every figure of docs/performance.md. Tables and charts go to out/bench."""

import argparse
import platform
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import contests
import geomtaichi as gt
import inputs
import loops
import stages
import steps
from timing import ms, table

SECTIONS = [
    "headline", "cliffs", "loops", "stages", "cores", "compile", "scaling", "accuracy", "step", "surfaces",
    "rays", "contact", "matching", "theseus", "sparse_solver", "versus_pytorch3d", "registration",
    "scan_pairs", "fitting", "fit_quality", "files", "pictures", "picture_memory", "descent",
]  # fmt: skip


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    name = next(
        (line.split(":")[1].strip() for line in info if line.startswith("model name")), platform.processor()
    )
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def chart_races(results: list[contests.Result], title: str, path: Path) -> None:
    figure, ax = plt.subplots(figsize=(7, 0.32 * len(results) + 1.2), layout="constrained")
    bars = ax.barh([result.case for result in results], [result.ratio for result in results], color="#2a7ab0")
    ax.bar_label(bars, fmt="%.1f", padding=3)
    ax.axvline(1, color="0.3", linewidth=1)
    ax.invert_yaxis()
    ax.margins(x=0.08)
    ax.set(xlabel="Fastest peer's time over ours, build included", title=title)
    gt.plot.save(path, figure, dpi=100)


def scaling(path: Path) -> str:
    figure, axes = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    rows = []
    for name, series in zip(["queries", "faces"], stages.scaling()):
        sizes, seconds, memory = torch.tensor(series, dtype=torch.float64).T
        (line,) = axes[0].loglog(sizes, seconds, "o-", label=f"more {name}")
        bound = sizes * sizes.log()
        axes[0].loglog(sizes, bound * seconds[0] / bound[0], ":", color=line.get_color(), label="n log n")
        axes[1].semilogx(sizes, memory / sizes, "o-", label=f"per {'query' if name == 'queries' else 'face'}")
        rows += [[f"{n:,} {name}", ms(t), f"{m / 1e6:,.0f}", f"{m / n:.0f}"] for n, t, m in series]
    axes[0].set(xlabel="n", ylabel="closest_point, s")
    axes[1].set(xlabel="n", ylabel="Peak bytes", ylim=(0, None))
    for ax in axes:
        ax.legend()
    gt.plot.save(path, figure, dpi=100)
    return table(["closest_point, near", "ms", "Peak memory, MB", "Bytes for each"], rows)


def script(name: str, *arguments: object) -> str:
    """The output of another benchmark of this folder, in a process of its own."""
    command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip() + (
        f"\n\n**It failed with status {done.returncode}.**" if done.returncode else ""
    )


def scripts(args: argparse.Namespace, large: gt.Mesh, small: gt.Mesh) -> dict[str, Callable[[], str]]:
    big, little = args.out / "large.ply", args.out / "small.ply"
    gt.save_mesh(big, *large)
    gt.save_mesh(little, *small)
    arguments = {
        "surfaces": [big, little], "rays": [big], "contact": ["--large", big, "--small", little],
        "matching": [little, big], "sparse_solver": [little], "registration": ["--rounds", 8],
        "fitting": [little], "fit_quality": [], "files": ["--faces", 300_000], "pictures": [little],
        "descent": [big],
    }  # fmt: skip
    arguments |= {"scan_pairs": args.pairs} if args.pairs else {}
    arguments |= {"versus_pytorch3d": [little, args.pytorch3d]} if args.pytorch3d else {}
    return {name: partial(script, name, *words) for name, words in arguments.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--large", help="the mesh for 100,000 queries (default: the dolphin, subdivided twice)"
    )
    parser.add_argument("--small", help="the mesh for 5,000 queries (default: the dolphin)")
    parser.add_argument("--pairs", nargs="+", help="real scan pairs, as scan_pairs.py takes them")
    parser.add_argument("--pytorch3d", metavar="PYTHON", help="a Python that can import pytorch3d")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    dolphin = gt.samples.dolphin()
    large = gt.load_mesh(args.large, dtype=torch.float32) if args.large else inputs.subdivided(dolphin, 2)
    small = gt.load_mesh(args.small, dtype=torch.float32) if args.small else dolphin
    races: list[contests.Result] = []

    def raced(results) -> str:
        results = list(results)
        races.extend(results)
        return contests.as_table(results)

    sections = {
        "headline": lambda: raced(contests.headline(large, small, args.device)),
        "step": lambda: f"{steps.report(args.device)}\n\n{steps.report_parts(args.device)}",
        "cliffs": lambda: raced(contests.cliffs(large, args.device)),
        "stages": lambda: stages.split(large, args.device),
        "accuracy": lambda: stages.accuracy({"large": large, "small": small}),
        "compile": stages.compiling,
    }
    if args.device == "cpu":
        sections |= scripts(args, large, small)
        sections["cores"] = stages.cores
        sections["loops"] = lambda: f"{loops.races(large)}\n\n{loops.serial_share(large)}"
    if sys.platform == "linux":  # These read peak memory from /proc.
        sections |= {"theseus": stages.theseus, "scaling": lambda: scaling(args.out / "scaling.png")}
        sections["picture_memory"] = stages.picture_memory
    report = [f"{hardware(args.device)}; meshes of {len(large.faces):,} and {len(small.faces):,} faces"]
    print(report[0])
    for name in (name for name in args.only if name in sections):
        torch.manual_seed(0)
        report.append(f"## {name.capitalize()}\n\n{sections[name]()}")
        print(f"\n{report[-1]}\n", flush=True)
        (args.out / "results.md").write_text("\n\n".join(report) + "\n")
    if races:
        chart_races(races, hardware(args.device), args.out / "speed.png")
    print(f"Written to {args.out}")


if __name__ == "__main__":
    main()
