"""The same calls for code that cannot await."""

from typing import Any

from .._backends.operation import Replayer
from .completion import Completion
from .detached import replayer_for
from .dispatcher import Dispatcher
from .signatures import BlockingCalls


class Blocking(BlockingCalls):
    """A group's calls as methods that wait and return the result. They share its order, and are safe from any thread.

    Ctrl-C gives a call up, as cancelling its `Work` would, and is raised once the call has let go of its arrays.
    `asyncio.run` makes the first Ctrl-C a cancellation of its task, which only an `await` or a long wait notices.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self._shortcuts.give_values()

    def _replayer(self) -> Replayer:
        return replayer_for(self._dispatcher)

    def _hand_over(self, call: Completion) -> Any:
        if not call.ended:
            call.pin()
            call.wait()
        value, error = call.outcome()
        if error is None:
            return value
        call.release()  # or the guard would put back a message that can never be decoded
        try:
            raise error
        finally:
            del error  # or it and this frame would keep each other, and the arrays, alive
