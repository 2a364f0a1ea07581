"""What CUDA's driver says of a graph that is being captured."""

import contextlib
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_uint64, c_void_p, pointer

from .._engine import gate_callback
from .._model.cuda import check, driver

_HOST_NODE = 3


def capture_of(stream: int) -> tuple[int, c_void_p]:
    """Return the id of a stream's capture, and its graph."""
    status, number, graph = c_int(), c_uint64(), c_void_p()
    found = pointer(status), pointer(number), pointer(graph)
    check(driver().cuStreamGetCaptureInfo_v2(c_void_p(stream), *found, None, None), "looking at a capture")
    return number.value, graph


@contextlib.contextmanager
def gating_callbacks(stream: int, alarm: int) -> Iterator[None]:
    """Have the host callbacks that the block captures do nothing, once the int at `alarm` is set.

    NCCL's hand work to its network thread. After an abort that thread is gone, and they would soon wait for ever.
    """
    graph = capture_of(stream)[1]
    before = _nodes_of(graph)
    yield
    for node in map(c_void_p, _nodes_of(graph) - before):
        kind, callback = c_int(), (c_size_t * 2)()  # a function and its argument
        check(driver().cuGraphNodeGetType(node, pointer(kind)), "looking at a graph")
        if kind.value == _HOST_NODE:
            check(driver().cuGraphHostNodeGetParams(node, callback), "looking at a graph")
            callback[:] = list(gate_callback(alarm, *callback))
            check(driver().cuGraphHostNodeSetParams(node, callback), "changing a graph")


def _nodes_of(graph: c_void_p) -> set[int]:
    count = c_size_t()
    check(driver().cuGraphGetNodes(graph, None, pointer(count)), "looking at a graph")
    nodes = (c_size_t * count.value)()
    check(driver().cuGraphGetNodes(graph, nodes, pointer(count)) if nodes else 0, "looking at a graph")
    return set(memoryview(nodes).cast("B").cast("P"))
