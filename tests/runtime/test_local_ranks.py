"""A process keeps its number on its host, and a replacement gets the one that is free."""

import asyncio

import pytest

import aiocoll
from aiocoll._rendezvous.local_ranks import with_local_ranks
from aiocoll._rendezvous.peer import Peer

ANYONE = {"pid": 1, "process": "", "machine": "m", "cores": "1", "quota": None, "port": 1, "local_name": ""}


def numbers(*peers):
    """Each is a host, the number that it has or -1, and the one that it prefers."""
    cards = [
        Peer(**ANYONE, neighbourhood=None, peer_timeout=1, host=host, local_rank=own, preferred_local_rank=wish)
        for host, own, wish in peers
    ]
    return [peer.local_rank for peer in with_local_ranks(cards)]


def test_each_host_is_numbered_from_zero():
    assert numbers(*((host, -1, None) for host in "abaab")) == [0, 0, 1, 2, 1]


def test_a_preferred_number_is_given_only_if_it_is_free():
    assert numbers(("a", 0, 5), ("a", -1, None), ("a", -1, 1), ("a", -1, 0), ("b", -1, 1)) == [0, 2, 1, 3, 1]


@pytest.mark.parametrize(("variable", "expected"), [(None, 1), ("LOCAL_RANK", 2), ("SLURM_LOCALID", 2)])
async def test_numbers_last_through_a_recovery_and_are_inherited(variable, expected, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, " 2 ")
    async with aiocoll.serve_store("127.0.0.1", 0) as store:
        address = f"tcp://127.0.0.1:{store.port}"
        others = [asyncio.ensure_future(aiocoll.init(address, rank=rank, world_size=4)) for rank in range(4)]
        first, *lost, last = await asyncio.gather(*others)
        monkeypatch.setattr(aiocoll._rendezvous.local_ranks, "_earlier", {})  # as in a new process
        await asyncio.gather(*(group.close() for group in lost))
        groups = await asyncio.gather(first.recover(3), last.recover(3), aiocoll.join(address))
        assert [group.local_rank for group in groups] == [0, 3, expected]
        parts = await asyncio.gather(*(group.split(group.rank) for group in groups))
        assert [part.local_rank for part in parts] == [0, 3, expected]

        monkeypatch.setenv("LOCAL_RANK", "0")
        await groups[0].close()
        await groups[2].close()
        again = await asyncio.gather(groups[1].recover(2), aiocoll.join(address))
        assert [group.local_rank for group in again] == [3, expected]  # which still has that GPU
        await asyncio.gather(*(group.close() for group in again))
