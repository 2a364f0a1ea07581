"""Events come in batches. Whatever goes wrong with one of them, the others arrive, and nobody is left waiting."""

import asyncio
import logging
import resource
from pathlib import Path

import numpy as np
import pytest
from control_support import idle, spin_until
from example_backend import StoreBackend

import aiocoll
from aiocoll.testing import ranks, run_in_loop, run_in_processes


class Swapping(StoreBackend):
    def all_reduce(self, x, out, op):
        self.seen.append(self.context.exchange(self.value))


@pytest.mark.parametrize(
    ("value", "received"), [({0: "a"}, {0: "a"}), ({None: {1.5: (1, b"b")}}, {None: {1.5: [1, b"b"]}})], ids=str
)
async def test_a_backend_exchanges_the_same_values_in_every_group(value, received):
    backend = Swapping()
    backend.value, backend.seen = value, []

    async def rank(world):
        for group in world, await world.dup():
            await group.all_reduce(np.ones(1), timeout=20)

    await run_in_loop(rank, 2, backend=backend)
    assert backend.seen == [[received] * 2] * 4


async def test_a_value_that_no_rank_could_read_is_refused_in_its_sender():
    backend = Swapping()
    backend.value, backend.seen = {1, 2}, []

    async def rank(world):
        with pytest.raises(aiocoll.AbortedError, match="TypeError: exchange"):
            await (await world.dup()).all_reduce(np.ones(1), timeout=20)
        await world.barrier()

    await run_in_loop(rank, 2, backend=backend)


async def test_a_garbled_note_breaks_its_own_group_and_no_other():
    async with ranks(2) as worlds:
        dups = await asyncio.gather(*(world.dup() for world in worlds))
        dups[0]._core.post_note([1], b"\xc1")
        assert await asyncio.gather(*(world.agree(True, timeout=20) for world in worlds)) == [True, True]
        assert "could not take in news of rank 0" in str(await asyncio.wait_for(dups[0].wait_broken(), 20))


def three_finished_calls(group, other):
    works = [group.all_reduce(np.ones(1)) for _ in range(3)]
    for _ in works:
        other.blocking.all_reduce(np.ones(1))
    spin_until(idle(group))
    return works


async def test_a_work_that_its_user_has_ended_holds_up_no_other():
    async with ranks(2) as (group, other):
        first, *rest = three_finished_calls(group, other)
        first.set_exception(ValueError())
        assert await asyncio.wait_for(asyncio.shield(asyncio.gather(*rest)), 20) == [2, 2]
        assert isinstance(first.exception(), ValueError)


async def test_a_log_handler_that_raises_leaves_no_call_pending(monkeypatch):
    class Failing(logging.Handler):
        def emit(self, record):
            raise OSError("the log's disk is full")

    monkeypatch.setattr(logging.getLogger("aiocoll"), "handlers", [Failing()])
    async with ranks(2) as (group, _):
        works = [group.barrier(timeout=0.01), group.barrier()]
        assert not (await asyncio.wait(works, timeout=20))[1]
        assert [type(work.exception()) for work in works] == [aiocoll.OpTimeoutError, aiocoll.AbortedError]


def test_ctrl_c_between_two_ends_loses_neither():
    def interrupted(work):
        raise KeyboardInterrupt

    async def start():
        works.extend(three_finished_calls(*groups))
        works[0].add_done_callback(interrupted)
        works[0].add_done_callback(called.append)
        await asyncio.wait(works)

    loop, opening, works, called = asyncio.new_event_loop(), ranks(2), [], []
    groups = loop.run_until_complete(opening.__aenter__())
    try:
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(start())
        assert not loop.run_until_complete(asyncio.wait(works, timeout=20))[1]
        assert [work.result() for work in works] == [2] * 3 and called == works[:1]
    finally:
        loop.run_until_complete(opening.__aexit__(None, None, None))
        loop.close()


async def receive_with_little_memory(group):
    if group.rank:
        return await asyncio.gather(group.send_object(bytes(200 << 20), 0), group.send_object("small", 0, 1))
    works = group.recv_object(1), group.recv_object(1, 1)
    spin_until(idle(group))
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (100 << 20), resource.RLIM_INFINITY))
    await asyncio.wait(works, timeout=20)
    return type(works[0].exception()), works[1].result()


async def test_an_object_too_large_for_memory_fails_only_its_own_call():
    assert (await run_in_processes(receive_with_little_memory, 2))[0] == (MemoryError, "small")


async def test_a_request_that_the_store_fails_on_leaves_no_other_waiting(monkeypatch):
    async with aiocoll.serve_store("127.0.0.1", 0) as server, aiocoll.connect_store("127.0.0.1", server.port) as store:
        monkeypatch.setattr(server._server.state, "_dispatch", lambda *_: 1 / 0)
        outcomes = await asyncio.gather(*(store.set(key, 1, timeout=20) for key in "ab"), return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [aiocoll.StoreError] * 2
