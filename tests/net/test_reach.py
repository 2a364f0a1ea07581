import asyncio
import socket

import numpy as np
import pytest
from control_support import reserve_port

import aiocoll
from aiocoll._net import addresses, handshake
from aiocoll._net.reach import find_reach
from aiocoll.testing import ranks


@pytest.mark.parametrize("given", ["41000-41002", " 41000 - 41002 ", "41000:41002", "41000..41002", "41000\u201341002"])
def test_a_range_of_ports_includes_its_end_however_it_is_typed(given, monkeypatch):
    assert find_reach(given).ports == find_reach(range(41000, 41003)).ports == range(41000, 41003)
    monkeypatch.setenv("AIOCOLL_PORTS", given)
    assert find_reach().ports == range(41000, 41003)
    assert find_reach(7).ports == find_reach("7").ports == find_reach(np.int32(7)).ports == range(7, 8)


@pytest.mark.parametrize("given", ["", "many", "41000,41002", "5-4", "0-9", "65535-65536", range(0), range(10**30), -1])
def test_bad_ports_are_refused_by_name(given):
    with pytest.raises(ValueError, match=r"^ports must"):
        aiocoll.init("tcp://127.0.0.1:1", rank=0, world_size=1, ports=given)


@pytest.mark.parametrize("option", [{"ports": (1, 9)}, {"ports": True}, {"ports": 1.5}, {"advertise": 5}])
def test_other_types_are_refused_by_name(option):
    with pytest.raises(TypeError, match=f"^{next(iter(option))} must"):
        aiocoll.join("tcp://127.0.0.1:1", **option)


@pytest.mark.parametrize(
    "given", ["host:41000", "[::1]:5", "tcp://host", "0.0.0.0", "::", "a b", "10.0.0.256", "\x1b[2J"]
)
def test_what_is_no_host_cannot_be_advertised(given, monkeypatch):
    monkeypatch.setenv("AIOCOLL_ADVERTISE", given)
    with pytest.raises(ValueError, match=r"^AIOCOLL_ADVERTISE must be the name or address"):
        find_reach()


def test_a_host_is_read_as_people_write_it():
    assert [find_reach(None, host).advertise for host in (" Gate.Example ", "[::1]")] == ["gate.example", "::1"]


async def test_a_name_can_be_advertised_and_the_next_store_keeps_its_port(port):
    with reserve_port() as reserved:
        first = reserved.getsockname()[1]
        options = {"world_size": 3, "transport": "tcp", "token": "secret", "advertise": "localhost"}
        allowed = range(first, min(first + 100, 65536))
        groups = await asyncio.gather(
            *(aiocoll.init(f"tcp://127.0.0.1:{port}", rank=rank, ports=allowed, **options) for rank in range(3))
        )
    assert all(peer.address == "localhost" and peer.port in allowed for peer in groups[0]._local.view.peers)
    closing = asyncio.ensure_future(groups[0].close())
    survivors = await asyncio.gather(*(group.recover() for group in groups[1:]))
    assert [x[0] for x in await asyncio.gather(*(group.all_reduce(np.ones(1)) for group in survivors))] == [2, 2]
    await asyncio.gather(*(group.store.barrier("moved", group.rank, 2) for group in survivors))
    assert survivors[1]._runtime.job_store.address[1] == port
    await asyncio.gather(closing, *(group.close() for group in groups[1:]))


async def test_too_few_ports_are_named_on_every_rank(port):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = [{}, {"ports": taken.getsockname()[1]}]
        inits = (aiocoll.init(f"tcp://127.0.0.1:{port}", rank=r, world_size=2, **options[r]) for r in range(2))
        errors = await asyncio.gather(*inits, return_exceptions=True)
    assert [type(error) for error in errors] == [aiocoll.AbortedError, OSError]
    assert all("ports= (AIOCOLL_PORTS)" in str(error) and "in use" in str(error) for error in errors)


async def test_an_interface_that_the_host_lacks_points_to_advertise(monkeypatch):
    monkeypatch.setenv("AIOCOLL_INTERFACE", "192.0.2.1")
    with pytest.raises(ValueError, match=r"not an address of this machine.*advertise="):
        async with ranks(1):
            pass


async def test_crossed_ports_are_an_error_and_do_not_swap_two_ranks(port, monkeypatch):
    with reserve_port() as one, reserve_port() as two:
        first, second = one.getsockname()[1], two.getsockname()[1]
        crossed, connect = {first: second, second: first}, handshake.connect
        monkeypatch.setattr(handshake, "connect", lambda to: connect((to[0], crossed.get(to[1], to[1]))))
        inits = (
            aiocoll.init(f"tcp://127.0.0.1:{port}", rank=rank, world_size=3, transport="tcp", ports=ports)
            for rank, ports in enumerate([None, first, second])
        )
        errors = await asyncio.gather(*inits, return_exceptions=True)
    assert all(isinstance(error, aiocoll.PeerLostError) for error in errors)
    assert "leads to another process" in str(errors[0]) and "advertise=" in str(errors[0])
    assert f"given up on reaching this one at 127.0.0.1:{first}" in str(errors[1])


async def test_a_store_behind_nat_keeps_to_the_chosen_interface(port, monkeypatch):
    monkeypatch.setenv("AIOCOLL_INTERFACE", "127.0.0.2")
    monkeypatch.setattr(addresses, "_is_ours", lambda address: address == "127.0.0.2")
    async with aiocoll.init(f"tcp://127.0.0.3:{port}", rank=0, world_size=1, advertise="127.0.0.3"):
        socket.create_connection(("127.0.0.2", port)).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
