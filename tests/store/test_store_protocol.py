import contextlib
import random
import struct
from types import SimpleNamespace

import msgspec
import pytest

from aiocoll._store.jobs import Jobs
from aiocoll._store.protocol import MAX_BODY, OK, REFUSED, Client, FrameParser, ProtocolError, encode, frame_start
from aiocoll._store.registrations import (
    Application,
    ArbitrationRequest,
    Departure,
    EntryMode,
    JobIdentity,
    Machine,
    Phase,
    Seat,
    Slot,
)
from aiocoll._store.state import StoreState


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
    state, client = StoreState(None, Jobs("id", 1, False)), Client(lambda head, body: statuses.append(head[1]))
    for request in (["set", "a"], ["set", "a"], ["set", "b"], ["delete", "a"], ["set", "b"]):
        state.handle(client, [0, *request], encode(bytes(600)))
    assert statuses == [OK, OK, REFUSED, OK, OK]


def test_random_and_damaged_requests_raise_only_protocol_errors_and_leave_no_waiters():
    rng, timers = random.Random(7), {}

    def call_later(delay, expire):
        timers[expire] = None
        return SimpleNamespace(cancel=lambda: timers.pop(expire))

    def message(operation):
        id, name, size, tag = (
            rng.choice("pqr"),
            rng.choice(["", "x"]),
            rng.randint(1, 2),
            rng.choice(["", "p/0", "q/1"]),
        )
        slot, charter = (
            rng.choice([None, Slot(rng.randrange(2), size)]),
            JobIdentity(name, *rng.choices(["id", "id-1"], k=3)),
        )
        own = {"id": id, "term": 2.0, "card": rng.choice([None, {"pid": 5}]), "slot": slot, "tag": tag}
        nodes = {"ranks": size, "min_nodes": size, "max_nodes": 2, "node_rank": rng.choice([None, 0]), "master_port": 1}
        registrations = [
            Application(**own, name=rng.choice([name, None]), way=rng.choice(list(EntryMode)), start_size=size),
            Seat(**own, charter=charter, epoch=size, departures=(Departure(rng.choice("pqrs"), tag, True),)),
            Machine(id=id, term=2.0, name=name, command="", host="", phase=rng.choice(list(Phase)), **nodes),
        ]
        return (
            rng.choice(registrations)
            if operation == "register"
            else ArbitrationRequest(size, [id], {"q": tag}, size == 1)
        )

    def request():
        key, timeout, small = rng.choice("abc"), rng.choice([None, 1.0]), rng.randrange(4)
        head = rng.choice(
            [
                *(["cancel"], ["hello"], ["renew"], ["release"], ["set", key], ["delete", key], ["scope", key]),
                *(["register"], ["register"], ["register"], ["appeal"], ["queue"], ["jobs"], ["obstacle", small > 1]),
                *(["add", key, small], ["compare_set", key, small], ["get", key, timeout], ["roll", [1], [small]]),
                *(["wait", ["a", key], timeout], ["barrier", key, small, rng.choice([2, 3, 3, 3]), timeout]),
            ]
        )
        head = [rng.randrange(50), *head]
        if rng.random() < 0.2:
            head[rng.randrange(len(head))] = rng.choice([None, -1, 2**64 - 1, float("nan"), [], [[]], {}, b"x", "a"])
        body = rng.choice([b"", encode(1), encode({"waiting": 1}), rng.randbytes(5)])
        body = msgspec.msgpack.encode(message(head[1])) if head[1] in ("register", "appeal") else body
        data = bytearray(frame_start(head, len(body)) + body)
        if rng.random() < 0.2:
            data[rng.randrange(len(data))] = rng.randrange(256)
        return data

    state = StoreState(call_later, jobs := Jobs("id", 1, True))
    clients = [Client(lambda head, body: frame_start(head, len(body))) for _ in range(4)]
    for _ in range(20_000):
        parser, client = FrameParser(), rng.choice(clients)
        parser.feed(request())
        with contextlib.suppress(ProtocolError):
            if frame := parser.next_frame():
                state.handle(client, *frame)
        if timers and rng.random() < 0.05:
            next(iter(timers))()
        if rng.random() < 0.05:
            jobs.tick(0.5)
        if rng.random() < 0.02:
            state.drop(client)
    for client in clients:
        state.drop(client)
    jobs.tick(10)
    assert not (
        state.watchers or state.barriers or state.waits or timers or jobs.registry.names() or jobs.has_launchers
    )
