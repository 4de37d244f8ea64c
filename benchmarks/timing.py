"""Timing on a noisy machine: contenders take turns, and each reports its median."""

import statistics
import time
from collections.abc import Callable

import torch

PAUSE = 0.02  # A real program does other work between calls, after which threads sleep and caches are cold.


def once(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(
    contenders: dict[str, Callable[[], object]], rounds: int = 5, warm: bool = False, pause: float = PAUSE
) -> dict[str, float]:
    """Median seconds, with a `pause` before each call. One that is far behind at first is not run again."""
    for function in () if warm else contenders.values():
        function()
    first = {name: once(function) for name, function in contenders.items()}
    runner_up = sorted(first.values())[min(2, len(first) - 1)]
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            if first[name] > max(1.6 * runner_up, 0.3):
                continue
            time.sleep(0.03)  # Let the last contender's threads stop spinning.
            turn = [once(function)]
            while sum(turn) + pause * len(turn) < 0.1:
                time.sleep(pause)
                turn.append(once(function))
            samples[name].append(statistics.median(turn))
    return {name: statistics.median(times or [first[name]]) for name, times in samples.items()}


def table(header: list[str], rows: list[list[object]]) -> str:
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"
