"""Starts a call that has passed its checks, and has the engine's binding learn to start the next like it alone."""

from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar, cast

from .._backends.operation import Operation, Replayer
from .._base.values import DEFAULT, Default, Duration, seconds
from .._engine import COMPUTED, SNAPSHOT, Guarded, Shortcuts, StartFlag
from .._model.arrays import Array, describe_on_device, increment_versions, wire_view
from .._model.keys import CallKey, read_key
from .._model.spec import Shape, Spec
from .._plans.program import Program
from ..errors import GroupError
from .completion import Completion
from .dispatcher import Dispatcher

R = TypeVar("R", covariant=True)
_Method = TypeVar("_Method", bound=Callable[..., Any])
Timeout: TypeAlias = Duration | Default

CALLED_BY_SHORTCUTS = "_describe", "_limit", "_loop_waiter", "_prepare_again", "_hand_over", "_keep_track"


class SpentGroupError(GroupError, RuntimeError):
    """Closed after a fault, by `admit` or by a job. A `GroupError` too, so that other tasks hear of it as of one."""


def repeatable(method: _Method) -> _Method:
    """As `guarded`, for a call that its shortcuts `learn`. Its checks may depend only on arguments and ranks."""
    parameters = method.__code__.co_varnames[: method.__code__.co_argcount]
    places = {f"{name}_at": parameters.index(name) for name in ("tag", "obj") if name in parameters}
    return cast(_Method, Guarded(method, repeatable=True, **places))


class Starter(Generic[R]):
    """Each way of waiting is a subclass, which turns a call's `Completion` into the `R` that the caller gets."""

    __slots__ = ("__dict__", "__weakref__", "_shortcuts")  # a slot is the quickest for the binding to read
    _orders_streams = False  # whether a caller's stream may go on from a GPU call's launch, before the call has ended

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._core = dispatcher, dispatcher.local.core
        self._op_timeout = dispatcher.runtime.options.op_timeout
        self._shortcuts = Shortcuts(self._core, dispatcher, Completion, self._op_timeout)

    def _hand_over(self, call: Completion) -> R:
        """Wait for a call that has started, or have a queue hold it until it ends. The binding makes futures itself."""
        raise NotImplementedError

    def _replayer(self) -> Replayer:
        """Return what replays the graphs in which its calls are captured."""
        raise NotImplementedError

    def _limit(self, timeout: Timeout) -> float:
        return self._op_timeout if timeout is DEFAULT else seconds(timeout, "timeout")

    def _describe(self, x: Any) -> tuple[int, int, int, int, Shape] | bool:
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
        key: CallKey = None,
    ) -> R:
        """Start a checked call, on the engine or a backend. With IN_PLACE the `outputs` are its inputs too."""
        dispatcher, arrays = self._dispatcher, inputs + outputs
        source: Any
        if executor := dispatcher.executor_for(arrays, _unknown_to_backends(spec)):
            if spec.compress and not executor.compresses:
                raise ValueError(f"compress is for aiocoll's own backends, and {executor.name!r} does not offer it")
            program = dispatcher.program(spec, backend=executor.name, ordered=executor.orders_messages or spec.peer < 0)
            source = executor.prepare(program, inputs, outputs, bool(flags & SNAPSHOT), self._orders_streams)
            target = arrays
            flags &= COMPUTED
        else:
            program = dispatcher.program(spec)
            source, target = list(map(wire_view, inputs)), list(map(wire_view, outputs))
        increment_versions(outputs)
        given = [array.source for array in inputs], [array.source for array in outputs]
        self._shortcuts.learn(program, *given, flags, result, ignored, program.sizing, spec.collective.reduces)
        if executor and source.is_captured:  # which must be in its graph before the caller adds more
            program = dispatcher.program(spec, backend=f"{executor.name} in a CUDA graph", ordered=True)
            source.replay_by(self._replayer(), self._limit(timeout))
            flags |= StartFlag.AT_ONCE
        return self._start(program, source, target, flags, timeout, result, key)

    def _prepare_again(
        self, program: Program, arrays: list[Any], inputs: int, addresses: list[int]
    ) -> Operation | None:
        """Return the operation of a backend's call that the shortcuts know, or None to have it checked in full."""
        operation = self._dispatcher.executor().prepare_again(program, arrays, inputs, addresses, self._orders_streams)
        return None if operation.is_captured else operation

    def _start(
        self, program: Program, source: Any, target: Any, flags: int, timeout: Timeout, result: Any, key: CallKey = None
    ) -> R:
        given: R = self._shortcuts.start(
            self, program, source, target, flags, self._limit(timeout), result, read_key(key)
        )
        return given

    def _on_closed(self, program: Program, why: str) -> R:
        """Refuse a call on a closed group, or else fail it with the error that broke that."""
        local = self._dispatcher.local
        if not self._keeps_its_error():
            raise SpentGroupError(why) if local.is_spent else RuntimeError(why)
        given: R = self._shortcuts.fail(self, program)
        return given

    def _keeps_its_error(self) -> bool:
        """Whether the group, which is closed, still fails its calls with the error that broke it."""
        return self._dispatcher.local.recovered


def _unknown_to_backends(spec: Spec) -> str:
    if spec.offered is not None:
        return f"{spec.name} that finds its own counts"
    return spec.name if spec.collective.prefix else ""
