"""The random generators that NumPy and torch draw from when they are given none, as for dropout.

Python's own is left out: servers and retries draw from it in other tasks, and must not see a number twice.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_TWISTER_BYTES = 625 * 4  # its words, and its position among them
_numpy_states: dict[bytes, Any] = {}  # the latest that was read, by the generator's memory


def global_generators() -> list[tuple[Callable[[Any], object], Any]]:
    """Return each generator's setter, with the state that it has now."""
    found: list[tuple[Callable[[Any], object], Any]] = [(np.random.set_state, _numpy_state())]
    if (torch := sys.modules.get("torch")) is not None:
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():  # of all devices, since a model's need not be the current one
            generators += torch.cuda.default_generators
        found += [(each.set_state, each.get_state()) for each in generators]
    return found


def _numpy_state() -> Any:
    """Return NumPy's state, from a cache if unchanged: reading it takes as long as the rest of a small snapshot."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    state = _numpy_states.get(memory := ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES))
    if state is None or state["has_gauss"]:  # a spare normal number is used up without a change to that memory
        _numpy_states.clear()
        state = _numpy_states[memory] = np.random.get_state(legacy=False)
    return state
