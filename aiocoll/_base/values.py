"""Reads the small values that users pass: durations, ranks and names."""

import enum
import math
import numbers
import operator
import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeAlias

MAX_RANKS = 4096
MAX_NAME = 200  # characters of a job's name
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

Duration: TypeAlias = float | timedelta | None


class Default(enum.Enum):
    """Stands for an argument left out, where None has a meaning of its own."""

    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "<default>"


DEFAULT = Default.DEFAULT


def seconds(value: Duration, name: str) -> float:
    """A duration in seconds; None, which waits for ever, is infinity."""
    if value is None:
        return math.inf
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be seconds, a timedelta or None, not {type(value).__name__}")
    if not value >= 0:
        raise ValueError(f"{name} must not be negative or NaN, got {value}")
    return float(value)


def finite(time: float) -> float | None:
    """None for infinity, as asyncio and JSON want it."""
    return time if time < math.inf else None


def integer(value: Any, name: str, low: int, high: int) -> int:
    """An integer of any library, between `low` and `high` inclusive."""
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {number}")
    return number


def parse_integer(text: str, name: str, low: int, high: int) -> int:
    try:
        number = int(text)
    except ValueError:
        raise ValueError(f"{name} must be an integer, got {text!r}") from None
    return integer(number, name, low, high)


def choice(value: Any, name: str, options: Iterable[str]) -> str:
    """One of `options`, whatever its letter case and surrounding spaces."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    cleaned = value.strip().lower()
    if cleaned not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}; got {value!r}")
    return cleaned


def env(*names: str) -> str:
    """The first of these environment variables that is not blank, without surrounding spaces; or else ""."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def switch(variable: str) -> bool | None:
    """An environment variable that says yes or no; None if it is unset or blank."""
    text = env(variable)
    return choice(text, variable, _YES + _NO) in _YES if text else None


def job_name(value: Any, name: str) -> str | None:
    """A job's name as users write it, in lower case; None for a blank one. A number is a name too."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral | None):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    text = "" if value is None else str(value).strip().lower()
    if len(text) > MAX_NAME or not text.isprintable():
        raise ValueError(f"{name} must be at most {MAX_NAME} printable characters, got {text[: MAX_NAME + 1]!r}")
    return text or None


def given_job_name(argument: Any, name: str = "job") -> str | None:
    return job_name(argument, name) or job_name(os.environ.get("AIOCOLL_JOB"), "AIOCOLL_JOB")


def name_ranks(ranks: Iterable[int]) -> str:
    """ "rank 2" or "ranks 1, 2, 5", cut short after sixteen."""
    ordered = sorted(ranks)
    rest = f" and {len(ordered) - 16} more" if len(ordered) > 16 else ""
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(map(str, ordered[:16]))}{rest}"


def printable(text: str) -> str:
    """Text from another process, with control characters escaped so that a terminal shows them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
