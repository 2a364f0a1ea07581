"""A real engine faces a peer that sends seeded garbage. Whatever comes, its calls end and it writes only in bounds."""

import contextlib
import random
import socket
import struct

import numpy as np
import pytest

from aiocoll import _engine
from aiocoll._engine import Cause, EventKind, Presence
from aiocoll._model import collectives
from aiocoll._model.spec import Form, Spec
from aiocoll._plans.program import compile_call

FORM = (Form("uint8", 1, (100,)),)
SPECS = [
    Spec(collectives.ALL_REDUCE, FORM, op="sum"),
    Spec(collectives.BROADCAST_OBJECT, root=1),
    Spec(collectives.RECV, FORM, peer=1, tag=1),
    Spec(collectives.RECV_OBJECT, peer=1, tag=2),
    Spec(collectives.SEND, (Form("uint8", 1, (100_000,)),), peer=1),
]
NUMBERS = [0, 0, 1, 1, 2, 3, 100, 100, 101, 2**16, 2**20 + 1, 2**31, 2**32 - 1]


def call_note(rng):
    return struct.pack("<QQiI3sI2sid", rng.choice(NUMBERS), 1, 0, 3, b"abc", 2, b"py", 1, 0.0)


def control_frame(rng):
    status = struct.pack("<iBdQQ", rng.choice([0, 1, 7]), 0, 0.0, 1, 0) + call_note(rng) * 3 + bytes(4)
    fault = (
        struct.pack("<Bi", rng.randrange(6), rng.choice([0, 1, -1])) + call_note(rng) + bytes(12) + b"\1\0\0\0" + status
    )
    call = struct.pack("<QQ", rng.choice(NUMBERS), rng.getrandbits(64))
    expulsion = struct.pack("<iB", rng.choice([0, 1, 2, -1]), rng.randrange(8))
    goodbye = call + struct.pack("<QQ", rng.choice(NUMBERS), rng.choice(NUMBERS))
    bodies = [b"", status, call, call, status, fault, expulsion, goodbye, b"note", call[:8], b"", b"", b""]
    kind, body = rng.choice(list(enumerate(bodies)))
    return struct.pack("<IB", len(body), kind) + body


def data_message(rng):
    size = rng.choice(NUMBERS)
    total = rng.choice([size, size, 100, 2**40])
    header = struct.pack("<QQQII32x", rng.randrange(3), rng.choice(SPECS).signature(), total, size, rng.randrange(6))
    return header + rng.randbytes(min(size, 200))


def damaged(rng, make):
    data = bytearray(b"".join(make(rng) for _ in range(rng.randrange(1, 6))))
    for _ in range(rng.choice([0, 0, 1, 4])):
        data[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
    return data


@pytest.mark.parametrize("seed", range(4))
def test_garbage_from_a_peer_ends_calls_and_nothing_else(seed):
    rng, engine, events = random.Random(seed), _engine.Engine(), _engine.EventQueue()
    programs = [compile_call(spec, 0, (0, 1)) for spec in SPECS]
    ends = set()
    for _ in range(400):
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        control, *links = ours
        group = engine.open_group(events, "group", 0, {1: control}, [_engine.open_tcp({1: links})], 0.01, 1.0, 0.0)
        for sock, make in zip(theirs[1:], (data_message, data_message), strict=True):
            sock.send(damaged(rng, make) if rng.random() < 0.5 else b"")
        guarded, pending = np.zeros((2, 300), "uint8"), 0
        arrays = (
            (None, guarded[0, 100:200]),
            (None, None),
            (None, guarded[1, 100:200]),
            (None, None),
            (bytes(100_000), None),
        )
        for program, (source, target) in zip(programs, arrays, strict=True):
            flags = _engine.IN_PLACE * (program.spec.name == "all_reduce")
            pending += group.start(program.call, source, target, flags, 30.0, events) > 0
        with contextlib.suppress(BrokenPipeError):
            theirs[0].send(damaged(rng, control_frame))
        theirs[0].shutdown(socket.SHUT_WR)
        closing = closed = False
        while pending or not closed:
            if not pending and not closing:
                closing = True
                group.close(0)
            for event in events.take(0.1):
                pending -= event.entry != "group"
                closed |= event.kind == EventKind.CLOSED
                ends.add(event.kind)
        assert not guarded[:, :100].any() and not guarded[:, 200:].any()
        for sock in theirs:
            sock.close()
    engine.stop()
    assert ends >= {EventKind.FAILED, EventKind.NOTE, EventKind.GONE}


@pytest.mark.parametrize(("presence", "cause"), [(Presence.EXCLUDED, Cause.TIMEOUT), (len(Presence), Cause.LOST)])
def test_a_fault_with_an_unknown_presence_loses_its_sender(presence, cause):
    engine, events, note = _engine.Engine(), _engine.EventQueue(), call_note(random.Random(0))
    (control, theirs), links = socket.socketpair(), list(socket.socketpair())
    group = engine.open_group(events, "group", 0, {1: control}, [_engine.open_tcp({1: links})], 30.0, 1.0, 0.0)
    status = struct.pack("<iBdQQ", 0, presence, 0.0, 1, 0) + note * 3 + bytes(4)
    fault = struct.pack("<Bi", Cause.TIMEOUT, 1) + note + bytes(12) + b"\1\0\0\0" + status
    with theirs:
        theirs.send(struct.pack("<IB", len(fault), 5) + fault)
        assert events.take(30)[0].kind is EventKind.BROKEN
        assert group.fault()[0] is cause
    engine.stop()
