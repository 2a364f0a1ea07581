"""The order in which each algorithm of several rounds combines the hosts, as the `merges` of a single step.

Which algorithm runs depends on a measured latency, and the bits of a result must not. So one that takes a shorter
route adds in the order of the one that it stands in for.
"""

from ..plan import Merges
from .parts import distances
from .trees import Tree


def as_doubling(size: int) -> Merges:
    """Return the order in which recursive doubling adds, with hosts by number."""
    power = 1 << (size.bit_length() - 1)
    twins = [(host - power, host) for host in range(power, size)]
    return (*twins, *((host, host + step) for step in distances(power) for host in range(0, power, 2 * step)))


def as_halving(size: int) -> Merges:
    """Return the order in which recursive halving adds, with hosts by how far they are behind the block's owner."""
    return tuple((host, host + step) for step in reversed(distances(size)) for host in range(min(step, size - step)))


def as_tree(tree: Tree, size: int) -> Merges:
    """Return the order in which a tree adds, with hosts by position from the root's."""
    return tuple((host, child) for host in reversed(range(size)) for _, child in reversed(tree(host, size).children))
