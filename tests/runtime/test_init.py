import asyncio
import contextlib
import os
import socket
from pathlib import Path

import numpy as np
import pytest
from control_support import reserve_port, until
from processes import finish, holdings, scripts

import aiocoll
from aiocoll._runtime import connector, endpoint


def open_all(address, size, ranks=None, **options):
    ranks = range(size) if ranks is None else ranks
    openings = (aiocoll.init(address, rank=rank, world_size=size, **options) for rank in ranks)
    return asyncio.gather(*openings, return_exceptions=True)


async def sum_and_close(groups):
    assert await asyncio.gather(*(group.all_reduce(np.ones(1)) for group in groups)) == [len(groups)] * len(groups)
    await asyncio.gather(*(group.close() for group in groups))


@pytest.mark.parametrize("host", ["127.0.0.1", "LOCALHOST ", "::1", "[::1]"])
async def test_two_ranks_meet_in_one_loop(host, port, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", host)
    monkeypatch.setenv("MASTER_PORT", str(port))
    groups = await open_all("env://", 2, [1, 0], transport="tcp")
    assert [(group.rank, group.local_rank, group.size) for group in groups] == [(1, 1, 2), (0, 0, 2)]
    assert groups[0].members == tuple((rank, socket.gethostname(), os.getpid(), None) for rank in range(2))
    await groups[0].store.set("key", [1])
    assert await groups[1].store.get("key") == [1]
    await sum_and_close(groups)


async def test_every_waiting_rank_learns_who_never_came(port):
    before = holdings()
    for error in await open_all(f"tcp://127.0.0.1:{port}", 4, [0, 2], timeout=0.5):
        assert isinstance(error, aiocoll.InitTimeoutError) and error.missing == [1, 3]
    assert holdings() == before


async def test_cancelling_init_leaves_nothing_open(port):
    before = holdings()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(aiocoll.init(f"tcp://127.0.0.1:{port}", rank=0, world_size=2), 0.1)
    assert holdings() == before


async def test_a_wrong_token_is_refused():
    async with aiocoll.serve_store("127.0.0.1", 0, "right") as store:
        with pytest.raises(aiocoll.AuthError):
            await aiocoll.init(f"tcp://127.0.0.1:{store.port}", rank=1, world_size=2, token="wrong")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transport": "rdma"}, "transport must be one of auto, tcp"),
        ({"peer_timeout": 0}, "peer_timeout must be at least"),
        ({"backend": "nope"}, "no backend is named 'nope'"),
        ({"rank": 2}, "rank"),
    ],
)
def test_bad_options_are_refused_at_the_call(options, message):
    with pytest.raises(ValueError, match=message):
        aiocoll.init("tcp://127.0.0.1:1", **{"rank": 0, "world_size": 2, **options})


async def test_a_failed_connection_names_both_ranks_the_address_and_the_settings(port, monkeypatch):
    real = endpoint.Endpoint.open
    with reserve_port() as first, reserve_port() as second:
        wrong = [closed.getsockname()[1] for closed in (first, second)]
        unused = iter(wrong)
        monkeypatch.setattr(endpoint.Endpoint, "open", lambda *args: real(*args).replace(port=next(unused)))
        errors = await open_all(f"tcp://127.0.0.1:{port}", 2, transport="tcp", timeout=None)
    for rank, error in enumerate(map(str, errors)):
        assert any(f"rank {rank} cannot connect to rank {1 - rank} at 127.0.0.1:{each}" in error for each in wrong)
        assert "ports=" in error and "advertise=" in error


async def test_a_rank_that_never_dials_is_named_at_the_timeout(port, monkeypatch):
    monkeypatch.setattr(connector, "request", lambda *_: asyncio.Event().wait())
    errors = await open_all(f"tcp://127.0.0.1:{port}", 2, timeout=1)
    assert [(type(error), error.missing) for error in errors] == [(aiocoll.InitTimeoutError, [r]) for r in (1, 0)]


@pytest.mark.parametrize("victim", [0, 1, 3])
async def test_a_death_between_meeting_and_connecting_is_named_without_a_timeout(port, victim):
    source = f"""
        if RANK == {victim}:
            aiocoll._runtime.entering.form = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

        async def main():
            try:
                await aiocoll.init(timeout=None)
            except aiocoll.PeerLostError as error:
                print(error.ranks)
        asyncio.run(main())
    """
    async with aiocoll.serve_store("127.0.0.1", port), scripts(source, 4, port) as ranks:
        assert [await finish(rank) for rank in ranks if rank is not ranks[victim]] == [f"[{victim}]\n"] * 3


@pytest.mark.parametrize("separate_store", [False, True])
async def test_rounds_on_one_address_read_nothing_of_the_last(port, separate_store):
    async def rank(rank):
        for round in range(50):
            async with aiocoll.init(f"tcp://127.0.0.1:{port}", rank=rank, world_size=2, timeout=30) as group:
                assert await group.all_reduce(np.array(round)) == 2 * round
                if round % 5 == rank:
                    await asyncio.sleep(0.02)

    async with aiocoll.serve_store("127.0.0.1", port) if separate_store else contextlib.nullcontext():
        await asyncio.gather(rank(0), rank(1))


async def test_close_delivers_what_it_owes(port, transport):
    source = """
        async def main():
            for round in range(200):
                async with aiocoll.init(timeout=60) as group:
                    await group.barrier()
                    assert (await group.broadcast(np.full(30_000, RANK), round % 4) == round % 4).all()
        asyncio.run(main())
    """
    async with scripts(source, 4, port, AIOCOLL_TRANSPORT=transport) as ranks:
        assert [await finish(rank) for rank in ranks] == [""] * 4


async def test_strangers_disturb_neither_the_meeting_nor_the_job(port):
    def pester(address):
        silent, talker, resetter = (socket.create_connection(address) for _ in range(3))
        talker.sendall(b"GET / HTTP/1.1\r\n\r\n" + b"\xff" * 10_000)
        resetter.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
        resetter.close()
        stack.enter_context(silent)
        stack.enter_context(talker)

    with contextlib.ExitStack() as stack:
        async with aiocoll.serve_store("127.0.0.1", port, "t"), aiocoll.connect_store("127.0.0.1", port, "t") as store:
            pester(("127.0.0.1", port))
            groups = await open_all(f"tcp://127.0.0.1:{port}", 2, token="t")
            peers = await store._client.members()
            assert [peer["address"] for peer in peers] == ["127.0.0.1"] * 2
            for peer in peers:
                pester((peer["address"], peer["port"]))
            await sum_and_close(await asyncio.gather(*(group.dup() for group in groups)))
            await sum_and_close(groups)


async def test_without_shared_memory_on_one_rank_both_ends_use_tcp_and_warn_once(port):
    source = """
        import resource
        if RANK == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

        async def main():
            async with aiocoll.init() as world, await world.dup() as group:
                assert (await group.all_reduce(np.ones(1 << 20)) == 2).all()
                print(group.stats()["bytes_sent_shm"])
        asyncio.run(main())
    """
    async with scripts(source, 2, port) as ranks:
        for rank in ranks:
            warning, shared = (await finish(rank)).splitlines()
            assert "uses TCP" in warning and "rank 1 cannot reserve shared memory" in warning and shared == "0"


async def test_shared_memory_comes_with_the_first_call_and_is_private_and_has_no_name(port):
    def files():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[0] for line in lines if "memfd:aiocoll" in line]

    groups = await open_all(f"tcp://127.0.0.1:{port}", 2)
    assert not files()
    await asyncio.gather(*(group.all_reduce(np.ones(100)) for group in groups))
    assert len(files()) == 4  # each rank maps both
    for place in files() if os.geteuid() == 0 else []:
        status = os.stat(f"/proc/self/map_files/{place}")
        assert (status.st_mode & 0o777, status.st_nlink) == (0o600, 0) and status.st_blocks * 512 <= 256 << 10
    await sum_and_close(groups)


async def test_the_store_answers_while_rank_zero_blocks_its_loop(port):
    (group,) = await open_all(f"tcp://127.0.0.1:{port}", 1)
    source = f"""
        async def main():
            async with aiocoll.connect_store("127.0.0.1", {port}) as store:
                await store.set("key", 1)
                print(await store.get("key"))
        asyncio.run(main())
    """
    async with group, scripts(source, 1, port) as (client,):
        while os.path.exists(f"/proc/{client.pid}/fd/1"):
            pass
        assert await finish(client) == "1\n"


async def test_a_recovered_group_closes_once_it_and_those_that_it_replaced_are_dropped(port):
    before = holdings()
    dropper, peer = await open_all(f"tcp://127.0.0.1:{port}", 2)
    async with peer:
        dropper.abort()
        _, peer = await asyncio.gather(dropper.recover(), peer.recover())
        del _
        await asyncio.sleep(0)
        recovered = await dropper.recover()  # the first still leads to it
        await asyncio.gather(recovered.barrier(), peer.barrier())
        with pytest.warns(ResourceWarning, match="dropped without close"):
            del dropper, recovered
            await asyncio.sleep(0)
        with pytest.raises(aiocoll.PeerLostError, match="closed the group"):
            await peer.barrier(timeout=30)
    await until(lambda: holdings() == before)


async def test_groups_leave_nothing_behind_whether_closed_or_dropped(port, transport):
    before = holdings()
    groups = await open_all(f"tcp://127.0.0.1:{port}", 2, transport=transport)
    await asyncio.gather(*(group.barrier() for group in groups))  # which opens their own links
    level = holdings()
    for _ in range(500):
        await sum_and_close(await asyncio.gather(*(group.dup() for group in groups)))
    assert holdings() == level
    with pytest.warns(ResourceWarning, match="dropped without close"):
        for _ in range(100):
            await asyncio.gather(*(group.dup() for group in groups))
        await until(lambda: holdings() == level)
    await sum_and_close(groups)
    assert holdings() == before
