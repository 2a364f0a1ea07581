"""Has torch and CuPy raise in place of replaying a graph that holds calls of a group that has ended."""

import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from ..errors import DeviceError
from .captures import capture_of

# For each group, the block within which to launch a replay, with the number of its calls in the graph.
_Check: TypeAlias = Callable[[int], contextlib.AbstractContextManager[None]]
_Checks: TypeAlias = collections.Counter[_Check]

_by_capture: dict[int, _Checks] = collections.defaultdict(collections.Counter)


def add_call(stream: int, replaying: _Check) -> None:
    """Note a call in this stream's capture."""
    _wrap_cupy(sys.modules["cupy"])
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        _wrap_torch(torch)
    _by_capture[capture_of(stream)[0]][replaying] += 1


def _replay(checks: _Checks, launch: Callable[..., None], *arguments: Any) -> None:
    with contextlib.ExitStack() as stack:
        for replaying, calls in checks.items():
            stack.enter_context(replaying(calls))
        launch(*arguments)


def _take_checks(stream: int) -> _Checks:
    try:
        return _by_capture.pop(capture_of(stream)[0], _Checks())
    except DeviceError:  # the capture has gone wrong, as its library is about to say
        return _Checks()


class CheckedGraph:
    """Stands for a graph of CuPy's, whose class cannot be changed."""

    def __init__(self, graph: Any, checks: _Checks) -> None:
        self.__wrapped__, self._checks = graph, checks

    def launch(self, stream: Any = None) -> None:
        _replay(self._checks, self.__wrapped__.launch, stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


@functools.cache
def _wrap_cupy(cupy: Any) -> None:
    usual = cupy.cuda.Stream.end_capture

    @functools.wraps(usual)
    def end_capture(self: Any) -> Any:
        checks = _take_checks(self.ptr)
        return CheckedGraph(usual(self), checks) if checks else usual(self)

    cupy.cuda.Stream.end_capture = end_capture


@functools.cache
def _wrap_torch(torch: Any) -> None:
    graph_type, by_graph = torch.cuda.CUDAGraph, weakref.WeakKeyDictionary[Any, _Checks]()
    usual_end, usual_replay = graph_type.capture_end, graph_type.replay

    @functools.wraps(usual_end)
    def capture_end(self: Any) -> None:
        by_graph[self] = _take_checks(torch.cuda.current_stream().cuda_stream)
        usual_end(self)

    @functools.wraps(usual_replay)
    def replay(self: Any) -> None:
        _replay(checks, usual_replay, self) if (checks := by_graph.get(self)) else usual_replay(self)

    graph_type.capture_end, graph_type.replay = capture_end, replay
