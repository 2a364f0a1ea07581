"""Argument types that the subcommands share."""

import argparse
from collections.abc import Callable

from .._net.addresses import split_address


def bounded(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return int(text)

    return integer


def address(text: str) -> tuple[str, int]:
    try:
        return split_address(text, "the address")
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be like 127.0.0.1:29500 or [::1]:29500, got {text!r}") from None
