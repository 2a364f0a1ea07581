import asyncio
import contextlib
import os
import random
import socket
import struct

import pytest
from control_support import until

from aiocoll._net import acceptor, handshake, sockets
from aiocoll._net.acceptor import Acceptor
from aiocoll._net.credentials import Credentials
from aiocoll._net.handshake import dial
from aiocoll._net.messages import recv_message, send_message
from aiocoll._net.sockets import listen, listen_local
from aiocoll.errors import AuthError


@contextlib.contextmanager
def echo(sock=None, token="secret"):
    """A listener that returns one message; gives its address and the acceptor."""

    async def serve(peer):
        with peer:
            await send_message(peer, await recv_message(peer, 1 << 24))

    sock = sock or listen("127.0.0.1", 0)
    with contextlib.closing(Acceptor(sock, Credentials(token), "rank", serve)) as listener:
        yield sock.getsockname()[:2], listener


async def round_trip(address, value=1, token="secret"):
    with await dial(address, Credentials(token), "rank") as sock:
        await send_message(sock, value)
        return await recv_message(sock, 1 << 24)


async def read_to_end(reader):
    with contextlib.suppress(ConnectionError):
        await reader.read()


async def test_messages_cross_tcp_and_unix_sockets():
    value, name = {1: os.urandom(3 << 20)}, f"aiocoll-test-{os.getpid()}"
    with echo() as (address, _), echo(listen_local(name)):
        assert await round_trip(address, value) == await round_trip(name, value) == value


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="no IPv6")
async def test_all_interfaces_means_both_families():
    with echo(listen(None, 0)) as ((_, port), _):
        assert await round_trip(("::1", port)) == await round_trip(("127.0.0.1", port)) == 1


@pytest.mark.parametrize(("theirs", "ours"), [("a", "b"), ("a", ""), ("", "b")])
async def test_another_token_is_an_auth_error(theirs, ours):
    with echo(token=theirs) as (address, _), pytest.raises(AuthError, match="token"):
        await dial(address, Credentials(ours), "rank")


async def test_another_service_is_not_taken_for_the_one_dialled():
    with echo() as (address, _), pytest.raises(ConnectionError, match="not an aiocoll store"):
        await dial(address, Credentials("secret"), "store")


@pytest.mark.parametrize(("version", "complaint"), [(handshake.VERSION + 1, "version"), (handshake.VERSION, "token")])
async def test_a_listener_must_match_the_version_and_prove_the_token_which_it_never_sees(version, complaint):
    heard = asyncio.get_running_loop().create_future()

    async def impostor(reader, writer):
        writer.write(struct.pack("!8sH8s?32s?32s", b"aiocoll", version, b"rank", False, b"", True, b""))
        try:
            heard.set_result(await reader.read())
        except ConnectionError:
            heard.set_result(b"")
        writer.close()

    async with await asyncio.start_server(impostor, "127.0.0.1") as server:
        with pytest.raises(AuthError, match=complaint):
            await dial(server.sockets[0].getsockname(), Credentials("secret", encrypt=False), "rank")
        assert b"secret" not in await heard


async def test_a_unix_peer_of_another_user_is_refused(monkeypatch):
    name, other = f"aiocoll-test-{os.getpid()}", os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with echo(listen_local(name)):
        with pytest.raises(PermissionError):
            await dial(name, Credentials("secret"), "rank")
        reader, writer = await asyncio.open_unix_connection("\0" + name)
        assert await reader.read() == b""
        writer.close()


async def test_a_message_is_read_exactly_and_within_its_limit():
    left, right = socket.socketpair()
    with left, right:
        right.setblocking(False)
        await send_message(left, "first")
        left.send(b"rest")
        assert await recv_message(right, 100) == "first"
        assert right.recv(100) == b"rest"
        await send_message(left, bytes(200))
        with pytest.raises(ConnectionError, match="limit"):
            await recv_message(right, 100)


async def test_a_socket_that_connects_to_itself_is_refused_and_frees_the_port(monkeypatch, port):
    create = sockets._new_socket

    def lent_that_port(family):
        sock = create(family)
        sock.bind(("127.0.0.1", port))
        return sock

    with monkeypatch.context() as patch:
        patch.setattr(sockets, "_new_socket", lent_that_port)
        with pytest.raises(ConnectionRefusedError):
            await dial(("127.0.0.1", port), Credentials("secret"), "rank")
    with echo(listen("127.0.0.1", port)) as (address, _):
        assert await round_trip(address) == 1


async def test_a_listener_that_closes_during_the_tcp_handshake_is_noticed(monkeypatch):
    connect = sockets._connect

    async def lose_the_race(family, name):
        sock = await connect(family, name)
        listener.close()
        return sock

    monkeypatch.setattr(sockets, "_connect", lose_the_race)
    with listen("127.0.0.1", 0) as listener:
        # The kernel then holds the connection half open, so closing sends no reset: the race, every time.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1000)
        with pytest.raises(ConnectionResetError):
            await dial(listener.getsockname(), Credentials("secret"), "rank")


@pytest.mark.parametrize("local", [False, True])
async def test_a_listener_that_has_hung_up_is_still_heard(monkeypatch, local):
    connect, name = sockets._connect, f"aiocoll-test-{os.getpid()}"

    async def turned_away(family, name):
        sock = await connect(family, name)
        with listener.accept()[0] as peer:
            peer.send(handshake.out_of_descriptors("rank"))
        return sock

    monkeypatch.setattr(sockets, "_connect", turned_away)
    listener = listen_local(name) if local else listen("127.0.0.1", 0)
    with listener, pytest.raises(OSError, match="run out of file descriptors"):
        await dial(name if local else listener.getsockname(), Credentials("secret"), "rank")


async def test_a_silent_stranger_is_dropped(monkeypatch):
    monkeypatch.setattr(acceptor, "HANDSHAKE_TIMEOUT", 0.05)
    with echo() as (address, _):
        reader, writer = await asyncio.open_connection(*address)
        await read_to_end(reader)
        writer.close()


async def test_a_crowd_of_silent_strangers_makes_way(monkeypatch):
    monkeypatch.setattr(acceptor, "HANDSHAKE_TIMEOUT", 1000)
    with echo() as (address, listener), contextlib.ExitStack() as strangers:
        listener._room = 8
        for _ in range(12):
            strangers.enter_context(socket.create_connection(address))
        assert await round_trip(address) == 1
        assert len(listener._unproven) <= 8


async def test_random_answers_are_dropped_quietly(caplog):
    rng = random.Random(1)
    with echo() as (address, listener):
        for _ in range(200):
            reader, writer = await asyncio.open_connection(*address)
            writer.write(rng.choice([b"", b"aiocoll\0", b"aiocoll\0\0\1"]) + rng.randbytes(rng.randrange(150)))
            writer.write_eof()
            await read_to_end(reader)
            writer.close()
        assert await round_trip(address) == 1
        await until(lambda: not listener._tasks)
    assert not caplog.records
