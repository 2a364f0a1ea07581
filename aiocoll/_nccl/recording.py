"""A call's launch, kept so that the next like it needs only its arrays' addresses. `_engine.play` repeats it."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._model.arrays import Array
from .communicators import Call, Communicator
from .poison import Poisoner

# A function and its arguments. Among those, a tuple is an array's number and an offset, and a list stands for a tuple.
Step: TypeAlias = tuple[Callable[..., object], list[Any]]


class Recording(NamedTuple):
    calls: list[Step]
    ending: list[Step]  # which follows even if they fail
    stream: int
    turn: threading.Lock  # to hold while it plays, and for `verify`
    verify: Callable[[], None]


def addresses_of(arrays: Sequence[Array]) -> list[int] | None:
    """Return where each starts, or None unless all are contiguous."""
    if all(array.data.flags.c_contiguous for array in arrays):
        return [array.data.data.ptr for array in arrays]
    return None


def record(
    nccl: Any,
    communicator: Communicator,
    calls: Sequence[Call],
    stream: Any,
    inputs: list[Array],
    outputs: list[Array],
    poisoner: Poisoner | None,
) -> Recording | None:
    """Keep the calls just launched, unless they used other memory, or it is unclear which array an address was in."""
    spans = [(array.data.data.ptr, array.data.data.ptr + array.data.nbytes) for array in inputs + outputs]
    if any(start < end for (_, end), (start, _) in itertools.pairwise(sorted(spans))):
        return None
    starts = {start: (number, 0) for number, (start, end) in enumerate(spans) if end > start}

    def locate(address: int) -> tuple[int, int] | None:
        within = ((number, address - start) for number, (start, end) in enumerate(spans) if start <= address < end)
        return starts.get(address) or next(within, None)

    steps: list[Step] = []
    for name, *arguments in calls:
        count = 1 if name in ("send", "recv") else 2
        if None in (places := list(map(locate, arguments[:count]))):
            return None
        steps.append((getattr(communicator.handle, name), [*places, *arguments[count:], stream.ptr]))
    ending: list[Step] = []
    if len(steps) > 1:
        steps, ending = [(nccl.groupStart, []), *steps], [(nccl.groupEnd, [])]
    for number, output in enumerate(outputs, len(inputs)):
        if poisoner is not None and output.data.size:
            kernel, arguments = poisoner.guard_of(output, (number, 0), stream)
            ending.append((kernel, [arguments]))
    return Recording(steps, ending, stream.ptr, communicator.turn, communicator.handle.check_async_error)
