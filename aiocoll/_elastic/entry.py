"""Enters a job by `init` or by `join`, whichever fits this process."""

import asyncio
import contextlib
import inspect
from typing import Any

from .._api.group import Group
from .._api.init import init, join
from .._net.credentials import find_credentials
from .._net.reach import find_reach
from .._rendezvous.launchers import JobAddress, find_job, is_newcomer
from .._rendezvous.lookout import runs_without_this_rank
from ..errors import Error

_LOOK_EVERY = 1.0
_LOOKS_TO_SWITCH = 2  # in a row, since a job seems to be gone while its store moves


class Entrance:
    """A process that is started again keeps its rank's variables, so only the store can say whether the job runs."""

    def __init__(self, options: dict[str, Any]) -> None:
        if unknown := options.keys() - inspect.signature(init).parameters.keys():
            raise TypeError(f"elastic() got an unexpected keyword argument {min(unknown)!r}")
        self._options, self._job = options, None
        given = options.get
        if not is_newcomer(given("rank"), given("world_size")):
            credentials = find_credentials(given("token"), given("encrypt", False))
            reach = find_reach(given("ports"), given("advertise"))
            self._job = find_job(given("init_method", "env://"), given("rank"), given("world_size"), credentials, reach)
        self._opening(self._job is None).close()  # which has checked the options

    async def enter(self) -> tuple[Group, bool]:
        """The group, and whether this process is a newcomer to it. Cancelling leaves nothing open."""
        if (job := self._job) is None:
            return await self._opening(True), True
        joining = await runs_without_this_rank(job)
        while True:
            attempt, watch = asyncio.ensure_future(self._opening(joining)), asyncio.create_task(_changes(job, joining))
            try:
                await asyncio.wait([attempt, watch], return_when=asyncio.FIRST_COMPLETED)
                if attempt.done():
                    return attempt.result(), joining
            except asyncio.CancelledError:
                await _give_up(attempt)
                raise
            finally:
                watch.cancel()
            await _give_up(attempt)
            joining = not joining

    def _opening(self, joining: bool) -> Any:
        if not joining:
            return init(**self._options)
        return join(**{name: value for name, value in self._options.items() if name not in ("rank", "world_size")})


async def _changes(job: JobAddress, running: bool) -> None:
    """Ends once the job is no longer as it was found: the one that ran was the last, or its store was away."""
    looks = 0
    while looks < _LOOKS_TO_SWITCH:
        await asyncio.sleep(_LOOK_EVERY)
        looks = 0 if await runs_without_this_rank(job) == running else looks + 1


async def _give_up(attempt: "asyncio.Future[Group]") -> None:
    attempt.cancel()
    await asyncio.wait([attempt])
    if not attempt.cancelled():
        with contextlib.suppress(Error):
            await attempt.result().close()
