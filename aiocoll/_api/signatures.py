"""Both are `Calls`. They exist for signatures.pyi, which tells type checkers what each call gives."""

from typing import Any

from .calls import Calls

AwaitableCalls = BlockingCalls = Calls[Any]
