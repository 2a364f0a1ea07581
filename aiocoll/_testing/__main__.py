"""The process that `testing.run_in_processes` starts for each rank."""

import asyncio
import copyreg
import functools
import importlib.machinery
import importlib.util
import operator
import os
import pickle
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from .._api.init import init
from . import pytest_outcome


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _load(path: str, name: str) -> Any:
    """By path, since pytest imports test files under names that need not be importable."""
    loader = importlib.machinery.SourceFileLoader("__aiocoll_main__" if name == "__main__" else name, path)
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


async def _run(directory: Path, rank: int) -> Any:
    with open(directory / "call", "rb") as call:
        sys.path[:], path, module, name = pickle.load(call)
        function = operator.attrgetter(name)(_load(path, module))
        args, options = pickle.load(call)
    async with init(rank=rank, **options) as group:
        return await function(group, *args)


def _let_pytest_outcomes_travel() -> None:
    """They claim to be built-ins, where pickle does not find them."""

    def reduce(name: str, error: Any) -> Any:
        return pytest_outcome, (name, error.msg), vars(error)

    if pytest := sys.modules.get("pytest"):
        for name in "skip", "xfail", "fail":
            copyreg.pickle(getattr(pytest, name).Exception, functools.partial(reduce, name))


def main(directory: Path, rank: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        outcome = pickle.dumps((False, asyncio.run(_run(directory, rank))))
    except BaseException as error:
        report = f"on rank {rank}:\n{traceback.format_exc()}"
        error.add_note(report)
        _let_pytest_outcomes_travel()
        try:
            pickle.loads(outcome := pickle.dumps((True, error)))
        except Exception:  # such as one whose constructor takes other arguments than it keeps
            outcome = pickle.dumps((True, RuntimeError(report)))
    (directory / str(rank)).write_bytes(outcome)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
