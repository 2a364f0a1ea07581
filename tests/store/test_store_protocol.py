import contextlib
import random
import struct
from types import SimpleNamespace

import pytest

from aiocoll._store.protocol import MAX_BODY, OK, REFUSED, FrameParser, ProtocolError, encode, frame_start
from aiocoll._store.state import Client, StoreState


def test_frames_survive_any_cutting():
    frames = [([n, "set", "k" * n], bytes(n * 7)) for n in range(20)]
    parser, seen = FrameParser(), []
    for byte in b"".join(frame_start(head, len(body)) + body for head, body in frames):
        parser.feed(bytes([byte]))
        seen += iter(parser.next_frame, None)
    assert seen == frames


def test_an_oversized_frame_is_refused_before_it_arrives():
    parser = FrameParser()
    parser.feed(struct.pack("!II", 1, MAX_BODY + 1))
    with pytest.raises(ProtocolError):
        parser.next_frame()


def test_a_full_store_refuses_until_keys_are_deleted(monkeypatch):
    monkeypatch.setattr("aiocoll._store.state.MAX_STORED", 1000)
    statuses = []
    state, client = StoreState(None), Client(lambda head, body: statuses.append(head[1]))
    for request in (["set", "a"], ["set", "a"], ["set", "b"], ["delete", "a"], ["set", "b"]):
        state.handle(client, [0, *request], encode(bytes(600)))
    assert statuses == [OK, OK, REFUSED, OK, OK]


def test_random_and_damaged_requests_raise_only_protocol_errors_and_leave_no_waiters():
    rng, timers = random.Random(7), {}

    def call_later(delay, expire):
        timers[expire] = None
        return SimpleNamespace(cancel=lambda: timers.pop(expire))

    def request():
        key, timeout, small = rng.choice("abc"), rng.choice([None, 1.0]), rng.randrange(4)
        head = rng.choice(
            [
                *(["cancel"], ["hello"], ["enlist"], ["roster", True], ["set", key], ["delete", key], ["missing", key]),
                *(["add", key, small], ["compare_set", key, small], ["get", key, timeout], ["roll", [1], [small]]),
                *(["wait", ["a", key], timeout], ["barrier", key, small, rng.choice([2, 3, 3, 3]), timeout]),
            ]
        )
        head = [rng.randrange(50), *head]
        if rng.random() < 0.2:
            head[rng.randrange(len(head))] = rng.choice([None, -1, 2**64 - 1, float("nan"), [], [[]], {}, b"x", "a"])
        body = rng.choice([b"", encode(1), encode({"waiting": 1}), rng.randbytes(5)])
        data = bytearray(frame_start(head, len(body)) + body)
        if rng.random() < 0.2:
            data[rng.randrange(len(data))] = rng.randrange(256)
        return data

    state = StoreState(call_later)
    clients = [Client(lambda head, body: frame_start(head, len(body))) for _ in range(4)]
    for _ in range(20_000):
        parser, client = FrameParser(), rng.choice(clients)
        parser.feed(request())
        with contextlib.suppress(ProtocolError):
            if frame := parser.next_frame():
                state.handle(client, *frame)
        if timers and rng.random() < 0.05:
            next(iter(timers))()
        if rng.random() < 0.02:
            state.drop(client)
    for client in clients:
        state.drop(client)
    assert not (state.watchers or state.barriers or state.roster or timers or any(client.load for client in clients))
