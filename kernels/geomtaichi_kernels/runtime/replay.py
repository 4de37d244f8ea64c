"""Small calls on the CPU are planned once for each shape, as their Python takes longer than their kernels.

When a call comes with the same shapes a second time, its steps are recorded. Later calls repeat the steps on
their own tensors, with the same scratch buffers. A call that reads or writes a tensor in any other way than
through `launch`, `clear`, `check` and `holds` may depend on its values, and is never replayed.
"""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from geomtaichi_kernels.runtime.backend import Backend

MOST_CALLS, MOST_SCRATCH = 64, 1 << 21  # Plans, and bytes for each. A larger call gains little.
_LAYOUT_ONLY = {"__get__", "__len__", "element_size", "is_set_to", "new_empty", "numel"}
_SEEN, _REFUSED = "seen once", "not to be replayed"

Step = Callable[[list[int]], Any]  # Given the addresses of a call's tensors. A true result ends the replay.


class Recording(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
        super().__init__()
        self.results = [(tuple(result.shape), result.dtype) for result in results]
        self.addresses = _addresses((*inputs, *results))
        self.steps: list[Step] = []
        self.scratch: dict[int, Tensor] = {}
        self.complete, self.inside = True, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not self.inside and (function.__name__ not in _LAYOUT_ONLY or _is_view(function, result)):
            self.complete = False
        return result

    def place(self, tensor: Tensor) -> int | None:
        """Which of the call's tensors this is. Any other is scratch, and is kept."""
        if (address := tensor.data_ptr()) and address in self.addresses:
            return self.addresses.index(address)
        self.scratch[address] = tensor
        return None

    def add(self, make: Callable[[], Step]) -> Any:
        """Add the step that `make` gives, and take it."""
        self.inside = True
        self.steps.append(make())
        self.inside = False
        return self.steps[-1](self.addresses)

    def replay(self, addresses: list[int]) -> bool:
        """Whether all the steps were taken."""
        for step in self.steps:  # noqa: SIM110
            if step(addresses):
                return False
        return True


def _is_view(function: Any, result: Any) -> bool:
    return function.__name__ == "__get__" and isinstance(result, Tensor)


def _addresses(tensors: Sequence[Any]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def planned(
    backend: Backend,
    call: Hashable,
    inputs: list[Any],
    allocate: Callable[[], list[Tensor]],
    fill: Callable[[list[Tensor]], None],
) -> list[Tensor]:
    """The results of `allocate` and `fill`, which depend only on `call` and the contiguous `inputs`."""
    plans, key, plan = backend.plans, None, None
    if backend.variant.wide:
        addresses = _addresses(inputs)
        shapes = [tensor if tensor is None else (tensor.shape, tensor.dtype) for tensor in inputs]
        key = call, backend.threads, *shapes, *map(addresses.index, addresses)  # Inputs may be one tensor.
        plan = plans.pop(key, None)
        plans[key] = plan or _SEEN  # It is now the newest.
        if len(plans) > MOST_CALLS:
            del plans[next(iter(plans))]
    if type(plan) is Recording:
        results = [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in plan.results]
        if plan.replay(addresses + _addresses(results)):
            return results
    results = allocate()
    if plan is _SEEN:
        plans[key] = _record(backend, inputs, results, fill) or _REFUSED
    else:
        fill(results)
    return results


def _record(backend: Backend, inputs: list[Any], results: list[Tensor], fill: Any) -> Recording | None:
    outer, recording = backend.recording, Recording(inputs, results)
    try:
        with recording as backend.recording:
            fill(results)
    finally:
        backend.recording = outer
    small = sum(tensor.nbytes for tensor in recording.scratch.values()) <= MOST_SCRATCH
    same = recording.addresses == _addresses((*inputs, *results))  # `fill` may replace a result.
    return recording if recording.complete and small and same else None


def clear(backend: Backend, tensor: Tensor) -> Tensor:
    """Fill with zeros, in a way that can be replayed."""
    size, recording = tensor.nbytes, backend.recording
    if backend.cuda or size > 1 << 23:
        return tensor.zero_()

    def step() -> Step:
        own, place = tensor.data_ptr(), recording and recording.place(tensor)
        return lambda addresses: not ctypes.memset(own if place is None else addresses[place], 0, size)

    if size:
        recording.add(step) if recording else step()([])
    return tensor


def check(backend: Backend, flags: Tensor, failed: Callable[[list[int]], bool]) -> bool:
    """`failed` of the flattened `flags`, for which a GPU waits. If true in a replay, the call starts
    afresh."""
    recording = backend.recording

    def step() -> Step:
        values = flags.cpu().numpy().ravel()
        if recording and (recording.place(flags) is not None or failed(values.tolist())):
            recording.complete = False
        return lambda _: failed(values.tolist())

    return recording.add(step) if recording else step()([])


def holds(backend: Backend, test: Callable[..., bool], *tensors: Tensor) -> bool:
    """`test` of the tensors' addresses. If it fails in a replay, the call starts afresh."""
    recording = backend.recording
    if not recording:
        return test(*_addresses(tensors))

    def step() -> Step:
        own, places = _addresses(tensors), [recording.place(tensor) for tensor in tensors]
        return lambda now: not test(*(x if place is None else now[place] for x, place in zip(own, places)))

    failed = recording.add(step)
    recording.complete &= not failed
    return not failed
