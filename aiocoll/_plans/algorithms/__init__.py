"""The collective algorithms: pure functions from a rank, the hosts and the sizes to that rank's `Plan`.

Costs are given for p ranks on h hosts and an array of n elements. A rank that shares memory with no other is a host of
its own, so each algorithm between hosts is also the textbook algorithm on plain TCP.

Every wait in a plan is for an earlier tick or round, so a plan cannot deadlock unless one round does by itself. Rounds
avoid that by listing their messages in an order that all ranks share: the first unfinished one can then always move.
"""

from .all_gather import bruck_all_gather, direct_all_gather, direct_all_gather_object, dissemination_barrier
from .all_reduce import direct_all_reduce, doubling_all_reduce, pairwise_all_reduce, ring_all_reduce, split_all_reduce
from .all_to_all import bruck_all_to_all, direct_all_to_all
from .gather import binomial_gather, binomial_scatter, direct_gather, direct_gather_object, direct_scatter
from .hosts import Hosts, hosts_of
from .parts import copy
from .reduce_scatter import direct_reduce_scatter, halving_reduce_scatter
from .trees import Tree, binomial, chain, tree_broadcast, tree_broadcast_object, tree_reduce

__all__ = [
    "Hosts",
    "Tree",
    "binomial",
    "binomial_gather",
    "binomial_scatter",
    "bruck_all_gather",
    "bruck_all_to_all",
    "chain",
    "copy",
    "direct_all_gather",
    "direct_all_gather_object",
    "direct_all_reduce",
    "direct_all_to_all",
    "direct_gather",
    "direct_gather_object",
    "direct_reduce_scatter",
    "direct_scatter",
    "dissemination_barrier",
    "doubling_all_reduce",
    "halving_reduce_scatter",
    "hosts_of",
    "pairwise_all_reduce",
    "ring_all_reduce",
    "split_all_reduce",
    "tree_broadcast",
    "tree_broadcast_object",
    "tree_reduce",
]
