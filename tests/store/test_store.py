import asyncio
import collections
import dataclasses
import datetime
import enum
import http
import os
import resource
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from control_support import descriptors, until

import aiocoll
from aiocoll._base.threads import ControlThread
from aiocoll._net.bookmarks import bookmarked_stores
from aiocoll._net.credentials import find_credentials
from aiocoll._net.handshake import dial
from aiocoll._store.channel import Channel
from aiocoll._store.protocol import MAX_VALUE, frame_start
from aiocoll._store.server import serve_store
from aiocoll._store.store import connect_store
from aiocoll.errors import AuthError, InitTimeoutError, StoreError

HOST = "127.0.0.1"


@pytest.fixture
async def server():
    async with serve_store(HOST, 0) as server:
        yield server


@pytest.fixture
def state(server):
    return server._server.state


@pytest.fixture
async def store(server):
    async with connect_store(HOST, server.port) as store:
        yield store


@pytest.mark.parametrize("value", [None, 0, "", b"", 1.5, [1, [2]], {1: b"x", "y": None}])
async def test_values_come_back_as_set(store, value):
    await store.set("key", value)
    assert await store.get("key", timeout=0) == value


async def test_add_compare_set_and_delete(store):
    assert sorted(await asyncio.gather(*(store.add("n", 1) for _ in range(50)))) == list(range(1, 51))
    assert await store.compare_set("k", "x", "a") is None
    assert await store.compare_set("k", None, "a") == "a"
    assert await store.compare_set("k", None, "b") == "a"
    assert await store.compare_set("k", "a", "b") == "b"
    with pytest.raises(StoreError, match="not an integer"):
        await store.add("k", 1)
    with pytest.raises(StoreError, match="64 bits"):
        await store.add("n", 2**63 - 1)
    assert [await store.delete("k"), await store.delete("k")] == [True, False]


async def test_get_and_wait_end_when_the_keys_are_set(store):
    get, wait = asyncio.create_task(store.get("a")), asyncio.create_task(store.wait(["a", "b"]))
    await store.set("a", 1)
    assert await get == 1
    assert not wait.done()
    await store.set("b", 2)
    await wait


async def test_a_wait_that_times_out_or_is_cancelled_leaves_nothing(store, state):
    await store.set("there", 1)
    with pytest.raises(TimeoutError, match="nobody set 'absent'"):
        await store.wait(["there", "absent"], timeout=0.01)
    for call in (store.get("absent", timeout=None), store.barrier("b", 0, 2)):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call, 0.01)
    await store.get("there")
    assert not state.watchers and not state.barriers


async def test_a_reply_that_came_while_the_loop_was_blocked_is_no_timeout(store, state):
    call = asyncio.create_task(store.set("k", 1, timeout=0.01))
    await asyncio.sleep(0)
    while not state.values:
        time.sleep(0.01)
    time.sleep(0.2)
    await call


async def test_bad_arguments_and_limits_harm_nothing(store):
    for error, call in [
        (TypeError, store.set(1, 1)),
        (TypeError, store.set("k", object())),
        (ValueError, store.set("k" * 2000, 1)),
        (ValueError, store.set("k", bytes(MAX_VALUE))),
        (ValueError, store.wait([f"{n:1000}" for n in range(2000)])),
        (ValueError, store.get("k", timeout=-1)),
        (ValueError, store.barrier("b", 2, 2)),
    ]:
        with pytest.raises(error):
            await call
    largest = os.urandom(MAX_VALUE - 5)
    await store.set("k", largest)
    assert await asyncio.gather(store.get("k"), store.compare_set("k", largest, 1)) == [largest, 1]


async def test_subclasses_are_stored_as_their_plain_base_and_nothing_else_is_converted(store):
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    await store.set("k", [np.float64(0.5), np.str_("s"), http.HTTPStatus.OK, ordered, (1,), memoryview(b"m")])
    assert repr(await store.get("k")) == "[0.5, 's', 200, {'b': 2, 'a': 1}, [1], b'm']"
    cycle = []
    cycle.append(cycle)
    point = dataclasses.make_dataclass("Point", ["x"])(1)
    for bad in {1}, point, datetime.date.min, enum.Enum("Colour", "RED").RED, np.int64(1), 2**64, "\ud800", cycle:
        with pytest.raises(TypeError, match="plain msgpack values only"):
            await store.set("k", {"inside": [bad]})


def test_a_cycle_is_refused_however_high_the_recursion_limit():
    program = "import sys; from aiocoll._store.protocol import encode; sys.setrecursionlimit(10**7); "
    ended = subprocess.run([sys.executable, "-c", program + "x = []; x.append(x); encode(x)"], capture_output=True)
    assert ended.stderr.endswith(b"nested more than 1024 deep, or contains itself\n")


async def test_a_barrier_is_reusable_at_once_and_leaves_no_state(store, state):
    async def rank(number):
        for round in range(30):
            await store.barrier("b", number, 3)
            assert await store._client.gather("b", number, 3, [number, round], 30) == [
                [0, round],
                [1, round],
                [2, round],
            ]

    await asyncio.gather(*map(rank, range(3)))
    assert not state.barriers and not state.values


async def test_the_first_timeout_tells_every_waiter_who_is_missing(store):
    calls = store.barrier("b", 0, 4, timeout=None), store.barrier("b", 2, 4, timeout=0.05)
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, InitTimeoutError)
        assert error.missing == [1, 3]


@pytest.mark.parametrize(("second", "cause"), [((1, 3), "two processes claim rank 1"), ((2, 4), "world size")])
async def test_a_barrier_refuses_every_waiter_when_they_conflict(store, second, cause):
    calls = store.barrier("b", 0, 3), store.barrier("b", 1, 3), store.barrier("b", *second)
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, StoreError)
        assert cause in str(error)


async def test_a_thousand_clients_pass_one_barrier(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("too few file descriptors")

    async def client(rank):
        async with connect_store(HOST, server.port) as store:
            await store.barrier("all", rank, 1000)

    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    try:
        await asyncio.gather(*map(client, range(1000)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def test_running_out_of_descriptors_is_reported_to_the_client_and_the_log():
    command = 'ulimit -n 64 && exec "$0" -m aiocoll store --port 0'
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec("sh", "-c", command, sys.executable, stdout=pipe, stderr=pipe)
    stores = []
    try:
        port = int((await process.stdout.readline()).rpartition(b":")[2])
        with pytest.raises(StoreError, match="run out of file descriptors"):
            for _ in range(64):
                stores.append(await connect_store(HOST, port))
        assert await stores[0].add("still works", 1) == 1
    finally:
        await asyncio.gather(*(store.close() for store in stores))
        process.terminate()
        _, log = await process.communicate()
    assert b"run out of file descriptors" in log
    assert process.returncode == 0


async def test_a_client_works_from_other_loops_until_its_own_stops(server, store):
    await asyncio.to_thread(asyncio.run, store.set("k", 1))
    thread = ControlThread()
    far = await thread.call(connect_store(HOST, server.port))
    assert await far.get("k") == 1
    await thread.aclose()
    assert far._client.closed
    with pytest.raises(StoreError, match="closed"):
        await far.get("k")


async def test_closing_the_server_ends_calls_that_wait(server, store, state):
    get = asyncio.create_task(store.get("never"))
    await until(lambda: state.watchers)
    await server.close()
    with pytest.raises(StoreError, match="was lost"):
        await get
    assert store._client.closed


async def test_a_client_that_reads_no_replies_or_talks_nonsense_disturbs_nobody(server, store):
    await store.set("big", bytes(1 << 22))
    with (
        await dial((HOST, server.port), find_credentials(), "store") as deaf,
        await dial((HOST, server.port), find_credentials(), "store") as rude,
    ):
        deaf.send(b"".join(frame_start([n, "get", "big", None], 0) for n in range(500)))
        rude.send(b"GET / HTTP/1.1\r\n\r\n")
        assert await asyncio.get_running_loop().sock_recv(rude, 1) == b""
        assert await store.add("n", 1) == 1
        assert all(len(channel.unsent) <= 2 for channel in server._server._channels.values())


async def test_a_client_may_start_first_and_takes_the_token_from_the_environment(port, monkeypatch):
    with pytest.raises(StoreError, match="could not reach"):
        await connect_store(HOST, port, timeout=0.05)
    monkeypatch.setenv("AIOCOLL_TOKEN", "secret")
    early = asyncio.create_task(connect_store(HOST, port))
    async with serve_store("LOCALHOST ", port, "secret"), await early:
        with pytest.raises(AuthError):
            await connect_store(HOST, port, "wrong")
        with pytest.raises(StoreError, match="in use"):
            await serve_store(HOST, port)


async def test_a_store_whose_thread_ends_without_closing_it_leaves_no_bookmark():
    def is_bookmarked():
        return "only this test's" in [each.credentials.token for each in bookmarked_stores()]

    server = await serve_store(HOST, 0, "only this test's")
    assert is_bookmarked()
    await server._thread.aclose()
    assert not is_bookmarked()


async def test_opening_cancelled_at_any_moment_leaves_nothing(store):
    async def use():
        async with serve_store(HOST, 0) as server, connect_store(HOST, server.port) as store:
            await store.set("k", 1)

    before = descriptors(), threading.active_count()
    for step in range(100):
        task = asyncio.create_task(use())
        await asyncio.sleep(step * 1e-4)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or not task.exception()
    await until(lambda: descriptors() <= before[0] and threading.active_count() <= before[1])


def test_a_reset_right_behind_a_reply_closes_the_channel_on_uvloop():
    """libuv reports an error once and then stops watching, though the reply is all that the next read gives."""

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as server:
            ours, frames, closed = socket.create_connection(server.getsockname()), [], asyncio.Event()
            with server.accept()[0] as theirs:
                theirs.sendall(frame_start([0, "ok"], 0))
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
            ours.setblocking(False)
            Channel(ours, lambda head, _: frames.append(head), closed.set, throttled=False)
            await asyncio.wait_for(closed.wait(), 10)
            assert frames == [[0, "ok"]]

    aiocoll.run(main())
