"""Starts a call that has passed its checks, and has the engine's binding learn to start the next like it alone."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, cast

from .._base.values import DEFAULT, Default, Duration, seconds
from .._engine import FINISHED, SNAPSHOT, EventQueue, Repeatable, Shortcuts
from .._model.arrays import Array, as_array, describe_on_device, maker_of, source_of, wire_view
from .._model.collectives import BARRIER
from .._model.spec import Spec
from .._plans.program import Program
from ..errors import GroupError
from .dispatcher import Dispatcher
from .request import COMPUTED, Request, value_of

R = TypeVar("R", covariant=True)
_Method = TypeVar("_Method", bound=Callable[..., Any])
Timeout: TypeAlias = Duration | Default

CALLED_BY_SHORTCUTS = "_describe", "_limit", "_waiter", "_repeat_offloaded", "_started"


class SpentGroupError(GroupError, RuntimeError):
    """Closed by `admit` or by an elastic job. A `GroupError` too, so that other tasks hear of that as of a fault."""


class Waiter(Protocol[R]):
    """One way of waiting. For each call one of the two methods is used, and gives what the caller gets."""

    events: EventQueue

    def ended(self, value: Any, error: Exception | None, slowly: bool = False) -> R:
        """The call ended within its start. If `slowly`, a loop's other tasks are due a turn."""

    def track(self, request: Request) -> R:
        """Its end will come to `events`."""


def repeatable(method: _Method) -> _Method:
    """For a call that ends in `_submit`, and whose checks depend on nothing but its arguments and the group's ranks."""
    return cast(_Method, Repeatable(method))


class Starter(Generic[R]):
    __slots__ = ("__dict__", "__weakref__", "_shortcuts")  # a slot is the quickest for the binding to read
    _orders_streams = False  # whether a caller's stream may go on from a GPU call's launch, before the call has ended

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._core = dispatcher, dispatcher.local.core
        self._op_timeout = dispatcher.runtime.options.op_timeout
        self._shortcuts = Shortcuts(self._core, self._op_timeout)

    def _waiter(self) -> Waiter[R]:
        raise NotImplementedError

    def _limit(self, timeout: Timeout) -> float:
        return self._op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")

    def _describe(self, x: Any) -> tuple[str, int, int] | None:
        return describe_on_device(x)

    def _submit(
        self,
        spec: Spec,
        inputs: list[Array],
        outputs: list[Array],
        flags: int,
        timeout: Timeout,
        result: Any,
        ignored: Any = None,
    ) -> R:
        """Start a checked call, on the engine or a backend. With IN_PLACE the `outputs` are its inputs too."""
        dispatcher, arrays = self._dispatcher, inputs + outputs
        source: Any
        if spec.collective is not BARRIER and (executor := dispatcher.executor_for(arrays)):
            if spec.compress:
                raise ValueError(
                    f"compress is for arrays on the CPU, and the backend {executor.name!r} does not offer it"
                )
            program = dispatcher.program(spec, backend=executor.name, ordered=executor.ordered)
            source, target = executor.job(spec, inputs, outputs, bool(flags & SNAPSHOT), self._orders_streams), arrays
            flags &= COMPUTED
        else:
            program = dispatcher.program(spec)
            source, target = list(map(wire_view, inputs)), list(map(wire_view, outputs))
        given = list(map(source_of, inputs)), list(map(source_of, outputs))
        self._shortcuts.learn(program, *given, flags, result, ignored, maker_of)
        return self._start(program, source, target, flags, timeout, result)

    def _repeat_offloaded(
        self, program: Program, inputs: list[Any], outputs: list[Any], limit: float, result: Any
    ) -> R:
        read, written = [as_array(x, "x") for x in inputs], [as_array(x, "out" if inputs else "x") for x in outputs]
        job = self._dispatcher.executor().job(program.spec, read, written, False, self._orders_streams)
        return self._start(program, job, read + written, 0, limit, result)

    def _start(self, program: Program, source: Any, target: Any, flags: int, timeout: Timeout, result: Any) -> R:
        limit, waiter = self._limit(timeout), self._waiter()
        try:
            id = self._core.start(program.call, source, target, flags, limit, waiter.events)
        except RuntimeError as error:
            local = self._dispatcher.local
            if not (local.successor or local.lineage.latest.leaving):
                raise
            if not local.recovered:
                raise SpentGroupError(*error.args) from None
        else:
            return self._started(id, waiter, program, source, target, flags, result)
        return waiter.ended(None, self._dispatcher.local.faults.error(), True)  # or a retry would spin

    def _started(
        self, id: int, waiter: Waiter[R], program: Program, source: Any, target: Any, flags: int, result: Any
    ) -> R:
        if id == FINISHED and not flags & COMPUTED:
            return waiter.ended(result, None)
        if id <= FINISHED:
            return waiter.ended(*value_of(result, flags, None), True)
        return waiter.track(Request(self._dispatcher, program, source, target, flags, result, waiter.events, id))
