"""Keeps `torch.compile` from tracing a group's calls, by marks on their code that cost a call nothing."""

import contextlib
import inspect
import sys
from typing import Any

from .calls import Calls
from .object_calls import ObjectCalls
from .starter import CALLED_BY_SHORTCUTS


def hide_calls(cls: type) -> None:
    """Make each public method a graph break that runs as plain Python. That takes full effect once torch is loaded."""
    for name, method in vars(cls).items():
        if not name.startswith("_") and inspect.isfunction(method):
            _hide(method)


def hide_group_calls() -> None:
    hide_calls(Calls)
    hide_calls(ObjectCalls)
    for cls in _descendants(Calls):
        for name in *CALLED_BY_SHORTCUTS, "empty":
            if method := getattr(cls, name, None):
                _hide(method)


def _descendants(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [each for child in children for each in (child, *_descendants(child))]


def _hide(method: Any) -> None:
    vars(method)["_torchdynamo_disable"] = True  # not inlined into the caller's graph
    with contextlib.suppress(KeyError, AttributeError):  # nor compiled by itself, nor what it calls
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
