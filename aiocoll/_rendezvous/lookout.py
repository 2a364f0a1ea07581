"""Tells a process with a rank whether its job is already running, as it is for one that was started again."""

import asyncio
import contextlib

from .._base.machine import process_id
from .._store.client import StoreClient
from ..errors import AuthError, StoreError
from .job_store import ANSWER_PATIENCE, open_connection
from .launchers import JobAddress
from .peer import read_roster


async def runs_without_this_rank(job: JobAddress) -> bool:
    """False too if no store answers, or not to this process: `init` then says why."""
    if job.behind_agent:  # torchrun starts all ranks again, or none
        return False
    with contextlib.suppress(OSError, AuthError, StoreError):
        async with asyncio.timeout(ANSWER_PATIENCE):
            with contextlib.closing(await open_connection(job.host, job.port, job)) as connection:
                members = [peer for peer in await read_roster(StoreClient(connection)) if not peer.waiting]
        return bool(members) and not any((peer.id, peer.process) == (job.rank, process_id()) for peer in members)
    return False
