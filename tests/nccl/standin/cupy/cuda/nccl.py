"""NCCL between processes, over Unix sockets, with the habits that make the real one hard to use.

Creation blocks until all ranks come and cannot be interrupted. The first collective, and the first message with a peer,
block the caller until the peer makes it too. A kernel whose peer is late or dead hangs. `abort` ends it, and it then
looks like a success. Float min and max drop NaN.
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
from multiprocessing.connection import Client, Listener

import ml_dtypes
import numpy as np

from . import Device, launch

available = True
_TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", ml_dtypes.bfloat16]
_UFUNCS = [np.add, np.multiply, np.fmax, np.fmin, np.add]
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
globals().update({f"NCCL_{np.dtype(dtype).name.upper()}": code for code, dtype in enumerate(_TYPES)})

alive = set()  # for tests: the communicators not yet aborted or destroyed
_group = threading.local()


class NcclError(RuntimeError):
    pass


class _Aborted(Exception):
    pass


def get_unique_id():
    return secrets.token_bytes(128)


def groupStart():
    _group.calls = []


def groupEnd():
    calls = vars(_group).pop("calls")
    if calls:
        calls[0][0]._launch(calls)


def _at(address, count, datatype):
    dtype = np.dtype(_TYPES[datatype])
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


def _kernel(method):
    """The method runs on the stream: up to its `yield` with the others of its group, and then the rest."""

    def enqueue(self, *arguments):
        assert all(isinstance(argument, int) for argument in arguments)
        peer = arguments[3] if method.__name__ in ("send", "recv") else None
        call = self, peer, method(self, *arguments[:-1]), arguments[-1]
        _group.calls.append(call) if hasattr(_group, "calls") else self._launch([call])

    return enqueue


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert len(commId) == 128
        self._rank, self._ranks, self._device = rank, range(ndev), Device().id
        self._inbox, self._links, self._met = collections.defaultdict(queue.SimpleQueue), {}, set()
        self._dead, self._lost, self._lock = False, False, threading.Lock()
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
        places = self._swap("place", (os.environ.get("NCCL_HOSTID"), self._device))
        if len(set(places)) < ndev:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: invalid usage")
        alive.add(self)

    def _listen(self, peer):
        with contextlib.suppress(EOFError, OSError):
            while message := self._links[peer].recv():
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
            with contextlib.suppress(OSError):
                self._links[peer].send((topic, value))

    def _hear(self, peer, topic):
        if (value := self._box(peer, topic).get()) is _Aborted:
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
        new = {peer for _, peer, _, _ in calls} - self._met
        self._met |= new
        try:
            if None in new:
                self._swap("meet all", True)
            for peer in new - {None}:
                self._tell(peer, "meet", True)
            for peer in new - {None}:
                self._hear(peer, "meet")
        except _Aborted:
            raise NcclError("NCCL_ERROR_INTERNAL_ERROR: internal error") from None
        launch(self._run, [steps for _, _, steps, _ in calls], stream=calls[0][3])

    def _run(self, kernels):
        with contextlib.suppress(_Aborted), np.errstate(all="ignore"):
            for steps in kernels * 2:
                next(steps, None)

    def _collect(self, address, count, datatype):
        parts = self._swap("collective", (datatype, _at(address, count, datatype).tobytes()))
        assert {(kind, len(part)) for kind, part in parts} == {(datatype, len(parts[0][1]))}, "the real one would hang"
        return [np.frombuffer(part, _TYPES[datatype]) for _, part in parts]

    def _reduced(self, address, count, datatype, op):
        total = functools.reduce(_UFUNCS[op], self._collect(address, count, datatype))
        return total / len(self._ranks) if op == NCCL_AVG else total

    @_kernel
    def allReduce(self, sendbuf, recvbuf, count, datatype, op):
        yield
        _at(recvbuf, count, datatype)[:] = self._reduced(sendbuf, count, datatype, op)

    @_kernel
    def reduce(self, sendbuf, recvbuf, count, datatype, op, root):
        yield
        total = self._reduced(sendbuf, count, datatype, op)
        if root == self._rank:
            _at(recvbuf, count, datatype)[:] = total

    @_kernel
    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op):
        yield
        total = self._reduced(sendbuf, recvcount * len(self._ranks), datatype, op)
        _at(recvbuf, recvcount, datatype)[:] = total.reshape(-1, recvcount)[self._rank]

    @_kernel
    def broadcast(self, sendbuff, recvbuff, count, datatype, root):
        yield
        _at(recvbuff, count, datatype)[:] = self._collect(sendbuff, count, datatype)[root]

    @_kernel
    def allGather(self, sendbuf, recvbuf, count, datatype):
        yield
        _at(recvbuf, count * len(self._ranks), datatype)[:] = np.concatenate(self._collect(sendbuf, count, datatype))

    @_kernel
    def send(self, sendbuf, count, datatype, peer):
        self._tell(peer, "message", _at(sendbuf, count, datatype).tobytes())
        yield

    @_kernel
    def recv(self, recvbuf, count, datatype, peer):
        yield
        message = np.frombuffer(self._hear(peer, "message"), _TYPES[datatype])
        assert message.size == count, "the real one would hang"
        _at(recvbuf, count, datatype)[:] = message

    def check_async_error(self):
        if self._dead or self._lost:
            raise NcclError("NCCL_ERROR_REMOTE_ERROR: remote process exited or there was a network error")

    def abort(self):
        with self._lock:
            self._dead = True
            for box in self._inbox.values():
                box.put(_Aborted)
        alive.discard(self)

    def destroy(self):
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.send(None)
        self.abort()
