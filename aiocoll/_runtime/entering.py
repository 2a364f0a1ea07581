"""Gives a process its first group, as one of a job's founders or as a newcomer."""

import asyncio
import contextlib

from .._base import log
from .._base.threads import unless
from .._base.values import printable
from .._diagnostics.diagnosis import raised
from .._net.addresses import show
from .._net.messages import typed
from .._rendezvous.launchers import JobAddress
from .._rendezvous.local_ranks import remember_local_rank, with_local_ranks
from .._rendezvous.peer import check_compatible
from .._store.protocol import FAILURE
from .._store.registrations import EntryMode
from ..errors import AbortedError, PeerLostError, StoreError
from .forming import LAST_WORD, form, is_own_failure
from .joining import Newcomer
from .lessons import Pupil, Study
from .local_group import WORLD, LocalGroup, View
from .runtime import Runtime


async def enter(runtime: Runtime, job: JobAddress, study: Study | None = None) -> tuple[LocalGroup, bool]:
    """Return the group, and whether this process is a newcomer to it. One that is may `study` while it waits."""
    loop, timeout = asyncio.get_running_loop(), runtime.options.timeout
    deadline = loop.time() + timeout
    newcomer: Newcomer
    if study is None:
        newcomer = Newcomer(runtime)
        founding = await runtime.meet(job, None if job.way is EntryMode.FOUND else newcomer)
    else:
        newcomer = pupil = Pupil(runtime, study)
        founding = await unless(runtime.meet(job, pupil), pupil.failure, pupil.failure.result)
        await pupil.finish()
    if founding is None:
        group = newcomer.group
    else:
        check_compatible(founding.peers)
        if job.way is EntryMode.EITHER:
            runtime.job_store.keep_address()
        peers = with_local_ranks([peer.replace(on_probation=False) for peer in founding.peers])
        view = View(runtime.job_store.seat.charter.id, WORLD, peers, len(peers))
        # All have come, so ranks that met at the last moment still get time to connect.
        group = await _form_first(runtime, view, founding.rank, max(deadline - loop.time(), min(timeout, 5.0)))
    runtime.entered()
    runtime.ledger.note_entry(group.members[group.rank], group.size)
    if group.rank == 0:  # most launchers leave the port to us, so the user cannot know it
        log.info("the job has formed; to see it, run: aiocoll status %s", show(*runtime.job_store.address))
    remember_local_rank((job.host, job.port), group.view.peers[group.rank].local_rank)
    return group, founding is None


async def _form_first(runtime: Runtime, view: View, rank: int, timeout: float) -> LocalGroup:
    """Form the job's first group. With no group yet, only the store can tell the others of a rank that fails."""
    store, key = runtime.job_store.store, FAILURE + view.id

    async def listen() -> AbortedError:
        try:
            culprit, reason = typed(await store.get(key, timeout=None), tuple[int, str])
        except StoreError:  # the connections may succeed without it, and else say why not
            return await asyncio.Future()
        return AbortedError(culprit, printable(reason))

    news = asyncio.create_task(listen())
    try:
        return await form(runtime, view, rank, timeout, lambda phase, _: unless(phase, news, news.result))
    except PeerLostError as error:
        await asyncio.wait([news], timeout=LAST_WORD)
        raise news.result() if news.done() else error from error.__cause__
    except Exception as error:
        if is_own_failure(error):
            with contextlib.suppress(StoreError, TimeoutError):
                await store.compare_set(key, None, [rank, raised(error)], timeout=LAST_WORD)
        raise
    finally:
        news.cancel()
