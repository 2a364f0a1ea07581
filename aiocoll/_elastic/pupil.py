"""A newcomer's side of a lesson, which tutor.py describes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._api.work import FutureCalls
from .._base import log
from .._model import states
from .._runtime.lessons import TUTOR
from .gradients import find_optimizers, parameters_of, set_gradient
from .spares import cut_in_chunks, touched
from .state_copy import StateCopy

_LULL = 0.005  # with no further message, after which a newcomer has caught up
_SLACK = 1 << 16  # so that the next update fits too


async def study(copy: StateCopy, pair: FutureCalls, on_caught_up: Callable[[], object]) -> None:
    """Be the newcomer of a lesson, until the tutor ends that."""
    if await pair.recv_object(TUTOR, timeout=None) is None:
        return
    copy.take_early(await pair.recv_state(TUTOR, timeout=None))
    buffer = np.empty(0, np.uint8)
    while True:
        try:
            await pair.probe(timeout=_LULL)
        except TimeoutError:
            on_caught_up()
        if (size := await pair.recv_object(TUTOR, timeout=None)) is None:
            return
        if len(buffer) < size:  # touched first, or the tutor's engine would spend the job's time on page faults
            buffer = touched(size + _SLACK)
        await pair.recv(cut_in_chunks(buffer[:size]), TUTOR, timeout=None)
        _repeat_step(copy.state, states.unpack(_Message(buffer)))


class _Message(NamedTuple):
    data: Any

    def take(self, offset: int, size: int, /) -> Any:
        return self.data[offset : offset + size].data


def _repeat_step(state: Any, update: Any) -> None:
    optimizer: Any = find_optimizers(state).get(update["optimizer"])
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
