"""Has torch's `CUDAGraph.replay` raise if the graph holds calls of a group that has ended."""

import collections
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from .captures import capture_of

# For each group, what to tell its number of calls before a replay, with that number.
_Checks: TypeAlias = collections.Counter[Callable[[int], None]]

_by_capture: dict[int, _Checks] = collections.defaultdict(collections.Counter)
_by_graph = weakref.WeakKeyDictionary[Any, _Checks]()


def add_call(stream: int, before_replay: Callable[[int], None]) -> None:
    """Note a call in this stream's capture, in case that is torch's."""
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        _wrap(torch)
        _by_capture[capture_of(stream)[0]][before_replay] += 1


@functools.cache
def _wrap(torch: Any) -> None:
    graph_type = torch.cuda.CUDAGraph
    usual_end, usual_replay = graph_type.capture_end, graph_type.replay

    @functools.wraps(usual_end)
    def capture_end(self: Any) -> None:
        try:
            _by_graph[self] = _by_capture.pop(capture_of(torch.cuda.current_stream().cuda_stream)[0], _Checks())
        finally:
            usual_end(self)

    @functools.wraps(usual_replay)
    def replay(self: Any) -> None:
        for before_replay, calls in _by_graph.get(self, {}).items():
            before_replay(calls)
        usual_replay(self)

    graph_type.capture_end, graph_type.replay = capture_end, replay
