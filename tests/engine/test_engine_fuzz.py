"""A real engine faces a peer that sends seeded garbage. Whatever comes, its calls end and it writes only in bounds."""

import contextlib
import os
import random
import select
import socket
import struct
from types import SimpleNamespace

import numpy as np
import pytest

from aiocoll import _engine
from aiocoll._engine import CallState, Cause, Contact, Presence
from aiocoll._engine.events import Broke, Closed, ContactChanged, Departed, NoteReceived, Reported
from aiocoll._model import collectives
from aiocoll._model.spec import Form, Spec
from aiocoll._net.handshake import MAGIC
from aiocoll._net.sockets import listen
from aiocoll._net.stream import Stream
from aiocoll._plans.pacing import NO_POLLING
from aiocoll._plans.program import Compiler

FORM = (Form("uint8", 1, (100,)),)
SPECS = [
    Spec(collectives.ALL_REDUCE, FORM, op="sum"),
    Spec(collectives.BROADCAST_OBJECT, root=1),
    Spec(collectives.RECV, FORM, peer=1, tag=1),
    Spec(collectives.RECV_OBJECT, peer=1, tag=2),
    Spec(collectives.SEND, (Form("uint8", 1, (100_000,)),), peer=1),
]
GROUP = 7
FRAMES = [
    *("heartbeat", "wake", "status", "stalled", "greeting", "formed", "link", "file", "link down", "query", "answer"),
    *("fault", "report", "goodbye", "hang up", "note", "sent", "received", "none"),
]
NUMBERS = [0, 0, 1, 1, 2, 3, 100, 100, 101, 2**16, 2**20 + 1, 2**31, 2**32 - 1]


def call_note(rng):
    return struct.pack("<QQiI3sI2sidI", rng.choice(NUMBERS), 1, 0, 3, b"abc", 2, b"py", 1, 0.0, 0)


def a_status(rng, rank, presence=0):
    return struct.pack("<iBdQQ", rank, presence, 0.0, 1, 0) + call_note(rng) * 3 + struct.pack("<IiI", 0, -1, 0)


def a_fault(rng, cause, origin, status):
    return struct.pack("<Bi", cause, origin) + call_note(rng) + bytes(12) + b"\1\0\0\0" + status


def frame(kind, body):
    return struct.pack("<IBQ", len(body), FRAMES.index(kind), GROUP) + body


def control_frame(rng):
    status = a_status(rng, rng.choice([0, 1, 7]))
    call = struct.pack("<QQ", rng.choice(NUMBERS), rng.getrandbits(64))
    bodies = {
        "heartbeat": call[:8],
        "status": status,
        "stalled": call,
        "link": bytes([rng.randrange(5), rng.choice([0, 0, 1, 255])]),
        "file": bytes([rng.randrange(3), 0]),
        "link down": call[:4],
        "query": call + call[8:],
        "answer": rng.choice([status, b""]),
        "fault": a_fault(rng, rng.randrange(7), rng.choice([0, 1, -1]), status),
        "report": struct.pack("<IiBi", 1, rng.choice([0, 1, 2, -1]), rng.randrange(9), rng.choice([-1, 0, 2])),
        "goodbye": call + struct.pack("<4Q", *rng.choices(NUMBERS, k=4)),
        "note": b"note",
    }
    kind = rng.choice(FRAMES)
    return frame(kind, bodies.get(kind, b""))


PROGRAMS = list(map(Compiler(0, (0, 1)).compile, SPECS))


class Rig:
    """An engine that is rank 0, and the sockets of a rank 1 that the test plays."""

    def __init__(self):
        self.engine, listener = _engine.Engine(), listen("127.0.0.1", 0)
        self.address = listener.getsockname()
        self.listener = self.engine.listen(listener, MAGIC[0], 100)

    def open_group(self, peer_address=None, dials=False):
        (ours, self.control), self.key = socket.socketpair(), os.urandom(16)
        links = [_engine.tcp_links({1: (1, "", 0)})]
        channels = [-1, (Stream(fileno=ours.detach()), self.key, peer_address, dials, None)]
        group = self.engine.open_group(GROUP, 0, None, channels, links, b"", 0.05, 1.0, NO_POLLING, 0)
        self.control.recv(1)  # its greeting, so it knows the key
        return group

    def group_events(self, timeout):
        select.select([self.engine], [], [], timeout)
        return [event for _, event in self.engine.take_events()]

    def dial(self, kind, key, purpose, data=b""):
        sock = socket.create_connection(self.address)
        sock.sendall(struct.pack("<B16sBB5xQQ", kind, key, purpose, 0, GROUP, 0) + data)
        return sock


def start(group, program, source, target, flags, key=b""):
    starter = _engine.Shortcuts(group, None, _engine.Completion, 30.0)
    return starter.start(SimpleNamespace(_hand_over=lambda call: call), program, source, target, flags, 30.0, None, key)


def data_message(rng):
    size = rng.choice(NUMBERS)
    total = rng.choice([size, size, 100, 2**40])
    fields = rng.randrange(3), rng.choice(PROGRAMS).call.signature, total, size, rng.randrange(6)
    header = struct.pack("<QQQIIB31x", *fields, rng.choice([0, 0, 0, 1, 255]))  # and the next strand
    return header + (b"1" if size == 1 else rng.randbytes(min(size, 200)))  # which as a note names the call's key


def damaged(rng, make):
    data = bytearray(b"".join(make(rng) for _ in range(rng.randrange(1, 6))))
    for _ in range(rng.choice([0, 0, 1, 4])):
        data[rng.randrange(len(data))] = rng.choice([0, 255, rng.randrange(256)])
    return data


@pytest.mark.parametrize("seed", range(4))
def test_garbage_from_a_peer_ends_calls_and_nothing_else(seed):
    rng, rig = random.Random(seed), Rig()
    ends, ends_of_calls = set(), set()
    for _ in range(400):
        group = rig.open_group()
        theirs = [rig.control]
        for purpose in range(5):
            kind = rng.choice([0] * 9 + [rng.randrange(4)])
            data = damaged(rng, data_message) if rng.random() < 0.5 else b""
            theirs.append(rig.dial(kind, rig.key, purpose, data))
        guarded, calls = np.zeros((3, 300), "uint8"), []
        arrays = (
            (None, guarded[0, 100:200]),
            (None, None),
            (None, guarded[1, 100:200]),
            (None, None),
            (bytes(100_000), None),
        )
        for program, (source, target) in zip(PROGRAMS, arrays, strict=True):
            flags = _engine.IN_PLACE * (program.spec.name == "all_reduce")
            calls.append(start(group, program, source, target, flags))
        calls.append(start(group, PROGRAMS[0], None, guarded[2, 100:200], _engine.IN_PLACE, b"1"))
        with contextlib.suppress(BrokenPipeError):
            theirs[0].send(damaged(rng, control_frame))
        theirs[0].shutdown(socket.SHUT_WR)
        closing = closed = False
        while not closed:
            if all(call.ended for call in calls) and not closing:
                closing = True
                group.close(0, 0)
            select.select([rig.engine], [], [], 0.001)
            for event in rig.group_events(0):
                closed |= isinstance(event, Closed)
                ends.add(type(event))
                if isinstance(event, Reported):  # which is for the membership rules to judge
                    group.expel([(1, Presence.SILENT, -1)])
        ends_of_calls.update(call.state for call in calls)
        assert not guarded[:, :100].any() and not guarded[:, 200:].any()
        for sock in theirs:
            sock.close()
    rig.engine.stop()
    assert ends >= {NoteReceived, Departed} and CallState.FAILED in ends_of_calls


@pytest.mark.parametrize(("presence", "cause"), [(Presence.EXCLUDED, Cause.TIMEOUT), (len(Presence), Cause.LOST)])
def test_a_fault_with_an_unknown_presence_loses_its_sender(presence, cause):
    rng, rig = random.Random(0), Rig()
    group = rig.open_group()
    with rig.control:
        rig.control.send(frame("fault", a_fault(rng, Cause.TIMEOUT, 1, a_status(rng, 0, presence))))
        assert rig.group_events(30)[0] == Broke()
        assert group.fault()[0] is cause
    rig.engine.stop()


def test_a_connection_without_the_key_gets_no_link():
    rig = Rig()
    group = rig.open_group()
    with rig.control, rig.dial(0, bytes(16), 0) as stranger:
        assert stranger.makefile("rb").read() == b"\xff" * 8 and group.working()
    rig.engine.stop()


@pytest.mark.parametrize("dials", [False, True])
def test_a_redial_that_comes_back_to_its_own_engine_is_refused(dials):
    rig = Rig()
    group = rig.open_group(rig.address, dials)
    rig.control.close()
    assert rig.group_events(30)[0] == ContactChanged(1, Contact.REFUSED) and group.working()
    rig.engine.stop()


def test_a_link_that_comes_back_to_its_own_engine_is_refused():
    rig = Rig()
    with socket.create_server(("127.0.0.1", 0)) as mirror:
        group = rig.open_group(mirror.getsockname(), dials=True)
        start(group, PROGRAMS[-1], bytes(100_000), None, 0)
        with rig.control, mirror.accept()[0] as dialled, socket.create_connection(rig.address) as back:
            back.sendall(dialled.recv(_engine.OPENING_SIZE, socket.MSG_WAITALL))
            back.settimeout(10)
            assert back.makefile("rb").read() == b"\xff" * 8
    rig.engine.stop()
