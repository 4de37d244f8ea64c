"""How a search's queries are dealt out to tasks: one by one or in packets on the CPU, and on a GPU.

A scheduler's `plan` runs on the host. In the kernel, `queue` gives a task's queries, and `run` answers them.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomtaichi_kernels.dsl.lanes import Bundle, inline, minimum
from geomtaichi_kernels.dsl.tasks import look_up
from geomtaichi_kernels.runtime.annotations import Int, Static
from geomtaichi_kernels.runtime.backend import Backend
from geomtaichi_kernels.runtime.batch import grain
from geomtaichi_kernels.runtime.compiler import ti
from geomtaichi_kernels.runtime.launch import LIMIT, SECOND
from geomtaichi_kernels.search.candidates import candidate_rows
from geomtaichi_kernels.search.queues import Ordered, Queue, sort_on_device
from geomtaichi_kernels.search.walk import STACK_ROWS, walk
from geomtaichi_kernels.tree.build import in_order
from geomtaichi_kernels.tree.layout import COUNT, Tree

SHORT_BLOCK, LONGEST_BLOCK = 1 << 12, 1 << 16
FEW = 256  # So many queries are not worth waking other threads.
# Without AVX-512 a row takes several registers, and there are half as many. Packets then repay putting the
# queries in order only for many of them, and a packet's lists of neighbours not at all.
ROW_FITS_REGISTER = torch.backends.cpu.get_cpu_capability() == "AVX512"
PACKED_BLOCK, LEAST_PACKED, SPARSEST = 256, 1024 if ROW_FITS_REGISTER else 16_384, 16


class Job(NamedTuple):
    kind: Any  # The class of the probe.
    tree: Tree
    queries: Tensor
    records: Any  # The queries in k-d order, if a build has found it.
    batch: tuple[int, ...]
    rows: int
    k: int
    cost: int  # Nanoseconds for one query, at the very worst.


class Plan(NamedTuple):
    block: int  # Queries in a task.
    order: Any
    records: Any
    stack_rows: Any
    best_rows: Any


class OneByOne:
    """A CPU task sorts its block of queries along a Morton curve, and takes each down the tree."""

    wide = True

    @classmethod
    def plan(cls, backend: Backend, job: Job) -> Plan:
        block = _brief(min(grain(backend, prod(job.batch), job.rows, FEW // 2), LONGEST_BLOCK), job.cost)
        order = _order(backend, block)
        best = candidate_rows(backend, job.queries, backend.threads, job.k)
        return Plan(block, order, None, stack_rows(backend, job.tree.rows.shape[-1]), best)

    @staticmethod
    @inline
    def queue(kind: Any, task: Bundle, begin: Any, end: Any) -> Any:
        return Queue(kind.point_queries, task, begin, end)

    @staticmethod
    @ti.func
    def run(kind: Static, task: Static, count: Int):
        filled = task.tree.note(COUNT) > 0
        for turn in range(count):
            probe = kind(task, turn)
            if filled and probe.active:
                walk(task.tree, probe, task.stack)
            probe.write()


class InPackets:
    """All queries are put in k-d order, and a CPU task takes neighbouring ones down the tree together."""

    wide = True

    @classmethod
    def plan(cls, backend: Backend, job: Job) -> Plan:
        records = in_order(backend, job.queries) if job.records is None else job.records
        stack = stack_rows(backend, job.tree.rows.shape[-1])
        best = job.kind.packets[job.k > 1].scratch(backend, job.queries, job.k)
        return Plan(_brief(PACKED_BLOCK, job.cost), None, records, stack, best)

    @staticmethod
    @inline
    def queue(kind: Any, task: Bundle, begin: Any, end: Any) -> Any:
        return Ordered(task.records, task.queries.verts_slot * task.queries.verts.shape[1] + begin)

    @staticmethod
    @ti.func
    def run(kind: Static, task: Static, count: Int):
        lanes = ti.static(task.tree.lanes)
        filled = task.tree.note(COUNT) > 0
        for group in range((count + lanes - 1) // lanes):
            members = minimum(count - group * lanes, lanes)
            together = _packet(kind, task, group * lanes, members)
            if filled:
                walk(task.tree, together, task.stack)
                together.finish(task)
            for place in range(members):
                probe = kind(task, group * lanes + place)
                together.hand_over(probe, place)
                probe.write()


class OnDevice:
    """A GPU thread has one query. They are sorted first, so that a warp reads the same cache lines."""

    wide, run = False, staticmethod(OneByOne.run)

    @classmethod
    def plan(cls, backend: Backend, job: Job) -> Plan:
        order = sort_on_device(backend, job.tree, job.queries, job.batch) if job.kind.point_queries else None
        best = candidate_rows(backend, job.queries, prod(job.batch) * job.rows, job.k)
        return Plan(1, order, None, None, best)

    @staticmethod
    @inline
    def queue(kind: Any, task: Bundle, begin: Any, end: Any) -> Any:
        row = look_up(task.order, task.item, begin, begin)
        return Queue(False, task, row, row + 1)


def scheduler(backend: Backend, job: Job, primitives: int) -> Any:
    if not backend.variant.wide:
        return OnDevice
    longest = 4 * job.tree.rows.shape[-1] if ROW_FITS_REGISTER else 1
    return InPackets if job.kind.packets and job.k <= longest and dense(job.queries, primitives) else OneByOne


def dense(queries: Tensor, primitives: int) -> bool:
    """Whether there are queries enough for a packet to want the same leaves, and room to order them."""
    count = queries.shape[-2]
    return count >= LEAST_PACKED and count * SPARSEST >= primitives and 8 * prod(queries.shape[:-1]) <= LIMIT


def _brief(block: int, cost: int) -> int:
    """A block that cannot take longer than a second, so that Ctrl-C acts."""
    return block if block * cost <= SECOND else min(block, -(-SECOND // (64 * cost)) * 16)


@inline
def _packet(kind: Any, task: Bundle, first: Any, count: Any) -> Any:
    return kind.packets[bool(task.many)](kind, task, first, count)


def _order(backend: Backend, block: int) -> Tensor:
    shape = backend.threads, 3 * max(block, SHORT_BLOCK) + 32
    return (
        _shared(backend, shape)
        if block <= SHORT_BLOCK
        else torch.empty(shape, dtype=torch.int32, device="cpu")
    )


def stack_rows(backend: Backend, lanes: int) -> Tensor:
    return _shared(backend, (backend.threads * STACK_ROWS, lanes))


def _shared(backend: Backend, shape: tuple[int, int]) -> Tensor:
    """One thread's calls share these, as allocating them shows in a small one's time."""
    if shape not in backend.scratch:
        backend.scratch[shape] = torch.empty(shape, dtype=torch.int32, device="cpu")
    return backend.scratch[shape]
