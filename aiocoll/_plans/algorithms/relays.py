"""Broadcast and reduce in one or two trips however many hosts there are, for links on which a trip is dear."""

from ..plan import Merges, Plan, Receive, Reduce, Send, Span, Step
from .hosts import Hosts
from .parts import IN, OUT, WINDOW, ahead_of, combine, cut, publish


def relayed_broadcast(rank: int, hosts: Hosts, count: int, root: int) -> Plan:
    """The root sends each other host's leader one block, which that passes on to the rest; each publishes all.

    2 rounds on the network, which segments overlap. No host sends or receives the array twice.
    """
    local, relays = hosts.seen_from(root, hosts.position(root, rank)), _leaders(hosts, root)[1:]
    parts = cut(IN if rank == root else OUT, count, len(relays))
    first: list[Step] = []
    second: list[Step] = []
    if rank == root:
        first += [Send((relay,), part) for relay, part in zip(relays, parts, strict=True)]
    elif rank == local[0]:
        me = relays.index(rank)
        first.append(Receive(root, parts[me]))
        second += [Send((relays[other],), parts[me]) for other in ahead_of(me, len(relays))]
        second += [Receive(relays[other], parts[other]) for other in reversed(ahead_of(me, len(relays)))]
    return [first, second, [step for part in parts for step in publish(rank, local, local[0], part, part)]]


def direct_reduce(rank: int, hosts: Hosts, count: int, root: int, merges: Merges, relayed: bool) -> Plan:
    """Reduce to each host's leader, which sends the sum to the root: 1 round, in which the root receives n(h-1).

    If it is `relayed`, each other host's leader reduces one block and sends that on: 2 rounds, and none receives more
    than n. The hosts are added by `merges`.
    """
    local, leaders = hosts.local(rank), _leaders(hosts, root)
    leader, reducers = leaders[hosts.position(root, rank)], leaders[1:] if relayed else [root]
    sources, targets = cut(IN, count, len(reducers)), cut(OUT, count, len(reducers))
    within: list[Step] = []
    between: list[Step] = []
    last: list[Step] = []
    for block, (reducer, source, target) in enumerate(zip(reducers, sources, targets, strict=True)):
        summed = Span(WINDOW, block, source.length) if len(local) > 1 else source
        within += combine(rank, local, leader, source, summed, final=False)
        if rank == reducer:
            result = target if rank == root else Span(WINDOW, len(reducers), source.length)
            between.append(Reduce(result, tuple(summed if each == rank else each for each in leaders), True, merges))
            last += [Send((root,), result)] if relayed else []
        elif rank == leader:
            between.append(Send((reducer,), summed))
            last += [Receive(reducer, target)] if rank == root else []
    return [within, between, last]


def _leaders(hosts: Hosts, root: int) -> list[int]:
    return [hosts.seen_from(root, position)[0] for position in range(len(hosts))]
