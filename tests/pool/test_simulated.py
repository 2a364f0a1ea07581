"""The rules of a pool's messages, under seeded schedules with no I/O."""

import collections
import itertools
import random

import pytest

from aiocoll._pool.inbox import LARGE, LARGE_AHEAD, Inbox, Receive
from aiocoll._pool.outbox import Outbox, Outgoing


class Wire:
    """One sender's connection to the inbox. It loses all that is on it when it is cut."""

    def __init__(self, inbox):
        self.inbox, self.outbox = inbox, Outbox(self.SendersEnd(self))
        self.out, self.back, self.data = collections.deque(), collections.deque(), {}
        self.fetching, self.connected, self.frozen, self.received = {}, False, False, 0
        self.connect()

    class SendersEnd:
        def __init__(self, wire):
            self.wire = wire

        def post(self, note):
            if self.wire.connected:
                self.wire.out.append(note)

        def transmit(self, number, channel, payload):
            assert channel not in self.wire.data
            self.wire.data[channel] = payload

    def post(self, note):
        self.back.append(note)

    def take_channel(self):
        return next(channel for channel in itertools.count(1) if channel not in self.fetching.values())

    def fetch(self, number, channel):
        self.fetching[number] = channel

    def cancel_fetch(self, number):
        assert self.fetching.pop(number) not in self.data

    def bytes_received(self):
        return self.received

    def ticks_to_answer(self):
        return 2

    def cut(self):
        self.connected = False
        self.outbox.on_disconnect()
        self.inbox.on_disconnect(self)
        for lost in (self.out, self.back, self.data, self.fetching):
            lost.clear()

    def connect(self):
        self.connected = True
        self.outbox.on_connect()

    def moves(self):
        """What can happen on it next."""
        if self.out:
            yield lambda: self.inbox.hear(self, self.out.popleft())
        if self.back and not self.frozen:
            yield lambda: (self.outbox.hear(self.back.popleft()), self.outbox.wake_claimed())
        for number, channel in sorted(self.fetching.items()):
            if channel in self.data and not self.frozen:
                yield lambda number=number: self.finish(number)

    def finish(self, number):
        self.received += 1
        self.inbox.on_fetched(self, number, self.data.pop(self.fetching.pop(number)))


class World:
    def __init__(self, senders):
        self.inbox, self.numbers = Inbox(), itertools.count(1)
        self.wires = [Wire(self.inbox) for _ in range(senders)]
        self.sends, self.receives, self.committed, self.received = {}, [], [], []

    def send(self, wire, tag=0, size=1):
        number = next(self.numbers)
        self.sends[message := Outgoing(number, tag, size, b"%d" % number if size == 1 else [number], lambda: None)] = (
            wire
        )
        wire.outbox.add(message)
        return number

    def receive(self, wire=None, tag=0):
        if message := self.inbox.take(wire, tag):
            return self.open(message)
        self.receives.append(receive := Receive(wire, tag, lambda: None))
        self.inbox.add(receive)

    def open(self, message):
        assert message.content in (b"%d" % message.number, [message.number])
        self.received.append((message.sender, message.tag, message.number))

    def moves(self):
        for wire in self.wires:
            yield from wire.moves()
        for message, wire in self.sends.items():
            if message.is_claimed and not wire.frozen:
                yield lambda message=message: self.commit(message)
        for receive in self.receives:
            if receive.message:
                yield lambda receive=receive: self.end(receive)
                break  # tasks wake in order

    def commit(self, message):
        wire = self.sends.pop(message)
        wire.outbox.commit(message)
        self.committed.append((wire, message.tag, message.number))

    def end(self, receive):
        assert receive.sender in (None, receive.message.sender) and receive.tag == receive.message.tag
        self.receives.remove(receive)
        self.open(receive.message)

    def settle(self, ticks=0):
        for tick in range(ticks + 1):
            while move := next(self.moves(), None):
                move()
            if tick < ticks and self.inbox.is_waiting_for_senders:
                self.inbox.tick()


def in_each_line(messages):
    lines = collections.defaultdict(list)
    for wire, tag, number in messages:
        lines[wire, tag].append(number)
    return lines


@pytest.mark.parametrize("at_once", [1, 4], ids=["one receive at a time", "several"])
def test_exactly_the_committed_messages_are_received_once(at_once):
    committed = withdrawn = 0
    for seed in range(300):
        rng, world = random.Random(seed), World(3)
        for _ in range(400):
            wire, step = rng.choice(world.wires), rng.random()
            if step < 0.1:
                world.send(wire, rng.randrange(2), rng.choice([1, 1, 100, LARGE + 1]))
            elif step < 0.2 and len(world.receives) < at_once:
                world.receive(rng.choice([None, None, wire]), rng.randrange(2))
            elif step < 0.22 and world.sends:
                world.sends.pop(message := rng.choice(list(world.sends))).outbox.withdraw(message)
                withdrawn += 1
            elif step < 0.25 and world.receives:
                world.inbox.give_up(world.receives.pop(rng.randrange(len(world.receives))))
            elif step < 0.28:
                wire.cut() if wire.connected and step < 0.26 else wire.connected or wire.connect()
            elif step < 0.3:
                wire.frozen = step < 0.285
            elif step < 0.35 and world.inbox.is_waiting_for_senders:
                world.inbox.tick()
            elif moves := list(world.moves()):
                rng.choice(moves)()
        for wire in world.wires:
            wire.frozen = False
            wire.connected or wire.connect()
        while world.receives:
            world.inbox.give_up(world.receives.pop())
        for tag in range(2):
            while not world.receives:
                world.receive(None, tag)
                world.settle()
            world.inbox.give_up(world.receives.pop())
        got, sent = in_each_line(world.received), in_each_line(world.committed)
        assert not world.sends and all(numbers == sorted(numbers) for numbers in sent.values()), seed
        assert {line: numbers if at_once == 1 else sorted(numbers) for line, numbers in got.items()} == sent, seed
        assert not world.inbox.is_waiting_for_senders and not world.inbox._lines, seed
        committed += len(world.committed)
    assert committed > 3000 and withdrawn > 1000


def test_a_send_does_not_end_without_a_receive():
    world = World(2)
    for wire in world.wires:
        world.send(wire)
    world.receive()
    world.settle(ticks=5)
    assert len(world.committed) == len(world.received) == 1


@pytest.mark.parametrize("size", [1, LARGE + 1])
def test_a_frozen_sender_delays_the_others_once_by_two_ticks(size):
    world = World(LARGE_AHEAD + 1)
    *frozen, healthy = world.wires
    for wire in frozen[: 1 if size == 1 else None]:
        world.send(wire, size=size)
        wire.frozen = True
    for ticks in (2, 0, 0):
        number = world.send(healthy, size=size)
        world.settle()
        world.receive()
        world.settle(ticks)
        assert world.received[-1] == (healthy, 0, number)


def test_only_a_few_large_messages_are_fetched_ahead_and_senders_take_turns():
    world = World(20)
    for wire in world.wires * 2:
        world.send(wire, size=LARGE + 1)
    world.settle()
    for received in range(1, 21):
        world.receive()
        world.settle()
        assert sum(wire.received for wire in world.wires) <= received + LARGE_AHEAD
    assert {wire for wire, _, _ in world.received} == set(world.wires)


def test_a_sender_forgets_the_commits_that_have_been_counted():
    world = World(1)
    for tag in range(100):
        world.send(world.wires[0], tag)
        world.receive(None, tag)
        world.settle()
    assert world.wires[0].outbox.commits == (100, [100])
