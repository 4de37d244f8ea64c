"""Race the working tree against an earlier commit, on `make bench`'s queries, a fitting step or the solvers.

    python benchmarks/versus_commit.py dde128a queries stanford-bunny.obj spot.obj
    python benchmarks/versus_commit.py ec9d794 steps
    python benchmarks/versus_commit.py 0e563cf solvers

Each runs in a process of its own, and the two take turns at each row.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import contests
import geomtaichi as gt
import steps
from timing import ms, race, table

ROOT = Path(__file__).resolve().parent.parent
TURNS = 5


def serve(suite: str, *paths: str) -> None:
    """Time a row once for each line that arrives."""

    def contest(case, ours, *_):
        for turn in range(TURNS):
            sys.stdin.readline()
            print(f"{race({case: ours}, rounds=1, warm=turn > 0)[case]} {case}", flush=True)

    contests.contest = contest
    torch.manual_seed(0)
    meshes = [gt.load_mesh(path, dtype=torch.float32) for path in paths]
    if suite == "steps":
        for case, ours in steps.everything("cpu"):
            contest(case, ours)
    elif suite == "solvers":
        dolphin, scan = gt.samples.dolphin(), gt.samples.dolphin_scan()
        contest("A fitting step", steps.our_step(*steps.scene(1, "cpu")))
        contest("`register`", lambda: gt.register(scan, *dolphin))
        contest("`fit_mesh`", lambda: gt.fit_mesh(*gt.ico_sphere(4), *dolphin))
        contest("`remesh`", lambda: gt.remesh(*dolphin, 0.012))
    else:
        list(contests.headline(*meshes, "cpu")), list(contests.cliffs(meshes[0], "cpu"))


def turn(server: subprocess.Popen) -> list[str]:
    server.stdin.write("\n")
    return server.stdout.readline().strip().split(" ", 1)


def main(commit: str, *arguments: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", commit, "geomtaichi", "kernels", "data"], cwd=ROOT
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        servers = [
            subprocess.Popen(
                [sys.executable, __file__, "--serve", *arguments],
                env=os.environ | {"PYTHONPATH": f"{root}{os.pathsep}{root}/kernels"},
                **pipes,
            )
            for root in (folder, ROOT)
        ]
        rows = []
        while True:
            try:
                turns = [[turn(server) for server in servers] for _ in range(TURNS)]
                then, now = (statistics.median(float(time) for time, _ in side) for side in zip(*turns))
            except (BrokenPipeError, ValueError):  # There are no more rows.
                break
            rows.append([turns[0][0][1], ms(then), ms(now), f"{then / now:.2f}"])
    print(table(["Case", f"{commit}, ms", "Now, ms", "Gain"], rows))


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1] == "--serve" else main(*sys.argv[1:])
