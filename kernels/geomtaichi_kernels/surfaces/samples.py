"""From three uniform numbers to a face, and to uniform barycentric weights on it."""

from math import prod
from typing import Any

from torch import Tensor

from geomtaichi_kernels.dsl.lanes import NAN, V3, minimum, where, write3
from geomtaichi_kernels.dsl.tasks import count_tasks, slots_of, span
from geomtaichi_kernels.evaluate.rows import LEAST, SMALL
from geomtaichi_kernels.runtime.annotations import Doubles2, Int, Ints2, Longs2, Longs3, Reals3
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import grain, slot_table
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import launch


@ti.kernel
def draw_samples(
    faces: Longs3, running: Longs2, picks: Doubles2, us: Doubles2, vs: Doubles2,
    chosen: Longs2, corners: Longs3, weights: Reals3, slots: Ints2, block: Int,
):  # fmt: skip
    for task in range(count_tasks(chosen, block)):
        item, begin, end = span(task, chosen.shape[1], block)
        mesh, odds, pick, u, v = slots_of(slots, item, 5)
        total = running[odds, running.shape[1] - 1]
        for row in range(begin, end):  # The corners are scratch space for now.
            place = minimum(ti.i64(picks[pick, row] * ti.f64(total)), total - 1)
            corners[item, row, 0], corners[item, row, 1] = 0, place
        size = running.shape[1]
        while size > 1:  # All rows bisect in step, so that their reads overlap.
            half = size >> 1
            for row in range(begin, end):
                face, place = corners[item, row, 0], corners[item, row, 1]
                passed = (running[odds, ti.i32(face) + half - 1] - place - 1) >> 63
                corners[item, row, 0] = face + (half & passed)
            size -= half
        for row in range(begin, end):
            face = ti.i32(corners[item, row, 0])
            chosen[item, row] = where(total > 0, ti.i64(face), ti.i64(-1))
            for k in ti.static(range(3)):
                corners[item, row, k] = where(total > 0, faces[mesh, face, k], ti.i64(-1))
            root = where(total > 0, ti.sqrt(us[u, row]), ti.f64(NAN))
            shares = 1.0 - root, root * (1.0 - vs[v, row]), root * vs[v, row]
            write3(weights, item, row, V3(float(shares[0]), float(shares[1]), float(shares[2])))


def draw(backend: Backend, batch: Any, inputs: list[Tensor], results: list[Tensor], *_: Any) -> None:
    """Inputs faces, the running sum of their odds, and three numbers for each sample."""
    if results[0].numel():
        plan = slot_table(batch, *inputs), grain(backend, prod(batch), results[0].shape[-1], LEAST)
        serial = results[1].numel() <= SMALL
        launch(backend, draw_samples, results[2].dtype, (), *inputs, *results, *plan, serial=serial)
