"""Keeps `torch.compile` from tracing a group's calls, by marks on their code that cost a call nothing."""

import contextlib
import inspect
import sys

from .calls import Calls


def hide_calls(cls: type = Calls) -> None:
    """Make each public method a graph break that runs as plain Python. That takes full effect once torch is loaded."""
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            vars(method)["_torchdynamo_disable"] = True  # not inlined into the caller's graph
            with contextlib.suppress(KeyError, AttributeError):  # nor compiled by itself, nor what it calls
                frames = sys.modules["torch"]._C._dynamo.eval_frame
                skip = frames._FrameAction.SKIP
                frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
