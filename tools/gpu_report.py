"""Run the GPU tests and race the libraries that are installed. It all goes into one file, to send to us."""

import argparse
import importlib.metadata
import platform
import subprocess
import sys
import time
from pathlib import Path

import torch

import emulator
import geomtaichi as gt
from geomtaichi_kernels.runtime import compiler

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "benchmarks"))

import contests  # noqa: E402
import inputs  # noqa: E402
import steps  # noqa: E402

TEST_SECONDS, RACE_SECONDS = 360, 150  # With the last race, under ten minutes in all.


def run_tests(marker: str, paths: list[str]) -> tuple[str, bool]:
    """pytest's output, and whether nothing failed. Tests that there is no time for are left out."""
    options = "-q", "-m", marker, "--tb=short", "--maxfail=20", f"--time-limit={TEST_SECONDS}"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *paths], cwd=ROOT, capture_output=True, text=True
    )
    return done.stdout[-20_000:] + done.stderr[-2000:], done.returncode == 0


def run_races(device: str, counts: tuple[int, int]) -> str:
    deadline, dolphin, results, note = time.monotonic() + RACE_SECONDS, gt.samples.dolphin(), [], ""
    step = ""
    try:
        step = steps.report(device, counts[1])
        for result in contests.headline(inputs.subdivided(dolphin, 2), dolphin, device, counts):
            results.append(result)
            if time.monotonic() > deadline:
                note = "There was no time for the other races."
                break
    except Exception as error:  # A failure is just what the report is for.
        note = f"The races stopped: {error!r}"
    return f"{step}\n\n{contests.as_table(results)}\n\n{note}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", help="test files (default: all)")
    parser.add_argument("--counts", nargs=2, type=int, default=(100_000, 5_000), help="queries in the races")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-report.md"))
    args = parser.parse_args()
    if emulator.running():
        emulator.attach()
        card, marker, device = "Emulated PTX, not a GPU: its times mean nothing", "emulated", "cpu"
    elif torch.cuda.is_available():
        card, marker, device = torch.cuda.get_device_name(0), "cuda", "cuda"
    else:
        sys.exit(
            f"torch {torch.__version__} sees no GPU. For another build of it: make gpu-report TORCH=torch"
        )

    versions = ", ".join(
        f"{n} {importlib.metadata.version(n)}" for n in ("geomtaichi", "torch", compiler.NAME)
    )
    output, passed = run_tests(marker, args.tests)
    report = f"# {card}\n\n{platform.system()}, Python {platform.python_version()}, {versions}\n\n"
    report += f"## Tests\n\n```\n{output}```\n\n"
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(report)  # Now, in case a race ends the process.
    args.out.write_text(f"{report}## Races\n\n{run_races(device, args.counts)}\n")
    print(f"Written to {args.out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
