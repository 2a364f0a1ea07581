"""Connects a member of a job with a newcomer that waits, so that the state can travel while the job goes on."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from .._base import log
from .._net.messages import recv_message, send_message
from .._rendezvous.job_store import ANSWER_TIMEOUT
from .._rendezvous.peer import Peer, check_encryption
from ..errors import GroupError
from .endpoint import MAX_MESSAGE, request
from .forming import form
from .joining import Newcomer, forming_timeout
from .local_group import PAIR, LocalGroup, View
from .runtime import Runtime

TUTOR, PUPIL = 0, 1  # their ranks in the pair
_SERVICE = "lesson"

# Takes in what comes over a pair until the tutor ends that, and calls the function once it has caught up.
Study: TypeAlias = Callable[[LocalGroup, Callable[[], object]], Awaitable[None]]


async def call_pupil(runtime: Runtime, own: Peer, pupil: Peer) -> LocalGroup | None:
    """Form a pair with a newcomer, on the control loop. Returns None if that fails."""
    view = View(secrets.token_hex(16), PAIR, [own, pupil])
    try:
        check_encryption([own], pupil)
        async with asyncio.timeout(ANSWER_TIMEOUT):
            with await request((pupil.address, pupil.port), runtime.credentials, _SERVICE) as sock:
                await send_message(sock, view)
                if not await recv_message(sock, 16, bool):
                    return None
        return await form(runtime, view, TUTOR, forming_timeout(runtime))
    except Exception as error:  # a newcomer must not end the job
        runtime.join_queue.postpone(pupil.local_name, f"the newcomer at {pupil.where} does not answer ({error!r})")
        return None


class Pupil(Newcomer):
    """A newcomer that takes lessons until it has caught up. If its tutor is lost, it waits for the next."""

    def __init__(self, runtime: Runtime, study: Study) -> None:
        super().__init__(runtime)
        self._study, self._loop = study, asyncio.get_running_loop()
        self._pair: LocalGroup | None = None
        self._lesson: asyncio.Task[None] | None = None
        self._received = 0.0
        self.failure: asyncio.Future[Exception] = self._loop.create_future()
        runtime.endpoint.offer(_SERVICE, self._on_tutor_call)

    def has_made_progress(self) -> bool:
        counters = self._pair.core.counters() if self._pair else {}
        before, self._received = self._received, sum(counters.get(f"bytes_received_{way}", 0) for way in ("tcp", "shm"))
        return self._received != before

    async def finish(self) -> None:
        """Take in the rest of the lesson, once this process has entered the job."""
        self._runtime.endpoint.offer(_SERVICE, lambda sock: send_message(sock, False))
        if self._lesson:
            if not (self._pair and self._pair.core.counters()["calls_completed"]):  # it was needed before that began
                self._lesson.cancel()
            await asyncio.wait([self._lesson])
        if self.failure.done():
            raise self.failure.result()

    async def _on_tutor_call(self, sock: socket.socket) -> None:
        async with asyncio.timeout(ANSWER_TIMEOUT):
            view: View = await recv_message(sock, MAX_MESSAGE, View)
        own = self._runtime.job_store.application
        await send_message(sock, is_meant := view.peers[PUPIL].local_name == own.id and own.card["is_catching_up"])
        if is_meant:
            if self._pair:
                self._pair.faults.abort("another member gives it the state")
            self._lesson = asyncio.create_task(self._take_lesson(view, self._lesson))

    async def _take_lesson(self, view: View, earlier: "asyncio.Task[None] | None") -> None:
        if earlier:
            await earlier
        try:
            pair = self._pair = await form(self._runtime, view, PUPIL, forming_timeout(self._runtime))
        except (OSError, GroupError) as error:
            log.info("the job's state cannot be taken in the background: %s", error)
            return self.note_caught_up()
        try:
            await self._study(pair, lambda: self._loop.call_soon_threadsafe(self.note_caught_up))
            self.note_caught_up()
        except GroupError as error:
            log.info("the member that gave this newcomer the job's state is lost: %s", error)
        except Exception as error:
            with contextlib.suppress(asyncio.InvalidStateError):
                self.failure.set_result(error)
        finally:
            pair.begin_close(0)
