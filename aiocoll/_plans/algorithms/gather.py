"""Gather and scatter."""

from collections.abc import Sequence

from ..plan import WHOLE, Plan, Receive, Send, Span, Step
from .hosts import Hosts
from .parts import BLOB, IN, OUT, Packing, blocks, collect, copies, distribute
from .trees import binomial


def direct_gather(rank: int, hosts: Hosts, counts: Sequence[int], root: int) -> Plan:
    """Each rank sends its block to the root: 1 round, and each block moves once."""
    return [collect(rank, range(hosts.size), root, Span(IN, 0, counts[rank]), blocks(OUT, counts))]


def direct_scatter(rank: int, hosts: Hosts, counts: Sequence[int], root: int) -> Plan:
    """The root sends each rank its block: 1 round, and each block moves once."""
    return [distribute(rank, range(hosts.size), root, blocks(IN, counts), Span(OUT, 0, counts[rank]))]


def direct_gather_object(rank: int, hosts: Hosts, root: int) -> Plan:
    """`direct_gather`, of payloads whose sizes only their senders know. The root's own stays where it is."""
    if rank != root:
        return [[Send((root,), Span(IN, 0, WHOLE))]]
    return [[Receive(peer, Span(BLOB, peer, WHOLE)) for peer in range(hosts.size) if peer != root]]


def direct_scatter_object(rank: int, counts: Sequence[int], root: int) -> Plan:
    """`direct_scatter`, of payloads whose sizes only the root knows. Its own stays where it is."""
    if rank != root:
        return [[Receive(root, Span(BLOB, root, WHOLE))]]
    return [[Send((peer,), block) for peer, block in enumerate(blocks(IN, counts)) if peer != root]]


def binomial_gather(rank: int, hosts: Hosts, counts: Sequence[int], root: int) -> Plan:
    """Gather to each host's leader, up a binomial tree of leaders, and unpack. For one segment only.

    ceil(log2(h)) rounds on the network; no rank sends more than n.
    """
    packed, local = Packing(hosts, hosts.of(root), counts), hosts.seen_from(root, hosts.position(root, rank))
    tree: list[list[Step]] = [
        [Receive(peer, span) if down else Send((peer,), span) for peer, span, down in edges]
        for edges in reversed(_edges(rank, hosts, root, packed))
    ]
    unpack = copies(blocks(OUT, counts), packed.blocks) if rank == root else []
    return [collect(rank, local, local[0], Span(IN, 0, counts[rank]), packed.blocks), *tree, unpack]


def binomial_scatter(rank: int, hosts: Hosts, counts: Sequence[int], root: int) -> Plan:
    """`binomial_gather` backwards, at the same cost. For one segment only."""
    packed, local = Packing(hosts, hosts.of(root), counts), hosts.seen_from(root, hosts.position(root, rank))
    pack = copies(packed.blocks, blocks(IN, counts)) if rank == root else []
    tree: list[list[Step]] = [
        [Send((peer,), span) if down else Receive(peer, span) for peer, span, down in edges]
        for edges in _edges(rank, hosts, root, packed)
    ]
    return [pack, *tree, distribute(rank, local, local[0], packed.blocks, Span(OUT, 0, counts[rank]))]


def _edges(rank: int, hosts: Hosts, root: int, packed: Packing) -> list[list[tuple[int, Span, bool]]]:
    """List, for each round down the tree, this rank's peer, the blocks below their edge, and whether it is a child."""
    position = hosts.position(root, rank)
    node = binomial(position, len(hosts))
    rounds: list[list[tuple[int, Span, bool]]] = [[] for _ in range(node.height)]
    if rank == hosts.seen_from(root, position)[0]:
        if node.parent is not None:
            subtree = packed.run(position, position - node.parent)
            rounds[node.reached - 1].append((hosts.seen_from(root, node.parent)[0], subtree, False))
        for number, child in node.children:
            rounds[number - 1].append((hosts.seen_from(root, child)[0], packed.run(child, child - position), True))
    return rounds
