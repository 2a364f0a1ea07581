"""Gives a newcomer a large state while the job goes on, so that admitting it holds the others up only briefly.

A member, the tutor, sends a copy of the state, and then the gradients of each `optimizer.step()`, which the newcomer
repeats until it has caught up. No result rests on this: on admission it gets every block that still differs.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._api.completion import Completion, guarded
from .._api.detached import DetachedCalls
from .._api.dispatcher import Dispatcher
from .._api.internal import InternalGroup
from .._api.work import FutureCalls
from .._base import log
from .._base.machine import free_memory
from .._model import states
from .._rendezvous.peer import Peer
from .._runtime.lessons import PUPIL, TUTOR, call_pupil
from .._runtime.local_group import LocalGroup
from .._weights.shards import is_dtensor
from . import contents
from .gradients import find_owners, gradient_of, parameters_of, set_gradient
from .replica import Replica

LEAST_BYTES = 8 << 20  # a smaller state is quicker to send in one go
_MOST_BACKLOG = 4  # times the state's size, that the tutor holds for a newcomer before it gives up
_LULL = 0.005  # with no further message, after which a newcomer has caught up
_SCALING = "grad_scale", "found_inf"  # which a `GradScaler` sets on a fused optimizer
_COMMUNICATING = "Adafactor", "Muon"  # on DTensors. The ranks of a new replica do not repeat steps together.


def _optimizers(state: Any) -> dict[str, Any]:
    return {path: each for path, each in find_owners(contents.walk(state)) if contents.is_optimizer(each)}


class _Lesson:
    """The messages to one newcomer. They move without the loop, which may not run while the program computes."""

    def __init__(self, pair: LocalGroup, calls: DetachedCalls) -> None:
        self._pair, self._calls = pair, calls
        self._unsent: list[tuple[Completion, int]] = []
        self.most_backlog = 0
        self.is_over = False

    @guarded
    def send(self, message: states.Packed) -> None:
        size = sum(map(states.size_of, message.pieces))
        self.most_backlog = self.most_backlog or _MOST_BACKLOG * size
        with contextlib.suppress(RuntimeError):  # it has closed
            self._unsent.append((self._calls.send_state(message, PUPIL, timeout=None), size))

    @property
    def backlog(self) -> int:
        self._unsent = [(call, size) for call, size in self._unsent if not call.poll()]
        self._calls.sweep()
        return sum(size for _, size in self._unsent)

    @property
    def is_broken(self) -> bool:
        return not self._pair.core.working() or bool(self._pair.membership.gone)

    def end(self) -> None:
        """Tell the newcomer that no more comes. It closes the pair once it has read all."""
        if not self.is_over:
            self.is_over = True
            self.send(states.pack(None))

    def close(self) -> None:
        self._pair.begin_close(0)


class Tutor:
    """A member's side of the lessons. The job calls it between two steps."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._dialled: dict[str, concurrent.futures.Future[LocalGroup | None]] = {}  # by the newcomer's local name
        self._lessons: dict[str, _Lesson] = {}
        self._hooks: list[Any] = []

    def tend(self, world: InternalGroup, pupils: Iterable[Peer]) -> None:
        """Call these newcomers, and begin the lessons of those that have answered."""
        for pupil in pupils:
            if pupil.local_name not in self._dialled and pupil.local_name not in self._lessons:
                own = world.local.view.peers[world.rank]
                self._dialled[pupil.local_name] = world.runtime.thread.submit(call_pupil(world.runtime, own, pupil))
        answers = {name: self._dialled.pop(name) for name, call in list(self._dialled.items()) if call.done()}
        pairs = {name: pair for name, call in answers.items() if not call.exception() and (pair := call.result())}
        if begun := {
            name: _Lesson(pair, DetachedCalls(Dispatcher(world.runtime, pair))) for name, pair in pairs.items()
        }:
            self._lessons |= begun
            self._begin(list(begun.values()))
        self.dismiss(())

    def dismiss(self, admitted: Iterable[Peer]) -> None:
        """End the lessons of those that are now members, and drop those whose newcomers are done or gone."""
        if not self._lessons:
            return
        names = {peer.local_name for peer in admitted}
        for name, lesson in list(self._lessons.items()):
            if name in names:
                lesson.end()
            if lesson.is_broken:
                self._lessons.pop(name).close()
        if not self._running():
            self._unhook()

    def close(self) -> None:
        self._unhook()
        for call in self._dialled.values():
            if not call.cancel() and not call.exception() and (pair := call.result()):
                pair.begin_close(0)
        for lesson in self._lessons.values():
            lesson.close()
        self._dialled, self._lessons = {}, {}

    def _running(self) -> list[_Lesson]:
        return [lesson for lesson in self._lessons.values() if not lesson.is_over]

    def _begin(self, lessons: list[_Lesson]) -> None:
        log.info("step %d: giving newcomers the state in the background", self._replica.step)
        offer = self._replica.offer(gradients=False)
        self._send(lessons, states.pack(offer) if isinstance(offer, str) else offer)
        self._unhook()
        for path, optimizer in () if self._replica.own_paths else _optimizers(self._replica.state).items():
            is_sharded = any(map(is_dtensor, parameters_of(optimizer)))
            is_plain = (
                type(optimizer).__module__.startswith("torch.") and type(optimizer).__name__ not in _COMMUNICATING
            )
            if hasattr(optimizer, "_optimizer_step_pre_hooks") and (is_plain or not is_sharded):
                self._hooks.append(optimizer.register_step_pre_hook(functools.partial(self._on_step, path)))

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_step(self, path: str, optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if any(map(callable, [*arguments[1:], *options.values()])):  # a closure, which only the program can call
            return
        update = {
            "optimizer": path,
            "groups": [
                {key: each for key, each in group.items() if key != "params"} for group in optimizer.param_groups
            ],
            "gradients": [None if each.grad is None else gradient_of(each) for each in parameters_of(optimizer)],
            "scaling": {name: getattr(optimizer, name) for name in _SCALING if hasattr(optimizer, name)},
        }
        with contextlib.suppress(TypeError, ValueError):
            self._send(self._running(), states.pack(update, from_gpu=True))

    def _send(self, lessons: list[_Lesson], packed: states.Packed) -> None:
        """Send a copy, since the program goes on. A newcomer that is too far behind gets the rest on admission."""
        size, copy = sum(map(states.size_of, packed.pieces)), None
        for lesson in lessons:
            if lesson.backlog > lesson.most_backlog or (copy is None and 2 * size > free_memory()):
                log.warning("step %d: a newcomer cannot catch up, so the job will wait for it", self._replica.step)
                lesson.end()
            else:
                copy = copy or packed._replace(pieces=[np.array(states.bytes_of(each)) for each in packed.pieces])
                lesson.send(copy)


async def study(replica: Replica, pair: FutureCalls, on_caught_up: Callable[[], object]) -> None:
    """Be the newcomer of a lesson, until the tutor ends that."""
    take = replica.take_early
    while (message := await pair.recv_state(TUTOR, timeout=None)) is not None:
        take(message)
        del message
        take = functools.partial(_repeat_step, replica.state)
        try:
            await pair.probe(timeout=_LULL)
        except TimeoutError:
            on_caught_up()


def _repeat_step(state: Any, update: Any) -> None:
    optimizer: Any = _optimizers(state).get(update["optimizer"])
    if len(parameters := list(parameters_of(optimizer))) != len(update["gradients"]):
        return
    for group, settings in zip(optimizer.param_groups, update["groups"], strict=False):
        group.update(settings)
    vars(optimizer).update(update["scaling"])
    try:
        for parameter, gradient in zip(parameters, update["gradients"], strict=True):
            set_gradient(parameter, gradient)
        optimizer.step()
    except Exception as error:  # which only makes the last transfer longer
        log.info("a step of %s could not be repeated: %r", update["optimizer"], error)
    finally:
        optimizer.zero_grad()
        for name in update["scaling"]:
            delattr(optimizer, name)
