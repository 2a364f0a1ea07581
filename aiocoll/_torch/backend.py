"""One process group's backend. From torch 2.14 it is a `Backend` of torch's; before that Python cannot derive one."""

import inspect
import itertools
import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.futures import Future
from torch.utils._pytree import tree_leaves

from .._api.completion import guarded
from .._api.dynamo import hide_calls
from .._api.embedded import EmbeddedGroup
from .._base import at_exit
from .._base.values import env
from ..errors import OpTimeoutError
from .errors import as_dist_error
from .inbox import Inbox
from .late_failures import LateFailures
from .translation import Started, Translation
from .watcher import Watcher
from .work import Backlog, Work, joined

NAME = "aiocoll"
DEVICES = ["cpu", "cuda"]
_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
HAS_PYTHON_BACKENDS = _VERSION >= (2, 14)

_c10d: Any = torch._C._distributed_c10d
_autograd: Any = torch.autograd
_Base: Any = _c10d.Backend if HAS_PYTHON_BACKENDS else object

# torch's name for each call, with Gloo's in a profile, and the argument whose shapes go there.
CALLS = {
    "allreduce": ("all_reduce", 0),
    "allreduce_sparse": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce", 0),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "allgather": ("all_gather", 1),
    "allgather_coalesced": ("all_gather", 1),
    "all_gather_single": ("all_gather", 1),
    "all_gather_single_coalesced": ("all_gather", 1),
    "gather": ("gather", 1),
    "gather_single": ("gather", 1),
    "scatter": ("scatter", 1),
    "reduce_scatter": ("reduce_scatter", 1),
    "reduce_scatter_single": ("reduce_scatter", 1),
    "reduce_scatter_single_coalesced": ("reduce_scatter", 1),
    "alltoall": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 1),
    "barrier": ("barrier", 0),
    "send": ("send", 0),
    "recv": ("recv", 0),
    "recv_anysource": ("recvAnySource", 0),
}
_MESSAGES = {"send", "recv", "recv_anysource"}
_BLOCKING_MESSAGE_CALLS = [inspect.unwrap(function).__code__ for function in (dist.send, dist.recv)]


class _Options(_c10d.Backend.Options):  # type: ignore[misc]
    def __deepcopy__(self, memo: Any) -> "_Options":  # which `split_group` needs before torch 2.14
        return _Options(NAME, self._timeout)


class _Collector(threading.local):
    works: list[Work] | None = None


_collector = _Collector()


class Backend(_Base):  # type: ignore[misc]
    """One process group's calls, which torch finds by name. It also has a method for each of `CALLS`."""

    supports_coalescing = False  # as on Gloo: `batch_isend_irecv` then gives a work for each message
    supports_shrinking = True
    supports_splitting = True

    def __init__(self, calls: EmbeddedGroup, timeout: timedelta, parent: "Backend | None" = None) -> None:
        if HAS_PYTHON_BACKENDS:
            super().__init__(calls.rank, calls.size)
        self._calls, self._watcher, self._backlog = calls, Watcher(), Backlog()
        self._translation = Translation(calls, Inbox(calls, self._watcher), timeout.total_seconds())
        program = parent.late_failures.thread if parent else threading.current_thread()
        self.late_failures: LateFailures = LateFailures(calls, program)
        self._numbers, self._number = itertools.count(1), 0
        self._batch: list[Work] | None = None
        self._pid = os.getpid()
        at_exit.after_handlers(self._finish_at_exit)

    def getBackendName(self) -> str:
        return NAME

    name = getBackendName

    @property
    def options(self) -> Any:
        return _Options(NAME, timedelta(seconds=self._translation.timeout))

    def set_timeout(self, timeout: timedelta) -> None:
        self._translation.set_timeout(timeout)

    def stats(self) -> dict[str, float]:
        return self._calls.stats()

    def _get_sequence_number_for_group(self) -> int:
        return self._number

    def _set_sequence_number_for_group(self) -> None:
        """Do nothing, since every rank counts from 0."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Do nothing: the first call on a CUDA tensor connects."""

    def new_group(self, ranks: list[int], timeout: timedelta) -> "Backend":
        try:
            return Backend(self._calls.new_group(ranks, timeout.total_seconds(), orders_streams()), timeout, self)
        except Exception as error:
            raise as_dist_error(error) from error.__cause__

    def shrink(self, ranks_to_exclude: list[int], shrink_flags: int = 0, options: Any = None) -> "Backend":
        """Make the backend of the other ranks. Those that are excluded may be dead, hung or alive."""
        timeout = options._timeout if options else timedelta(seconds=self._translation.timeout)
        if aborts := bool(shrink_flags):  # SHRINK_ABORT
            self.late_failures.before_aborting()
        ranks = sorted(set(range(self._calls.size)).difference(ranks_to_exclude))
        try:
            calls = self._calls.shrink(ranks, timeout.total_seconds(), orders_streams(), aborts)
        except Exception as error:
            raise as_dist_error(error) from error.__cause__
        self.late_failures.stop()
        return Backend(calls, timeout, self)

    @property
    def place(self) -> tuple[int, int]:
        return self._calls.rank, self._calls.size

    def split(self, store: Store, ranks: list[int], options: Any) -> "Backend | None":
        if self._calls.rank in ranks:
            return self.new_group(ranks, options._timeout)
        if _VERSION < (2, 16):  # which would crash on None. Our own process group never asks.
            raise RuntimeError("to leave ranks out of split_group(), name aiocoll as the last backend")
        return None

    def abort(self) -> None:
        self.late_failures.before_aborting()
        self._calls.abort("its process group was aborted")
        self.detach()

    def detach(self) -> None:
        """Finish its callbacks and end its threads, but leave the group to its owner."""
        at_exit.withdraw(self._finish_at_exit)
        self.late_failures.stop()
        self._watcher.close()
        self._calls.sweep()

    def shutdown(self) -> None:
        self._finish_calls()
        self._calls.close()
        self.detach()

    def _finish_at_exit(self) -> None:
        self.late_failures.stop()  # the program has ended, and reads no more
        self._finish_calls()

    def _finish_calls(self) -> None:
        if os.getpid() == self._pid:
            self._calls.finish_followed()

    @guarded
    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Name the ranks that miss a barrier. As on Gloo, rank 0 keeps the time, and the error has Gloo's words."""
        limit = usual = self._translation.timeout
        if opts.timeout is not None and opts.timeout.days >= 0:
            limit = opts.timeout.total_seconds()
        call = self._calls.barrier(timeout=max(limit, usual) if self._calls.rank else limit)
        try:
            self._work(Started([call], []), "barrier").wait()
        except OpTimeoutError as error:
            late = error.missing if wait_all_ranks else error.missing[:1]
            lead = f"Rank {error.rank} timed out in monitoredBarrier"
            if late and limit:
                lead = f"Rank{'s' * (len(late) > 1)} {', '.join(map(str, late))} failed to pass monitoredBarrier"
            raise as_dist_error(OpTimeoutError(f"{lead}: {error}", **vars(call.error))) from None

    def start_coalescing(self) -> None:
        self._batch = []

    def end_coalescing(self) -> Work:
        works, self._batch = self._batch or [], None
        return self._work(joined(works), "coalesced")

    def _work(self, started: Started, name: str) -> Work:
        number = 0
        if name not in _MESSAGES:
            self._number = number = next(self._numbers)
        work = Work(self._calls, self._watcher, self._backlog, self.late_failures, started, number, name == "barrier")
        for collected in self._batch, _collector.works:
            if collected is not None:
                collected.append(work)
        return work


def _method(name: str, title: str, inputs: int) -> Callable[..., Work]:
    translate = getattr(Translation, name)

    def call(self: Backend, *args: Any, **options: Any) -> Work:
        end_event = _begin_event(title, args[inputs : inputs + 1]) if _autograd._profiler_enabled() else None
        try:
            work = self._work(translate(self._translation, *args, **options), name)
        except Exception as error:
            self.late_failures.before_raising(error)
            raise as_dist_error(error) from error.__cause__
        # Here the call still has an owner, as it would not if Ctrl-C came in torch's code before its wait.
        if self._batch is None and _caller_blocks(name, args[-1] if args else options.get("opts")):
            work.block()
        else:
            work.may_go_unawaited()
        if end_event is not None:
            work.when_usable(end_event)
        return work

    return guarded(call)


def _caller_blocks(name: str, opts: Any) -> bool:
    """Whether torch is about to wait for this call. A message has no options to say so."""
    if name not in _MESSAGES:
        return not getattr(opts, "asyncOp", True)
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame is not None and frame.f_back is not None and frame.f_back.f_code in _BLOCKING_MESSAGE_CALLS


def _begin_event(title: str, inputs: Any) -> Callable[[], None]:
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    event = _autograd._record_function_with_args_enter(f"{NAME}:{title}", *tensors)
    ended: Future[None] = Future()  # through which another thread can end it in this thread's profiler
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)
    return lambda: ended.set_result(None)


for _name, _event in CALLS.items():
    setattr(Backend, _name, _method(_name, *_event))
hide_calls(Backend)
hide_calls(Work)


def collect_works(works: list[Work] | None) -> list[Work] | None:
    """Have this thread add each work that it makes to `works`. Returns the list that it used before."""
    before, _collector.works = _collector.works, works
    return before


def orders_streams() -> bool:
    """Whether a GPU call's `wait()` may return at its launch, as it may unless torch's own switch is on."""
    return env("TORCH_NCCL_BLOCKING_WAIT").lower() not in ("1", "y", "yes", "t", "true")
