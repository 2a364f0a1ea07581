import asyncio
import time

import numpy as np
import pytest
from control_support import idle, spin_until

import aiocoll
from aiocoll._cli import main
from aiocoll.testing import ranks


async def assert_nothing_to_report(group, tag=0):
    with pytest.raises(TimeoutError, match=rf"probe\(tag={tag}\) timed out before a message came") as caught:
        await group.probe(tag, timeout=0.02)
    assert not isinstance(caught.value, aiocoll.GroupError)


async def test_each_message_is_reported_once_and_the_oldest_first(transport):
    order = [3, 1, 0, 3, 2, 1, 1]
    async with ranks(4, transport=transport) as groups:
        for group in groups:  # which opens the links
            await asyncio.gather(group.send_object(None, 0), groups[0].recv_object(group.rank))
        await groups[2].send_object("another tag", 0, tag=5)
        for number, rank in enumerate(order):
            await groups[rank].send_object(number, 0)
        assert [await groups[0].probe() for _ in order] == order
        await assert_nothing_to_report(groups[0])
        assert [await groups[0].recv_object(rank) for rank in order] == list(range(len(order)))
        assert groups[0].blocking.probe(5) == 2


@pytest.mark.parametrize("length", [1, 1_000_000])
async def test_waiting_probes_are_answered_in_their_order(length, transport):
    async with ranks(3, transport=transport) as (server, first, second):
        probes = server.probe(), server.probe()
        sends = [second.send(np.ones(length), 0)]
        assert await probes[0] == 2 and not probes[1].done()
        sends.append(first.send_state(np.ones(length), 0))
        assert await probes[1] == 1
        await asyncio.gather(*sends, server.recv(np.empty(length), 2), server.recv_state(1))


async def test_a_message_that_has_a_receive_is_not_reported():
    async with ranks(2) as (server, worker):
        probe, receive = server.probe(), server.recv_object(1)
        await asyncio.gather(worker.send_object(1, 0), receive)
        assert probe.cancel()
        await asyncio.gather(worker.send_object(2, 0), server.recv_object(1))
        await assert_nothing_to_report(server)


async def test_a_probe_cancelled_too_late_loses_no_report():
    async with ranks(3) as (server, first, second):
        probes = []
        for worker in second, first:
            probes.append(server.probe())
            worker.blocking.send_object(None, 0)
            spin_until(idle(server))
        assert all(probe.cancel() for probe in probes)
        assert [await server.probe(), await server.probe()] == [2, 1]
        await asyncio.gather(server.barrier(), first.barrier(), second.barrier())


async def test_a_message_that_was_put_back_is_reported_unless_it_has_been():
    async with ranks(2) as (server, worker):
        receive = server.recv_state(1)
        worker.blocking.send_state(np.ones(100_000), 0)
        spin_until(idle(server))
        assert receive.cancel()
        assert await server.probe() == 1
        time.sleep(0.01)  # the loop is now due a turn, so that calls no longer end on the spot
        assert server.recv_state(1).cancel()
        await assert_nothing_to_report(server)
        assert (await server.recv_state(1)).sum() == 100_000


async def test_a_rank_that_has_left_is_skipped_but_not_what_it_sent(transport):
    async with ranks(4, transport=transport, peer_timeout=1) as (server, silent, brief, lasting):
        probe = server.probe(7)
        await brief.send_object("last words", 0)
        await asyncio.gather(silent.close(), brief.close())
        assert await server.recv_object(await server.probe()) == "last words"
        with pytest.raises(TimeoutError, match="before a message came"):
            await server.probe(timeout=2.5)  # past peer_timeout, after which a wait for a leaver breaks the group
        await lasting.send_object(None, 0, tag=7)
        assert await probe == 3


async def test_a_probe_ends_with_its_group():
    async with ranks(2) as (server, worker):
        probe = server.probe()
        await server.close(timeout=None)
        with pytest.raises(aiocoll.AbortedError, match="closed the group while probe"):
            await probe
        probe = worker.probe()
        worker.abort("enough")
        with pytest.raises(aiocoll.AbortedError, match="enough"):
            await probe


async def test_a_probe_shows_in_a_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOCOLL_TRACE", str(tmp_path))
    async with ranks(1) as (group,):
        await group.send_state(1, 0)
        await group.recv_state(await group.probe())
    assert not main(["trace", str(tmp_path), "-o", str(merged := tmp_path / "merged.out")])
    assert "probe(tag=0)" in merged.read_text()


async def test_a_probe_that_finds_its_message_waiting_can_be_cancelled_too():
    async with ranks(1) as (group,):
        for _ in range(20):
            await group.send_object(None, 0)
            assert group.probe().cancel()
            await group.recv_object(await group.probe(timeout=20))


async def test_a_report_comes_again_if_its_probe_and_then_the_receive_are_cancelled():
    async with ranks(1) as (group,):
        await group.send_object(None, 0)
        works = group.probe(), group.recv_object(0)
        assert all(work.cancel() for work in works)
        assert await group.probe(timeout=20) == 0
