"""The compiled engine, which moves and reduces bytes. native.pyi says what it offers."""

# First, so that a Python which brings its own OpenSSL, as conda's does, is not left with the system's older one.
import ssl  # noqa: F401

from .native import *  # noqa: F403
from .native import StartFlag

# As plain integers, which are several times faster: they are on the path of every call.
IN_PLACE, SNAPSHOT, COMPUTED = int(StartFlag.IN_PLACE), int(StartFlag.SNAPSHOT), int(StartFlag.COMPUTED)
