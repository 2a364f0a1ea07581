"""Gives a newcomer a large state while the job goes on, so that admitting it holds the others up only briefly.

A member, the tutor, sends a copy of the state, and then the gradients of each `optimizer.step()`, which the newcomer
repeats until it has caught up. No result rests on this: on admission it gets every block that still differs.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Iterable
from typing import Any

from .._api.completion import Completion, guarded
from .._api.detached import DetachedCalls
from .._api.dispatcher import Dispatcher
from .._api.internal import InternalGroup
from .._base import log
from .._base.machine import free_memory
from .._model import states
from .._rendezvous.peer import Peer
from .._runtime.lessons import PUPIL, call_pupil
from .._runtime.local_group import LocalGroup
from .dtensors import local_of
from .gradients import find_optimizers, gradient_of, parameters_of
from .spares import CHUNK, Spares
from .state_copy import StateCopy

LEAST_BYTES = 8 << 20  # a smaller state is quicker to send in one go
_MOST_BACKLOG = 4  # times the state's size, that the tutor holds for a newcomer before it gives up
_FIRST_UPDATES = 3  # that are likely to wait behind the state
_SCALING = "grad_scale", "found_inf"  # which a `GradScaler` sets on a fused optimizer
_COMMUNICATING = "Adafactor", "Muon"  # on DTensors


def _may_communicate(optimizer: Any) -> bool:
    return not type(optimizer).__module__.startswith("torch.optim") or type(optimizer).__name__ in _COMMUNICATING


class _Lesson:
    """The messages to one newcomer. They move without the loop, which may not run while the program computes.

    Each is announced by its size, or None ends them. The first is the state, and the others are updates.
    """

    def __init__(self, pair: LocalGroup, calls: DetachedCalls) -> None:
        self._pair, self._calls = pair, calls
        self.has_begun = self.is_over = False

    @guarded
    def send(self, size: int | None, chunks: list[Any]) -> Completion | None:
        is_state, self.has_begun = not self.has_begun, True
        with contextlib.suppress(RuntimeError):  # it has closed
            self._calls.send_object(size, PUPIL, timeout=None)
            if chunks and is_state:
                return self._calls.send_state(states.Packed(chunks), PUPIL, timeout=None)
            if chunks:
                return self._calls.send(chunks, PUPIL, timeout=None)
        return None

    @property
    def is_broken(self) -> bool:
        return not self._pair.core.working() or bool(self._pair.membership.gone)

    def end(self) -> None:
        """Tell the newcomer that no more comes. It closes the pair once it has read all."""
        if not self.is_over:
            self.is_over = True
            self.send(None, [])

    def close(self) -> None:
        self._pair.begin_close(0)


class Tutor:
    """A member's side of the lessons. The job calls it between two steps."""

    def __init__(self, copy: StateCopy, is_sharded: bool) -> None:
        self._copy, self._is_sharded, self._spares = copy, is_sharded, Spares()
        self._dialled: dict[str, concurrent.futures.Future[LocalGroup | None]] = {}  # by the newcomer's local name
        self._lessons: dict[str, _Lesson] = {}
        self._unsent: list[tuple[list[Any], list[Completion]]] = []  # each copy, with its calls
        self._state_size = self._update_size = 0
        self._hooks: list[Any] = []

    def tend(self, world: InternalGroup, pupils: Iterable[Peer]) -> None:
        """Call these newcomers, and begin the lessons of those that have answered."""
        for pupil in pupils:
            if pupil.local_name not in self._dialled and pupil.local_name not in self._lessons:
                own = world.local.view.peers[world.rank]
                self._dialled[pupil.local_name] = world.runtime.thread.submit(call_pupil(world.runtime, own, pupil))
        if not self._dialled and not self._lessons:
            return
        for name in [name for name, call in self._dialled.items() if call.done()]:
            if pair := self._dialled.pop(name).result():
                self._lessons[name] = _Lesson(pair, DetachedCalls(Dispatcher(world.runtime, pair)))
        self._reclaim()
        self.dismiss(())
        if self._dialled or any(not lesson.has_begun for lesson in self._lessons.values()):
            self._begin_if_ready()

    def dismiss(self, admitted: Iterable[Peer]) -> None:
        """End the lessons of those that are now members, and drop those whose newcomers are done or gone."""
        if not (self._lessons or self._state_size):
            return
        names = {peer.local_name for peer in admitted}
        for name, lesson in list(self._lessons.items()):
            if name in names:
                lesson.end()
            if lesson.is_broken:
                self._lessons.pop(name).close()
        if not self._lessons and not self._dialled:
            self.close()

    def close(self) -> None:
        self._unhook()
        for call in self._dialled.values():
            if not call.cancel() and (pair := call.result()):
                pair.begin_close(0)
        for lesson in self._lessons.values():
            lesson.close()
        self._dialled, self._lessons, self._unsent, self._state_size = {}, {}, [], 0
        self._spares.drop()

    def _begin_if_ready(self) -> None:
        """Send the state, once there is memory at hand for its copy and for those of the first updates."""
        if not self._state_size:
            trained = (each for one in self._repeated().values() for each in parameters_of(one) if each.requires_grad)
            self._state_size, self._update_size = self._offer().nbytes, sum(local_of(each).nbytes for each in trained)
        waiting = [lesson for lesson in self._lessons.values() if not lesson.has_begun]
        if not self._prepare(needed := self._state_size + min(_FIRST_UPDATES * self._update_size, self._state_size)):
            self._give_up(waiting)
        elif waiting and self._spares.size >= needed:
            log.info("step %d: giving newcomers the state in the background", self._copy.step)
            self._send(waiting, self._offer())
            self._unhook()
            for path, optimizer in self._repeated().items():
                self._hooks.append(optimizer.register_step_pre_hook(functools.partial(self._on_step, path)))

    def _offer(self) -> states.Packed:
        offer = self._copy.offer(gradients=False)
        return states.pack(offer) if isinstance(offer, str) else offer

    def _repeated(self) -> dict[str, Any]:
        """Return the optimizers whose steps a newcomer repeats: none, where each rank steps a model of its own."""
        optimizers = {} if self._copy.own_paths else find_optimizers(self._copy.state)
        return {
            path: each
            for path, each in optimizers.items()
            # The ranks of a new replica do not repeat steps together.
            if hasattr(each, "_optimizer_step_pre_hooks") and not (self._is_sharded and _may_communicate(each))
        }

    def _prepare(self, size: int) -> bool:
        """Have so much memory made ready, unless that would take more than half of what is free."""
        fits = 2 * (size - self._spares.size) <= free_memory()
        self._spares.prepare(size * fits)
        return fits

    def _give_up(self, lessons: list[_Lesson]) -> None:
        for lesson in lessons:
            log.warning("step %d: a newcomer cannot catch up, so the job will wait for it", self._copy.step)
            lesson.end()

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_step(self, path: str, optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        lessons = [lesson for lesson in self._lessons.values() if lesson.has_begun and not lesson.is_over]
        if not lessons or any(map(callable, [*arguments[1:], *options.values()])):  # a closure is the program's to call
            return
        self._reclaim()
        backlog = CHUNK * sum(len(chunks) for chunks, _ in self._unsent)
        if backlog > _MOST_BACKLOG * max(self._state_size, 4 * CHUNK) or not self._prepare(self._update_size):
            return self._give_up(lessons)
        update = {
            "optimizer": path,
            "groups": [
                {key: each for key, each in group.items() if key != "params"} for group in optimizer.param_groups
            ],
            "gradients": [None if each.grad is None else gradient_of(each) for each in parameters_of(optimizer)],
            "scaling": {name: getattr(optimizer, name) for name in _SCALING if hasattr(optimizer, name)},
        }
        with contextlib.suppress(TypeError, ValueError):
            self._send(lessons, states.pack(update, from_gpu=True))

    def _send(self, lessons: list[_Lesson], packed: states.Packed) -> None:
        """Send a copy, since the program goes on."""
        self._spares.prepare(0)
        chunks = self._spares.copy(packed)
        self._unsent.append((chunks, [call for each in lessons if (call := each.send(packed.nbytes, chunks))]))
        self._prepare(self._update_size)

    def _reclaim(self) -> None:
        while self._unsent and all(call.poll() for call in self._unsent[0][1]):
            self._spares.give_back(self._unsent.pop(0)[0])
