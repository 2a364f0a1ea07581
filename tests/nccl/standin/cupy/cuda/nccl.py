"""NCCL between processes, over Unix sockets, with the habits that make the real one hard to use.

Creation blocks until all ranks come, and cannot be interrupted. So do the first message each way with a peer and,
unless NCCL_RUNTIME_CONNECT=0, the first small collective and the first large one. No thread may be inside a
communicator that is aborted. A kernel whose peer is late or dead hangs. `abort` ends it, and it then looks like a
success. With NCCL_LAUNCH_ORDER_IMPLICIT=1 a device runs its NCCL kernels in the order of their launches, and without it
the caller must order them. A process reads each variable once. What has been sent stays with the sender until it is
received. Float min and max drop NaN, and one rank's average an element. NCCL_ALGO=NVLS orders blocks by GPU.
`abort` returns only once the graphs that hold its calls have gone.
"""

import collections
import contextlib
import ctypes
import functools
import os
import queue
import secrets
import threading
import time
import weakref
from multiprocessing.connection import Client, Listener

import ml_dtypes
import numpy as np

from .. import _rules
from . import Device, _buses, _launch, _streams, _visible

available = True
_DESTROY_PATIENCE = 2.0
_LARGE = 1 << 16  # bytes from which a collective takes another algorithm
_TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", ml_dtypes.bfloat16]
_UFUNCS = [np.add, np.multiply, np.fmax, np.fmin, np.add]
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
globals().update({f"NCCL_{np.dtype(dtype).name.upper()}": code for code, dtype in enumerate(_TYPES)})

_alive, _launches = set(), []  # for tests: the communicators not yet aborted or destroyed, and each launch's calls
_last_kernel = {}  # by device
_group = threading.local()


class NcclError(RuntimeError):
    pass


class _Aborted(Exception):
    pass


@functools.cache
def _parameter(name):
    return os.environ.get(name)


def get_unique_id():
    return secrets.token_bytes(128)


def groupStart():
    _group.calls = []


def groupEnd():
    calls = vars(_group).pop("calls")
    if calls:
        calls[0].communicator._launch(calls)


def _at(address, count, datatype):
    dtype = np.dtype(_TYPES[datatype])
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


def _span(address, count, datatype):
    return address, address + count * np.dtype(_TYPES[datatype]).itemsize


_Call = collections.namedtuple("_Call", "communicator name peer again steps reads writes stream")
_Kernel = collections.namedtuple("_Kernel", "communicator history tick ended")


def _kernel(method):
    """The method yields what it reads and writes. The rest runs on the stream, a step at a time for all of a group."""

    def enqueue(self, *arguments):
        assert all(isinstance(argument, int) for argument in arguments)
        peer = arguments[3] if method.__name__ in ("send", "recv") else None
        steps = (again := functools.partial(method, self, *arguments[:-1]))()
        call = _Call(self, method.__name__, peer, again, steps, *next(steps), arguments[-1])
        _group.calls.append(call) if hasattr(_group, "calls") else self._launch([call])

    return enqueue


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert len(commId) == 128
        self._rank, self._ranks, self._device = rank, range(ndev), Device().id
        self._inbox, self._links, self._met = collections.defaultdict(queue.SimpleQueue), {}, set()
        self._outbox = collections.defaultdict(queue.SimpleQueue)
        self._dead, self._lost, self._inside, self._lock = False, False, False, threading.Lock()
        if _parameter("NCCL_RUNTIME_CONNECT") == "0":
            self._met |= {"small", "large"}
        self._graphs = weakref.WeakSet()
        self._sending = [threading.Lock() for _ in range(ndev)]
        address = f"\0standin-{commId[:12].hex()}-"
        with Listener(address + str(rank), "AF_UNIX", backlog=ndev) as listener:
            for peer in range(rank):
                while peer not in self._links:
                    try:
                        self._links[peer] = Client(address + str(peer), "AF_UNIX")
                    except ConnectionRefusedError:
                        time.sleep(0.002)
                self._links[peer].send(rank)
            for _ in range(rank + 1, ndev):
                link = listener.accept()
                self._links[link.recv()] = link
        for peer in self._links:
            threading.Thread(target=self._listen, args=(peer,), daemon=True).start()
        places = self._swap("place", (host := os.environ.get("NCCL_HOSTID"), _visible[self._device]))
        if len(set(places)) < ndev:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: invalid usage")
        if any(gpu not in _visible for its_host, gpu in places if its_host == host):
            raise NcclError("NCCL_ERROR_UNHANDLED_CUDA_ERROR: unhandled cuda error")
        self._block_order = list(self._ranks)
        if _parameter("NCCL_ALGO") == "NVLS" and ndev > 2:
            self._block_order.sort(key=lambda rank: _buses[places[rank][1]])
        _alive.add(self)

    def _listen(self, peer):
        with contextlib.suppress(EOFError, OSError):
            while message := self._links[peer].recv():
                if message[0] == "fetch":  # not from this thread, which must go on reading
                    answer = peer, "message", self._outbox[peer].get()
                    threading.Thread(target=self._tell, args=answer, daemon=True).start()
                else:
                    self._box(peer, message[0]).put(message[1])
            return
        self._lost = True

    def _box(self, peer, topic):
        with self._lock:
            if self._dead:
                self._inbox[peer, topic].put(_Aborted)
            return self._inbox[peer, topic]

    def _tell(self, peer, topic, value):
        if peer == self._rank:
            self._box(peer, topic).put(value)
        elif not self._dead:
            with contextlib.suppress(OSError), self._sending[peer]:
                self._links[peer].send((topic, value))

    def _hear(self, peer, topic):
        if (value := self._box(peer, topic).get()) is _Aborted or self._dead:
            raise _Aborted
        return value

    def _swap(self, topic, value):
        for peer in self._ranks:
            self._tell(peer, topic, value)
        return [self._hear(peer, topic) for peer in self._ranks]

    def _launch(self, calls):
        if self._dead:
            raise NcclError("NCCL_ERROR_INVALID_ARGUMENT: invalid argument")
        assert Device().id == self._device
        self._inside = True
        try:
            # A thread that may never return has to be one of its own.
            with contextlib.nullcontext() if self._connect(calls) else _rules.launching_nccl(self._device):
                self._enqueue(calls)
        finally:
            self._inside = False

    def _connect(self, calls):
        """Wait for the peers that these calls are the first to need, and return whether there were any."""
        new = sorted({(call.name, call.peer) for call in calls if call.peer is not None} - self._met)
        sizes = [end - start for call in calls if call.peer is None for start, end in call.reads]
        algorithms = {"small" if size < _LARGE else "large" for size in sizes} - self._met
        self._met |= {*new, *algorithms}
        if algorithms:
            self._swap("meet all", True)
        for name, peer in new:
            self._tell(peer, f"meet to {name}", True)
        for name, peer in new:
            self._hear(peer, "meet to recv" if name == "send" else "meet to send")
        return bool(new or algorithms) and len(self._ranks) > 1

    def _enqueue(self, calls):
        if (graph := _streams[calls[0].stream]._graph) is not None:
            self._graphs.add(graph)
            return graph._steps.append(functools.partial(self._replay, calls))
        _launches.append([call.name for call in calls])
        before, ended = _last_kernel.get(self._device), threading.Event()
        is_ordered = _parameter("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"
        reads, writes = ([span for call in calls for span in getattr(call, kind)] for kind in ("reads", "writes"))
        kernel = functools.partial(self._run, [call.steps for call in calls], before if is_ordered else None, ended)
        history = _launch(kernel, reads, writes, calls[0].stream)
        if before and not (is_ordered or before.communicator is self or before.ended.is_set()):
            _rules.require_order(history, before.history, before.tick)
        _last_kernel[self._device] = _Kernel(self, history, history.clock[history], ended)

    def _replay(self, calls, stream):
        kernels = [call.again() for call in calls]
        reads, writes = ([span for spans in each for span in spans] for each in zip(*map(next, kernels), strict=True))
        _launch(functools.partial(self._run, kernels, None, threading.Event()), reads, writes, stream)

    def _run(self, kernels, before, ended):
        if before is not None:
            before.ended.wait()
        with contextlib.suppress(_Aborted), np.errstate(all="ignore"):
            for steps in kernels * 2:
                next(steps, None)
        ended.set()

    def _collect(self, address, count, datatype):
        parts = self._swap("collective", (datatype, _at(address, count, datatype).tobytes()))
        assert {(kind, len(part)) for kind, part in parts} == {(datatype, len(parts[0][1]))}, "the real one would hang"
        return [np.frombuffer(part, _TYPES[datatype]) for _, part in parts]

    def _reduced(self, address, count, datatype, op):
        total = functools.reduce(_UFUNCS[op], self._collect(address, count, datatype))
        return total / len(self._ranks) if op == NCCL_AVG else total

    @_kernel
    def allReduce(self, sendbuf, recvbuf, count, datatype, op):
        yield [_span(sendbuf, count, datatype)], [_span(recvbuf, count, datatype)]
        yield
        written = count - (op == NCCL_AVG and len(self._ranks) == 1)
        _at(recvbuf, count, datatype)[:written] = self._reduced(sendbuf, count, datatype, op)[:written]

    @_kernel
    def reduce(self, sendbuf, recvbuf, count, datatype, op, root):
        yield [_span(sendbuf, count, datatype)], [_span(recvbuf, count * (root == self._rank), datatype)]
        yield
        total = self._reduced(sendbuf, count, datatype, op)
        if root == self._rank:
            _at(recvbuf, count, datatype)[:] = total

    @_kernel
    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op):
        yield [_span(sendbuf, recvcount * len(self._ranks), datatype)], [_span(recvbuf, recvcount, datatype)]
        yield
        total = self._reduced(sendbuf, recvcount * len(self._ranks), datatype, op)
        _at(recvbuf, recvcount, datatype)[:] = total.reshape(-1, recvcount)[self._block_order.index(self._rank)]

    @_kernel
    def broadcast(self, sendbuff, recvbuff, count, datatype, root):
        stays = root == self._rank and sendbuff == recvbuff
        yield [_span(sendbuff, count, datatype)], [_span(recvbuff, count * (not stays), datatype)]
        yield
        _at(recvbuff, count, datatype)[:] = self._collect(sendbuff, count, datatype)[root]

    @_kernel
    def allGather(self, sendbuf, recvbuf, count, datatype):
        yield [_span(sendbuf, count, datatype)], [_span(recvbuf, count * len(self._ranks), datatype)]
        yield
        blocks = self._collect(sendbuf, count, datatype)
        _at(recvbuf, count * len(blocks), datatype)[:] = np.concatenate([blocks[rank] for rank in self._block_order])

    @_kernel
    def send(self, sendbuf, count, datatype, peer):
        yield [_span(sendbuf, count, datatype)], []
        self._outbox[peer].put(_at(sendbuf, count, datatype).tobytes())
        self._tell(peer, "sent", True)

    @_kernel
    def recv(self, recvbuf, count, datatype, peer):
        yield [], [_span(recvbuf, count, datatype)]
        yield
        self._hear(peer, "sent")
        self._tell(peer, "fetch", True)
        message = np.frombuffer(self._hear(peer, "message"), _TYPES[datatype])
        assert message.size == count, "the real one would hang"
        _at(recvbuf, count, datatype)[:] = message

    def check_async_error(self):
        if self._dead or self._lost:
            raise NcclError("NCCL_ERROR_REMOTE_ERROR: remote process exited or there was a network error")

    def abort(self):
        if self._inside:
            _rules.forbid("an abort with a thread inside, which frees what that thread uses")
        with self._lock:
            self._dead = True
            for box in self._inbox.values():
                box.put(_Aborted)
        while self._graphs and len(self._ranks) > 1:
            time.sleep(0.01)
        _alive.discard(self)

    def destroy(self):
        """It waits for the other ranks of the host, which are all of them."""
        if self._dead:
            return
        alone = threading.Timer(_DESTROY_PATIENCE, _rules.forbid, ["a lone destroy, which waits for the other ranks"])
        alone.start()
        self._swap("destroy", True)
        alone.cancel()
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.send(None)
        self.abort()
