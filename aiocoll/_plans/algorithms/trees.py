"""Broadcast down a tree of hosts, and reduce up it."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ..plan import WHOLE, Plan, Receive, Reduce, Send, Span, Step
from .hosts import Hosts
from .parts import BLOB, IN, OUT, WINDOW, combine, cut, distances, publish


class Node(NamedTuple):
    """A host's place in a tree. Hosts go by position from the root's, and rounds count from 1 on the way down."""

    height: int  # the last round of the whole tree
    reached: int  # the round in which this host hears from its parent; 0 for the root's
    parent: int | None
    children: list[tuple[int, int]]  # (round, position), earliest first


Tree: TypeAlias = Callable[[int, int], Node]


def binomial(position: int, size: int) -> Node:
    """Place a host in a binomial tree: ceil(log2(h)) rounds. A subtree is the positions up to the lowest set bit."""
    height, reach = (size - 1).bit_length(), position & -position
    children = [
        (height + 1 - distance.bit_length(), position + distance)
        for distance in reversed(distances(reach or size))
        if position + distance < size
    ]
    if position == 0:
        return Node(height, 0, None, children)
    return Node(height, height + 1 - reach.bit_length(), position - reach, children)


def chain(position: int, size: int) -> Node:
    """Place a host in a chain: h-1 rounds, which segments overlap. No host sends or receives the array twice."""
    children = [(position + 1, position + 1)] if position + 1 < size else []
    return Node(size - 1, position, position - 1 if position else None, children)


def star(position: int, size: int) -> Node:
    """Place a host in a star: 1 round, in which the root's host sends to every other."""
    return Node(1, 1, 0, []) if position else Node(1, 0, None, [(1, child) for child in range(1, size)])


def tree_broadcast(rank: int, hosts: Hosts, count: int, root: int, tree: Tree) -> Plan:
    """Each host's leader receives the array, passes it to its children and publishes it: n enters each host."""
    return _broadcast(rank, hosts, root, tree, Span(IN if rank == root else OUT, 0, count))


def tree_broadcast_object(rank: int, hosts: Hosts, root: int, tree: Tree) -> Plan:
    """`tree_broadcast`, of a payload whose size only the root knows."""
    return _broadcast(rank, hosts, root, tree, Span(IN, 0, WHOLE) if rank == root else Span(BLOB, root, WHOLE))


def _broadcast(rank: int, hosts: Hosts, root: int, tree: Tree, span: Span) -> Plan:
    position = hosts.position(root, rank)
    node, local = tree(position, len(hosts)), hosts.seen_from(root, position)
    plan: list[list[Step]] = [[] for _ in range(node.height + 2)]
    if rank == local[0]:
        if node.parent is not None:
            plan[node.reached].append(Receive(hosts.seen_from(root, node.parent)[0], span))
        for number, child in node.children:
            plan[number].append(Send((hosts.seen_from(root, child)[0],), span))
    plan[node.reached + 1] += publish(rank, local, local[0], span, span)
    return plan[1:]


def tree_reduce(rank: int, hosts: Hosts, count: int, root: int, tree: Tree, lanes: int) -> Plan:
    """Reduce to each host's lane owners, up the tree lane by lane, and then from the root's host to the root.

    For two ranks or more. n leaves each host, and no rank sends more than n. Partial sums pass through one window.
    """
    position = hosts.position(root, rank)
    node, local = tree(position, len(hosts)), hosts.local(rank)
    owners = hosts.seen_from(root, position)[:lanes]
    sources, targets = cut(IN, count, lanes), cut(OUT, count, lanes)
    plan: list[list[Step]] = [[] for _ in range(node.height + 2)]
    last = node.height + 1  # round k on the way down is round last - k on the way up

    # A host reduces just before its sum is wanted, since a window holds a segment for each round that it lasts.
    start = last - 1 - (node.children[-1][0] if node.children else node.reached) if len(hosts) > 1 else 0
    sums = [targets[0] if owner == root else Span(WINDOW, 0, sources[lane].length) for lane, owner in enumerate(owners)]
    for owner, source, target in zip(owners, sources, sums, strict=True):
        plan[start] += combine(rank, local, owner, source, target, final=len(hosts) == 1)
    if rank not in owners:
        return plan

    lane = owners.index(rank)
    partial = (sums if len(local) > 1 else sources)[lane]
    for number, child in reversed(node.children):
        final = node.parent is None and number == 1
        plan[last - number].append(Reduce(sums[lane], (partial, hosts.seen_from(root, child)[lane]), final))
        partial = sums[lane]
    if rank == root:
        plan[last] += [Receive(owner, target) for owner, target in zip(owners[1:], targets[1:], strict=True)]
    else:
        parent = root if node.parent is None else hosts.seen_from(root, node.parent)[lane]
        plan[last - node.reached].append(Send((parent,), partial))
    return plan
