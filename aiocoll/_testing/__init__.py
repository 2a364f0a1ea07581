"""`python -m aiocoll._testing` is one rank of `testing.run_in_processes`."""

import importlib
from typing import Any


def pytest_outcome(name: str, message: str) -> Any:
    """Makes one again, in the process that unpickles it."""
    return getattr(importlib.import_module("pytest"), name).Exception(message)
