"""Calls that start in any thread, with no loop, and give their completions. torch's `Work` is built on them."""

import weakref
from collections.abc import Callable

from .._backends.operation import OnSpoiled, Operation, Replayer
from .._engine import CallKind, CompletionQueue
from .._model import collectives
from .._model.spec import Spec
from .calls import Calls
from .completion import Completion, guarded
from .dispatcher import Dispatcher

_REPLAY = Spec(collectives.GRAPH_REPLAY)


class DetachedCalls(Calls[Completion]):
    """Calls that give a `Completion`, in the order of the group whose dispatcher this is given.

    If it `orders_streams`, a GPU call is usable from its launch, and the caller's stream must then `follow` it.
    """

    def __init__(self, dispatcher: Dispatcher, *, orders_streams: bool = False) -> None:
        super().__init__(dispatcher)
        self._orders_streams = orders_streams
        self._on_spoiled: OnSpoiled | None = None
        self._before_raising: Callable[[Exception], Exception] = lambda error: error
        self._ended = CompletionQueue()
        self._on_gpu: weakref.WeakValueDictionary[int, Completion] = weakref.WeakValueDictionary()

    def _hand_over(self, call: Completion) -> Completion:
        call.detach()
        self.sweep()
        if not call.ended:
            call.pin()
            is_probe = call.kind is CallKind.PROBE  # which holds no tensor, and can stay open
            call.report_to(self._ended, call.clean_up if is_probe else call.poll, False)
            if self._orders_streams and isinstance(call.source, Operation):
                self._on_gpu[id(call)] = call
                call.source.when_spoiled(self._on_spoiled)
                call.source.when_launched(call.mark_launched)
        return call

    def _replayer(self) -> Replayer:
        return self.replay_graph

    @guarded
    def replay_graph(self, launch: Callable[[], None], stream: int, number: int, timeout: float) -> None:
        """Launch a CUDA graph, and follow it with a barrier on the GPU, which gives it a call's checks and order."""
        dispatcher, executor = self._dispatcher, self._dispatcher.executor()
        if dispatcher.local.closing:  # no `GroupError`, or a loop that recovers would try it for ever
            raise RuntimeError(
                "this CUDA graph holds calls of a group that has been closed or replaced: capture it in the new one"
            )
        program = dispatcher.program(_REPLAY, f"{executor.name}, of CUDA graph {number}", True)
        operation = executor.launch_graph(program, launch, stream, self._on_spoiled if self._orders_streams else None)
        call = self.barrier() if operation is None else self._start(program, operation, [], 0, timeout, None)
        if operation is None or not self._orders_streams:
            call.wait()
            if not call.succeeded:
                raise self._before_raising(call.outcome()[1] or dispatcher.local.faults.error())

    @property
    def op_timeout(self) -> float:
        return self._op_timeout

    def order_streams(self, orders_streams: bool) -> None:
        """Change that setting, for the calls that start from now on."""
        self._orders_streams = orders_streams

    def when_spoiled(self, callback: OnSpoiled | None) -> None:
        """As in `Operation`, for the calls that start from now on."""
        self._on_spoiled = callback

    def word_refusals(self, before_raising: Callable[[Exception], Exception]) -> None:
        """Set what turns the group's error into the one that a replay of its calls raises."""
        self._before_raising = before_raising

    def sweep(self) -> None:
        """Let go of the tensors of calls that have ended, even if nobody waited for them."""
        self._ended.run()

    @property
    def is_broken(self) -> bool:
        return not self._core.working()

    def followed(self) -> list[Completion]:
        """Return the GPU calls that are running, but that the caller takes to be done."""
        running = self._running_on_gpu()
        return [call for call in running if isinstance(operation := call.source, Operation) and operation.followed_at]

    def finish_followed(self) -> None:
        """Wait for the GPU calls that the caller takes to be done, since the peers need them."""
        for call in self.followed():
            call.wait()

    def spoil_gpu_calls(self, reason: str) -> None:
        """Break the group if it has GPU calls in flight, and return once the peers know not to use their outputs."""
        if self._running_on_gpu():
            self._dispatcher.local.faults.abort(reason)
            self._dispatcher.executor().until_peers_are_warned()

    def _running_on_gpu(self) -> list[Completion]:
        calls = (reference() for reference in self._on_gpu.valuerefs())  # a copy, which is safe in any thread
        return [call for call in calls if call is not None and not call.ended]


def replayer_for(dispatcher: Dispatcher) -> Replayer:
    """Return what replays a graph of a `Group`'s calls. A failure shows in the group's next call."""
    return DetachedCalls(dispatcher, orders_streams=True).replay_graph
