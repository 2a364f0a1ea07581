"""Counts what `agree`, `admit` and `recover` send, with a rank on each host and every message taking one round."""

import collections
from typing import NamedTuple

import msgspec

from aiocoll._engine import Presence
from aiocoll._engine.events import Broke, Departed
from aiocoll._membership import events
from aiocoll._membership.machine import Membership
from aiocoll._membership.messages import Commit, ProposedView
from aiocoll._plans import tuning
from aiocoll._plans.algorithms.hosts import hosts_of

from .network import QUIET

SEGMENT_HEADER, NOTE_HEADER = 64, 14
FORMING_ROUNDS = 2  # the engines' greetings, whose bytes are not the machine's


class Cost(NamedTuple):
    rounds: int
    mean_bytes: int  # that a rank sends
    most_bytes: int


def in_the_engine(name, size):
    """Of a whole group's call, from its real plans. For a size that is a power of two, each send is a round."""
    hosts, sent, rounds = hosts_of(tuple(range(size))), [], 0
    for rank in range(size):
        sends = [task.step for choice in getattr(tuning, name)(rank, hosts) for task in choice.schedule.outgoing]
        sent.append(sum(SEGMENT_HEADER + send.span.length for send in sends))
        rounds = max(rounds, len(sends))
    return Cost(rounds, sum(sent) // size, max(sent))


def by_messages(size, start, dead=()):
    """Until every machine has its answer or its new group. `start` has the events that each begins with."""
    machines = {rank: Membership(rank, size, QUIET) for rank in range(size) if rank not in dead}
    due, sent, rounds = collections.defaultdict(list), collections.Counter(), 0
    waiting = set(machines)
    for rank in machines:
        due[0] += [(rank, event) for event in (*(Departed(peer, Presence.DEAD) for peer in dead), *start)]
    while waiting:
        rounds = min(due)
        commit = None
        for rank, event in (batch := due.pop(rounds)):
            for action in machines[rank].handle(event):
                if isinstance(action, events.Send):
                    sent[rank] += len(action.ranks) * (NOTE_HEADER + len(msgspec.msgpack.encode(action.message)))
                    if isinstance(action.message, Commit):  # one is enough for each rank, and n squared is slow
                        commit = events.Received(rank, action.message)
                    else:
                        due[rounds + 1] += [(peer, events.Received(rank, action.message)) for peer in action.ranks]
                elif isinstance(action, events.BuildView):
                    batch.append((rank, events.ViewBuilt(action.attempt, ProposedView("0" * 32, action.absent, None))))
                elif isinstance(action, events.Form):
                    due[rounds + FORMING_ROUNDS].append((rank, events.Formed(action.view.id, True)))
                elif isinstance(action, events.Answer | events.Install):
                    waiting.discard(rank)
        if commit:
            due[rounds + 1] += [(peer, commit) for peer in waiting]
    return Cost(rounds, sent.total() // len(machines), max(sent.values()))


def costs(size):
    met, grown = in_the_engine("admit", size), by_messages(size, [events.Admitting(1)])
    return {
        "`agree`": in_the_engine("agree", size),
        "`admit`, with nobody waiting": met,
        "`admit`, forming a group": Cost(*map(sum, zip(met, grown, strict=True))),
        "`agree`, after a death": by_messages(size, [Broke(), events.Voted(True)], dead=[0]),
        "`recover`, after a death": by_messages(size, [Broke(), events.Recovering()], dead=[0]),
    }
