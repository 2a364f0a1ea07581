"""The compiled engine, which moves and reduces bytes. native.pyi says what it offers."""

from .native import *  # noqa: F403
