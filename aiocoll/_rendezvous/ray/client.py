"""Gets from Ray what other launchers put in variables: the store's address, the token and the job's name."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._base import log
from ..._base.threads import in_daemon_thread
from ..._base.values import finite
from ..._net.credentials import Credentials
from ...errors import InitTimeoutError, StoreError
from .caller import RayCaller
from .runs import run_name

_FINISH_TIMEOUT = 30.0


class _Passed(NamedTuple):
    """The latest run of a name that a caller has been through."""

    run: int
    task: str | None
    was_late: bool


_passed: dict[tuple[str, str], _Passed] = {}  # by the caller's id and the job's name


class RayClient:
    """One entry's calls to the store's actor. Cancelling abandons a call, which may still take effect."""

    def __init__(self, caller: RayCaller, credentials: Credentials) -> None:
        self._caller = caller
        self._credentials = credentials.lent_for(caller.scope) if credentials.token else credentials
        self._run: tuple[str, int] | None = None

    async def locate(self, timeout: float) -> tuple[str, int, bytes]:
        """Return the store's host and port, and the fingerprint of its token."""
        host, port, fingerprint = await self._ask(lambda actor: actor.locate.remote(self._caller.job), timeout)
        return host, port, fingerprint

    @property
    def has_finished_a_run(self) -> bool:
        """Whether the caller may hold that run's result, which a process that Ray has just started cannot."""
        return any(id == self._caller.id and not each.was_late for (id, _), each in _passed.copy().items())

    async def credentials(self, fingerprint: bytes, timeout: float) -> Credentials:
        """Return the store's token, unless one was given. It does not travel to a machine that can make it."""
        if (credentials := self._credentials).token:
            return credentials
        return credentials.with_lent_token(self._caller.scope, fingerprint) or credentials.with_token(
            await self._ask(lambda actor: actor.token.remote(), timeout)
        )

    async def choose_run(self, name: str, timeout: float) -> str:
        """Return the store's name for the run of this elastic job that the caller belongs to."""
        last, task, was_late = _passed.get((self._caller.id, name), _Passed(-1, None, False))
        goes_on = task == self._caller.task
        earliest = last if goes_on and was_late else last + 1  # one that was late is being retried by Ray
        run = await self._ask(lambda actor: actor.choose_run.remote(name, self._caller, earliest, goes_on), timeout)
        if isinstance(run, str):
            raise StoreError(run)
        self._run = name, run
        return run_name(name, run)

    def note_late(self) -> None:
        """Note that the run had finished without this caller, whose next task is then for the next."""
        if self._run:
            name, run = self._run
            _passed[self._caller.id, name] = _Passed(run, self._caller.task, True)

    async def finish_run(self) -> None:
        """Tell the store that the run has finished, so that no latecomer starts it again."""
        assert self._run is not None
        name, run = self._run
        _passed[self._caller.id, name] = _Passed(run, self._caller.task, False)
        try:
            await self._ask(lambda actor: actor.finish_run.remote(name, run), _FINISH_TIMEOUT)
        except (InitTimeoutError, StoreError) as error:  # the job's result is good all the same
            log.warning("the store could not be told that job %r has finished: %s", name, error)

    async def _ask(self, request: Callable[[Any], Any], timeout: float) -> Any:
        from .store_actor import ask_store

        try:
            async with asyncio.timeout(finite(timeout)):
                return await in_daemon_thread(
                    lambda: ask_store(request, self._caller.scope, self._credentials.token, finite(timeout))
                )
        except TimeoutError:
            raise InitTimeoutError(
                f"the actor that hosts the store on Ray's head node did not answer in {timeout:g} s. Check that Ray "
                "can start a worker there, and that aiocoll is installed there."
            ) from None
