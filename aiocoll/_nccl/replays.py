"""Has torch and CuPy replay a graph through each group that has calls in it, so that a replay is a call too."""

import collections
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from .._backends.operation import Replayer
from ..errors import DeviceError
from .captures import capture_of


class Part:
    """One group's calls in one graph. All ranks give it the same `number`, and `pool` numbers its scratch memory."""

    def __init__(self, number: int, replayer: Replayer, pool: int) -> None:
        self._number, self._replayer, self._timeout, self.pool = number, replayer, 0.0, pool

    def allow(self, timeout: float) -> None:
        """Give a replay at least this long."""
        self._timeout = max(self._timeout, timeout)

    def around(self, launch: Callable[[], None], stream: int) -> Callable[[], None]:
        return functools.partial(self._replayer, launch, stream, self._number, self._timeout)


_Parts: TypeAlias = dict[object, Part]  # by group

_by_capture: dict[int, _Parts] = collections.defaultdict(dict)


def parts_of(stream: int) -> _Parts:
    """Return those of this stream's capture, to be added to."""
    _wrap_cupy(sys.modules["cupy"])
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        _wrap_torch(torch)
    return _by_capture[capture_of(stream)[0]]


def _take_parts(stream: int) -> list[Part]:
    try:
        return list(_by_capture.pop(capture_of(stream)[0], {}).values())
    except DeviceError:  # the capture has gone wrong, as its library is about to say
        return []


def _replay(parts: list[Part], launch: Callable[[], None], stream: int) -> None:
    for part in parts:
        launch = part.around(launch, stream)
    launch()


class WatchedGraph:
    """Stands for a graph of CuPy's, whose class cannot be changed."""

    def __init__(self, graph: Any, parts: list[Part]) -> None:
        self.__wrapped__, self._parts = graph, parts

    def launch(self, stream: Any = None) -> None:
        stream = sys.modules["cupy"].cuda.get_current_stream() if stream is None else stream
        _replay(self._parts, functools.partial(self.__wrapped__.launch, stream), stream.ptr)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


@functools.cache
def _wrap_cupy(cupy: Any) -> None:
    usual = cupy.cuda.Stream.end_capture

    @functools.wraps(usual)
    def end_capture(self: Any) -> Any:
        parts = _take_parts(self.ptr)
        return WatchedGraph(usual(self), parts) if parts else usual(self)

    cupy.cuda.Stream.end_capture = end_capture


@functools.cache
def _wrap_torch(torch: Any) -> None:
    graph_type, by_graph = torch.cuda.CUDAGraph, weakref.WeakKeyDictionary[Any, tuple[list[Part], int]]()
    usual_end, usual_replay = graph_type.capture_end, graph_type.replay

    @functools.wraps(usual_end)
    def capture_end(self: Any) -> None:
        stream = torch.cuda.current_stream()
        by_graph[self] = _take_parts(stream.cuda_stream), stream.device_index
        usual_end(self)

    @functools.wraps(usual_replay)
    def replay(self: Any) -> None:
        parts, device = by_graph.get(self, ([], 0))
        if parts:
            _replay(parts, functools.partial(usual_replay, self), torch._C._cuda_getCurrentRawStream(device))
        else:
            usual_replay(self)

    graph_type.capture_end, graph_type.replay = capture_end, replay
