"""All-gather, and the barrier, which is an all-gather of nothing."""

from collections.abc import Sequence

from ..plan import WHOLE, Copy, Plan, Receive, Send, Span, Step
from .hosts import Hosts
from .parts import BLOB, IN, NOTHING, OUT, Packing, blocks, collect, copies, distances, publish


def direct_all_gather(rank: int, hosts: Hosts, counts: Sequence[int]) -> Plan:
    """Each rank publishes its block and sends it to a proxy on every other host, which publishes it there.

    2 rounds, or 1 where there is one host or no shared memory. Each block enters each host once.
    """
    source, targets = Span(IN, 0, counts[rank]), blocks(OUT, counts)
    first, second = _through_proxies(rank, hosts, source, targets)
    return [[*first, Copy(targets[rank], source)], second]


def direct_all_gather_object(rank: int, hosts: Hosts) -> Plan:
    """`direct_all_gather`, of payloads whose sizes only their senders know. A rank's own stays where it is."""
    return _through_proxies(rank, hosts, Span(IN, 0, WHOLE), [Span(BLOB, peer, WHOLE) for peer in range(hosts.size)])


def _through_proxies(rank: int, hosts: Hosts, source: Span, targets: Sequence[Span]) -> Plan:
    host, local = hosts.of(rank), hosts.local(rank)
    first = [step for peer in local for step in publish(rank, local, peer, source, targets[peer])]
    second: list[Step] = []
    for shift in range(1, len(hosts)):
        first.append(Send((hosts.proxy(host + shift, rank),), source))
        for peer in hosts[host - shift]:
            proxy = hosts.proxy(host, peer)
            if proxy == rank:
                first.append(Receive(peer, targets[peer]))
            second += publish(rank, local, proxy, targets[peer], targets[peer])
    return [first, second]


def bruck_all_gather(rank: int, hosts: Hosts, counts: Sequence[int]) -> Plan:
    """Gather to each host's leader; leaders double what they hold each round; publish and unpack. For one segment only.

    ceil(log2(h)) rounds on the network. Each block enters each host once.
    """
    host, local = hosts.of(rank), hosts.local(rank)
    packed = Packing(hosts, host, counts)
    plan = [collect(rank, local, local[0], Span(IN, 0, counts[rank]), packed.blocks)]
    for distance in distances(len(hosts)):
        width = min(distance, len(hosts) - distance)
        send = Send((hosts[host - distance][0],), packed.run(0, width))
        receive = Receive(hosts[host + distance][0], packed.run(distance, width))
        plan.append([send, receive] if rank == local[0] else [])
    unpack = copies(blocks(OUT, counts), packed.blocks)
    return [*plan, publish(rank, local, local[0], packed.whole, packed.whole) + unpack]


def dissemination_barrier(rank: int, hosts: Hosts) -> Plan:
    """Each host reports to its leader; leaders signal at doubling distances; each releases its host.

    ceil(log2(h)) rounds on the network.
    """
    return _barrier(rank, hosts, [[distance] for distance in distances(len(hosts))])


def mutual_barrier(rank: int, hosts: Hosts) -> Plan:
    """One host. Each rank signals every other: 1 round."""
    return [[step for peer in hosts[0] for step in publish(rank, hosts[0], peer, NOTHING, NOTHING)]]


def direct_barrier(rank: int, hosts: Hosts) -> Plan:
    """Each host reports to its leader, which signals every other in 1 round, and then releases its host."""
    return _barrier(rank, hosts, [range(1, len(hosts))])


def _barrier(rank: int, hosts: Hosts, shifts_by_round: Sequence[Sequence[int]]) -> Plan:
    host, local = hosts.of(rank), hosts.local(rank)
    leads = rank == local[0]
    plan: list[list[Step]] = [[Receive(peer, NOTHING) for peer in local[1:]] if leads else [Send(local[:1], NOTHING)]]
    for shifts in shifts_by_round:
        plan.append([])
        for shift in shifts if leads else []:
            plan[-1] += [Send((hosts[host - shift][0],), NOTHING), Receive(hosts[host + shift][0], NOTHING)]
    return [*plan, publish(rank, local, local[0], NOTHING, NOTHING)]
