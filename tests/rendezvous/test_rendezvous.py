import asyncio
import contextlib
import os
import random
import socket
import struct

import pytest
from control_support import a_peer, descriptors, until

import aiocoll
from aiocoll._net.credentials import Credentials
from aiocoll._net.sockets import listen
from aiocoll._rendezvous import meeting, store_finder
from aiocoll._rendezvous.launchers import JobAddress
from aiocoll._rendezvous.meeting import meet
from aiocoll._store import lease, registry
from aiocoll._store.server import serve_store
from aiocoll._store.store import connect_store
from aiocoll.errors import AuthError, InitTimeoutError, StoreError

HOST = "127.0.0.1"


@pytest.fixture
async def arrive(port):
    """Starts one rank's `meet` as a task. Whatever it opens is closed after the test."""
    tasks = []

    def arrive(rank, size=2, *, host=HOST, token="secret", timeout=30, **extra):
        def make_card(_, bind_host):
            return a_peer(neighbourhood=bind_host, **extra)  # a field that the meeting only carries

        async def met():
            job = JobAddress(host, port, rank, size, Credentials(token), may_host=rank == 0)
            job_store, founding = await meet(job, timeout, make_card)
            return job_store, founding.peers

        tasks.append(asyncio.create_task(met()))
        return tasks[-1]

    yield arrive
    for task in tasks:
        task.cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.gather(*(outcome[0].close() for outcome in outcomes if isinstance(outcome, tuple)))


@pytest.mark.parametrize(("host", "address"), [(HOST, HOST), ("localhost", HOST), ("::1", "::1")])
async def test_ranks_meet_in_any_order_and_bind_only_loopback(arrive, host, address):
    if host == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("no IPv6")
    outcomes = await asyncio.gather(*(arrive(rank, 3, host=host) for rank in (2, 1, 0)))
    assert [bool(place._server) for place, _ in outcomes] == [False, False, True]
    assert len({place.store_id for place, _ in outcomes}) == 1
    for _, peers in outcomes:
        assert [(c.id, c.neighbourhood, c.address) for c in peers] == [(n, address, address) for n in range(3)]
    assert len(await outcomes[0][0].store._client.members()) == 3


@pytest.mark.parametrize("resolves", [True, False])
async def test_the_hosts_own_name_works_when_it_resolves_to_loopback_or_not_at_all(arrive, monkeypatch, resolves):
    def getaddrinfo(*args, **kwargs):
        if not resolves:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.1.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket, "gethostname", lambda: "Node7")
    (_, peers), _ = await asyncio.gather(arrive(0, host="node7"), arrive(1, host="node7"))
    assert [(peer.neighbourhood, peer.address) for peer in peers] == [(None, HOST)] * 2


async def test_the_stores_host_advertises_the_address_by_which_others_reached_it(arrive, port, monkeypatch):
    for module in ("_rendezvous.meeting", "_store.server"):  # lets a second loopback address play the network's
        monkeypatch.setattr(f"aiocoll.{module}.is_loopback", lambda host: host == HOST)
    async with serve_store(None, port, "secret"):
        (_, peers), _ = await asyncio.gather(arrive(0), arrive(1, host="127.0.0.2"))
        assert (peers[0].neighbourhood, peers[0].address) == (None, "127.0.0.2")


async def test_aiocoll_interface_overrides_the_address(arrive, monkeypatch):
    for interface, address in [("lo", HOST), ("127.0.0.9", "127.0.0.9")]:
        monkeypatch.setenv("AIOCOLL_INTERFACE", interface)
        assert (await arrive(0, 1))[1][0].address == address
    monkeypatch.setenv("AIOCOLL_INTERFACE", "nonesuch")
    with pytest.raises(ValueError, match="AIOCOLL_INTERFACE"):
        await arrive(0, 1)


@pytest.mark.parametrize("separate", [False, True])
async def test_fifty_rounds_on_one_address_never_mix(arrive, port, separate):
    async def rank(number):
        rng = random.Random(number)
        for round in range(50):
            place, peers = await arrive(number, port=round)
            assert [peer.port for peer in peers] == [round, round]
            assert bool(place._server) == (number == 0 and not separate)
            await asyncio.sleep(rng.choice([0, 0, 0.02]))
            await place.close()

    before = descriptors()
    async with serve_store(HOST, port, "secret") if separate else contextlib.nullcontext():
        await asyncio.gather(rank(0), rank(1))
    await until(lambda: descriptors() <= before + 2)  # libuv keeps a pipe for the life of the process


async def test_strangers_neither_count_nor_delay_and_the_late_rank_is_logged(arrive, port, monkeypatch, caplog):
    monkeypatch.setattr(meeting, "REPORT_AFTER", 0.01)
    first = arrive(0)
    await until(lambda: "rank 0 is waiting, since so far rank 1 of 2 never came" in caplog.text)
    with contextlib.ExitStack() as stack:
        reset, _silent, http = (stack.enter_context(socket.create_connection((HOST, port))) for _ in range(3))
        reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        reset.close()
        http.send(b"GET / HTTP/1.1\r\nHost: store\r\n\r\n")
        await asyncio.gather(first, arrive(1, timeout=10))


async def test_every_waiting_rank_learns_who_never_came(arrive):
    for error in await asyncio.gather(arrive(0, 4, timeout=1), arrive(2, 4), return_exceptions=True):
        assert isinstance(error, InitTimeoutError)
        assert error.missing == [1, 3]


async def test_no_store_means_that_rank_0_is_missing(arrive, port):
    for call in (arrive(1, timeout=0.05), arrive(-1, -1, timeout=0.05)):
        with pytest.raises(InitTimeoutError, match=f"{HOST}:{port}") as caught:
            await call
        assert caught.value.missing == [0]


async def test_disagreeing_sizes_fail_both_ranks(arrive):
    for error in await asyncio.gather(arrive(0, 2), arrive(1, 3), return_exceptions=True):
        assert isinstance(error, StoreError)
        assert "world size" in str(error)


async def test_a_wrong_token_fails_at_once(arrive):
    arrive(0)
    with pytest.raises(AuthError):
        await arrive(1, token="wrong")


async def test_a_rank_taken_in_a_formed_job_is_refused(arrive, monkeypatch):
    monkeypatch.setattr(registry, "RIVAL_GRACE", 0.05)
    await asyncio.gather(arrive(0), arrive(1))
    monkeypatch.setattr(meeting, "open_seats", tuple)
    with pytest.raises(StoreError, match=f"two processes claim rank 1: pid {os.getpid()}"):
        await arrive(1, pid=1)


async def test_a_port_held_by_something_else_is_named(arrive, port, monkeypatch):
    monkeypatch.setattr(store_finder, "PROBE_TIMEOUT", 0.05)
    with listen(HOST, port), pytest.raises(StoreError, match="port is in use"):
        await arrive(0)


async def test_so_it_is_while_waiting_and_when_the_timeout_comes_first(arrive, port, monkeypatch, caplog):
    monkeypatch.setattr(store_finder, "PROBE_TIMEOUT", 1000)
    monkeypatch.setattr(meeting, "REPORT_AFTER", 0.05)
    with listen(HOST, port):
        with pytest.raises(InitTimeoutError, match="port is in use"):
            await arrive(0, timeout=1)
        caplog.clear()
        arrive(0)
        await until(lambda: "port is in use" in caplog.text)


async def test_a_process_with_no_rank_does_not_wait_for_a_web_server_to_become_a_store(port, monkeypatch):
    async def answer(reader, writer):
        await reader.read(1000)
        writer.write(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        writer.close()

    monkeypatch.setattr(store_finder, "PROBE_TIMEOUT", 0.2)
    async with await asyncio.start_server(answer, HOST, port):
        with pytest.raises(StoreError, match="port is in use"):
            await aiocoll.pool(f"tcp://{HOST}:{port}", timeout=30)


async def test_a_port_that_is_let_go_during_the_last_probe_is_used(arrive, port, monkeypatch):
    async def let_go(*_):
        patch.undo()
        holder.close()
        raise ConnectionResetError

    with listen(HOST, port) as holder, monkeypatch.context() as patch:
        patch.setattr(store_finder, "PROBE_TIMEOUT", -1)
        patch.setattr(store_finder, "open_connection", let_go)
        job_store, _ = await arrive(0, 1)
    assert job_store._server.port == port


async def test_one_stall_does_not_make_a_store_pass_for_something_else(arrive, port, monkeypatch):
    async def stall(*_):
        patch.undo()
        await asyncio.Event().wait()

    async with serve_store(HOST, port, "secret") as store:
        with monkeypatch.context() as patch:
            patch.setattr(store_finder, "PROBE_TIMEOUT", 1.0)
            patch.setattr(store_finder, "open_connection", stall)
            job_store, _ = await arrive(0, 1)
        assert job_store.address == (HOST, store.port) and job_store._server is None


async def test_a_cancelled_host_frees_its_port(arrive, port):
    for step in range(30):
        task = arrive(0)
        await asyncio.sleep(step * 2e-4)
        task.cancel()
        await asyncio.wait([task])
        listen(HOST, port).close()


async def test_a_host_lingers_for_clients_only_if_users_stored_something(arrive, monkeypatch):
    monkeypatch.setattr(lease, "LINGER", 1000)
    (host, _), _ = await asyncio.gather(arrive(0), arrive(1))
    await host.close()
    (host, _), (guest, _) = await asyncio.gather(arrive(0), arrive(1))
    await host.store.set("result", 42)
    closing = asyncio.create_task(host.close())
    assert await guest.store.get("result") == 42
    await guest.close()
    await closing


async def test_those_that_keep_the_address_host_the_next_store_there_and_return_to_it(arrive, port):
    (old, _), *rest = await asyncio.gather(*(arrive(rank, 3) for rank in range(3)))
    (first, _), (second, _) = rest
    store, old_id = second.store, second.store_id
    await old.close()
    await until(lambda: store._client.closed)
    first.keep_address(), second.keep_address()
    await until(lambda: first.store_id == second.store_id != old_id)
    assert bool(first._server) != bool(second._server) and second.store is store
    await asyncio.gather(first.confirm(), second.confirm())
    async with connect_store(HOST, port, "secret") as visitor:
        assert sorted(card["id"] for card in await visitor._client.members()) == [1, 2]
