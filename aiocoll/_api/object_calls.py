"""The calls on objects, states and numbers, whose sizes only their senders know."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from .._base.values import DEFAULT, integer
from .._engine import COMPUTED
from .._model import collectives, states
from .._model.collectives import Collective
from .._model.keys import CallKey
from .._model.numbers import Numbers
from .._model.spec import NUMBER, Spec
from .._model.states import pack_object, unpack_object
from .completion import guarded
from .dispatcher import Dispatcher
from .starter import R, Starter, Timeout, repeatable

_Senders: TypeAlias = int | tuple[int, ...] | None  # whose object is the result, or whose are the items of a list


class ObjectCalls(Starter[R]):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self.rank, self.size = dispatcher.local.rank, dispatcher.local.size

    @repeatable
    def broadcast_object(self, obj: Any, root: int = 0, *, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Return a copy of the root's `obj`, a state that is copied at the call. Other ranks' `obj` is ignored."""
        root = self._rank(root, "root")
        own = pack_object(obj) if root == self.rank else None  # the root unpacks it too, so all get equal values
        return self._with_objects(Spec(collectives.BROADCAST_OBJECT, root=root), own, root, key, timeout)

    @repeatable
    def all_gather_object(self, obj: Any, *, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Return a list of every rank's `obj`, by rank. Each is a state that is copied at the call."""
        return self._collect(Spec(collectives.ALL_GATHER_OBJECT), obj, key, timeout)

    @repeatable
    def gather_object(self, obj: Any, root: int = 0, *, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Return on the root what `all_gather_object` does. Other ranks get None."""
        return self._collect(Spec(collectives.GATHER_OBJECT, root=self._rank(root, "root")), obj, key, timeout)

    @guarded
    def scatter_object(self, objects: Any, root: int = 0, *, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Return a copy of this rank's item of the root's `objects`, a list by rank. Other ranks' is ignored."""
        spec = Spec(collectives.SCATTER_OBJECT, root=(root := self._rank(root, "root")))
        if root != self.rank:
            return self._with_blobs(spec, None, key, timeout, functools.partial(_objects_from, root, None))
        return self._deal(spec, objects, root, key, timeout)

    @guarded
    def all_to_all_object(self, objects: Any, *, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Send item i of `objects` to rank i, and return a list of the items received, by rank."""
        return self._deal(Spec(collectives.ALL_TO_ALL_OBJECT), objects, tuple(range(self.size)), key, timeout)

    @repeatable
    def send_object(self, obj: Any, dst: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Send `obj`, a state that is copied at the call, for `recv_object`. It is ordered as `send` is."""
        spec = Spec(collectives.SEND_OBJECT, peer=self._rank(dst, "dst"), tag=read_tag(tag))
        return self._with_objects(spec, pack_object(obj), None, None, timeout)

    @repeatable
    def recv_object(self, src: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Return the next object from `src` with this tag. Cancelling or a timeout loses nothing, as with `recv`."""
        spec = Spec(collectives.RECV_OBJECT, peer=self._rank(src, "src"), tag=read_tag(tag))
        return self._with_objects(spec, None, 0, None, timeout)

    @guarded
    def broadcast_state(self, state: Any, root: int = 0, *, key: CallKey = None, timeout: Timeout = DEFAULT) -> R:
        """Return the root's `state`: nested values and arrays of any size, such as a `state_dict()`.

        The root gets that very object. Its arrays are not copied, so leave them alone until the call has ended. Other
        ranks' `state` is ignored, and they get a new one.
        """
        spec = Spec(collectives.BROADCAST_STATE, root=(root := self._rank(root, "root")))
        if root == self.rank:
            return self._with_state(spec, state, key, timeout, state)
        return self._with_blobs(spec, None, key, timeout, lambda blobs: states.unpack(blobs[root]))

    @guarded
    def send_state(self, state: Any, dst: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Send a state for `recv_state`. Its arrays are not copied, so leave them alone until the call has ended."""
        spec = Spec(collectives.SEND_STATE, peer=self._rank(dst, "dst"), tag=read_tag(tag))
        return self._with_state(spec, state, None, timeout, None)

    @guarded
    def recv_state(self, src: int, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Return the next state from `src` with this tag, in new memory. Giving up loses nothing, as with `recv`."""
        spec = Spec(collectives.RECV_STATE, peer=self._rank(src, "src"), tag=read_tag(tag))
        return self._with_blobs(spec, None, None, timeout, lambda blobs: states.unpack(blobs[0]))

    @guarded
    def probe(self, tag: int = 0, *, timeout: Timeout = DEFAULT) -> R:
        """Return the rank whose message with this tag has waited longest for a receive.

        Receive it with the call that matches the sender's, in a task of its own if a frozen sender must not hold up the
        others. Each message is reported once, even if its receive is then given up, so keep receiving from that rank
        until you have it. A rank that has closed the group fails no probe, and its earlier messages are still reported.
        Age is by the senders' clocks: a wrong one can only reorder messages that came since the last report.

        Cancelling, or a timeout (a plain `TimeoutError`), breaks and loses nothing. Closing the group ends a probe at
        once, with `AbortedError`.
        """
        program, sender = self._dispatcher.program(Spec(collectives.PROBE, tag=read_tag(tag))), bytearray(4)
        return self._start(program, None, sender, COMPUTED, timeout, lambda _: int.from_bytes(sender, sys.byteorder))

    def _with_state(self, spec: Spec, state: Any, key: CallKey, timeout: Timeout, result: Any) -> R:
        packed = state if type(state) is states.Packed else states.pack(state)
        program = self._dispatcher.program(spec._replace(numel_in=packed.numel))
        return self._start(program, packed.pieces, None, 0, timeout, result, key=key)

    def _collect(self, spec: Spec, obj: Any, key: CallKey, timeout: Timeout) -> R:
        senders = tuple(range(self.size)) if spec.root in (None, self.rank) else None
        return self._with_objects(spec, pack_object(obj), senders, key, timeout)

    def _deal(self, spec: Spec, objects: Any, senders: _Senders, key: CallKey, timeout: Timeout) -> R:
        """Start a call that gives each rank one of `objects`."""
        if isinstance(objects, str | bytes | Mapping | set | frozenset) or not hasattr(objects, "__len__"):
            raise TypeError(f"objects must be a list with an item for each rank, not {type(objects).__name__}")
        if len(objects) != self.size:
            raise ValueError(f"objects must have one item for each of the {self.size} ranks, not {len(objects)}")
        packed = list(map(pack_object, objects))
        result = functools.partial(_objects_from, senders, packed[self.rank])
        return self._with_blobs(spec._replace(counts=tuple(map(len, packed))), packed, key, timeout, result)

    def _reduce_numbers(
        self, collective: Collective, numbers: Numbers, op: str, root: int | None, key: CallKey, timeout: Timeout
    ) -> R:
        spec = Spec(collective, (NUMBER,) * len(numbers.given), op=numbers.check(op), root=root, keys=numbers.keys)
        own, rank = numbers.values, self.rank
        ranks = range(rank + (collective is collectives.SCAN) if collective.prefix else self.size)

        def result(blobs: dict[int, bytes]) -> Any:
            if root not in (None, rank):
                return numbers.rebuilt(own)
            return numbers.reduced(
                spec.op or "", [unpack_object(blobs[other]) if other != rank and blobs else own for other in ranks]
            )

        return self._with_blobs(spec, pack_object(own), key, timeout, result)

    def _broadcast_numbers(self, x: Any, root: int, key: CallKey, timeout: Timeout) -> R:
        spec = Spec(collectives.BROADCAST, (NUMBER,), root=root)
        own = pack_object(x) if root == self.rank else None
        return self._with_blobs(spec, own, key, timeout, functools.partial(_objects_from, root, own))

    def _with_objects(self, spec: Spec, own: bytes | None, senders: _Senders, key: CallKey, timeout: Timeout) -> R:
        program = self._dispatcher.program(spec)
        unpack = functools.partial(_objects_from, senders)
        self._shortcuts.learn_objects(program, own is not None, senders, unpack)
        return self._start(program, own, None, COMPUTED, timeout, functools.partial(unpack, own), key=key)

    def _with_blobs(
        self, spec: Spec, own: bytes | list[bytes] | None, key: CallKey, timeout: Timeout, result: Callable[[Any], Any]
    ) -> R:
        return self._start(self._dispatcher.program(spec), own, None, COMPUTED, timeout, result, key=key)

    def _rank(self, value: Any, name: str) -> int:
        return integer(value, name, 0, self.size - 1)


def _objects_from(senders: _Senders, own: Any, blobs: dict[int, Any]) -> Any:
    """Make a call's result of its blobs. There is none for this rank's `own` object."""
    if isinstance(senders, tuple):
        return [unpack_object(blobs.get(sender, own)) for sender in senders]
    return None if senders is None else unpack_object(blobs.get(senders, own))


def read_tag(tag: Any) -> int:
    return integer(tag, "tag", 0, 2**63 - 1)
