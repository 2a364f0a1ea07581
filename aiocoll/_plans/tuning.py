"""Which algorithm runs a call, and in what segments. All sizes here are in bytes.

Each collective has a function of its own name, which stages.py calls with the sizes and options that its row implies.
Each size is the largest of its class, as sizes.py says.
Every rank must choose alike, so a choice may rest only on what all of them know. Calls that reduce count in elements of
`itemsize` bytes, and the others in bytes. They take a `codec` if partial results need more bits than the elements.

The size of a call and its hosts decide the usual algorithm, and with that the order of its additions. The latency may
then put another in its place, which adds in the same order.
"""

import functools
import math
from typing import NamedTuple

from .._engine import INT8_BLOCK
from .algorithms.all_gather import (
    bruck_all_gather,
    direct_all_gather,
    direct_all_gather_object,
    direct_barrier,
    dissemination_barrier,
    mutual_barrier,
)
from .algorithms.all_reduce import (
    compressed_all_reduce,
    direct_all_reduce,
    doubling_all_reduce,
    one_shot_all_reduce,
    pairwise_all_reduce,
    ring_all_reduce,
    split_all_reduce,
)
from .algorithms.all_to_all import bruck_all_to_all, direct_all_to_all, direct_all_to_all_object
from .algorithms.gather import (
    binomial_gather,
    binomial_scatter,
    direct_gather,
    direct_gather_object,
    direct_scatter,
    direct_scatter_object,
)
from .algorithms.hosts import Hosts
from .algorithms.orders import as_doubling, as_halving, as_tree
from .algorithms.parts import OUT, copy
from .algorithms.reduce_scatter import direct_reduce_scatter, halving_reduce_scatter
from .algorithms.relays import direct_reduce, relayed_broadcast
from .algorithms.scan import chain_scan, direct_scan
from .algorithms.trees import binomial, chain, star, tree_broadcast, tree_broadcast_object, tree_reduce
from .costs import NEAR, Cost, cheapest, in_flight
from .plan import Copy, Plan, Schedule, Span, schedule
from .widening import WIDE_ITEMSIZE, widen

KIB = 1024
LARGEST_ITEMSIZE = 16  # of what can be reduced

TCP_SEGMENT = 4 * 65152 - 64  # with its header, just fills four of the kernel's largest packets
SHARED_SEGMENT = 256 * KIB
RETURNED_SEGMENT = 128 * KIB  # one that comes back reduced should still be in the second cache
BROADCAST_SEGMENT = 64 * KIB  # readers idle while the root writes the first one
SMALLEST_SEGMENT = 32 * KIB
SHARED_PER_TICK = 512 * KIB  # a rank sends each neighbour a segment a tick, and two ticks should fit in its outbox
FAR_SEGMENT = 64 * KIB  # between distant hosts: a send that waits for room in one socket starves the others
SEGMENTS_AT_ONCE = 2048 * KIB  # a step that takes a segment from every host holds them all

LONE_LOAN = 4096 * KIB  # a rank that only sends does better to stage more than this, and so share the copying
DIRECT_READS = 128 * KIB  # on one host, one rank reduces whole arrays until they come to this much between them
SHARED_READS = 16 * KIB  # with more than two ranks, each does that itself only up to this much,
DIRECT_RANKS = 16  # and while they are no more than this,
STAR_RANKS = 8  # or if they are crowded, fewer than this
DOUBLING_ARRAY = 64 * KIB  # recursive doubling up to this size,
RING_BLOCK = 8 * KIB  # and beyond it until a ring would have blocks this large
CHAIN_PER_HOST = 128 * KIB  # a chain takes a segment's time for each host to fill, which a smaller array cannot repay
RELAY_WASTE = 1.2  # relays' flows of unequal rates share each link, and fill it less well than a chain's one flow
LANES_HOST = 3  # with fewer ranks on a host, passing a lane on to the root costs what sharing the work saves

# The route of a compressed call sways its bits, so that is chosen as if for this latency, and not for the measured one.
COMPRESSED_LATENCY = 10e-3
COMPRESSIONS = {"bf16": ("bfloat16", 2), "int8": ("blockwise int8", 1)}  # the codec, and about its bytes an element

PACKED_ARRAY = SMALLEST_SEGMENT  # the logarithmic algorithms for blocks pack them, and must fit in one segment
PACKED_HOSTS = 4  # with fewer hosts they save no messages
BRUCK_HOSTS = 8  # Bruck's all-to-all also sends each block several times, so it wants more hosts
BRUCK_BLOCK = 512  # and small blocks


_TREES = {"direct": star, "binomial": binomial, "chain": chain}


class Choice(NamedTuple):
    name: str
    schedule: Schedule
    codec: str = ""  # of the encoded spans in the schedule
    writes_back: bool = False  # each rank that is sent a block of the input reduces it, and sends back the result


def smallest_class(hosts: Hosts) -> int:
    """Return a size, in elements, up to which no size sways a choice."""
    elements = _direct_reads(hosts) // (LARGEST_ITEMSIZE * hosts.size) if len(hosts) == 1 else 0
    return 1 << max(0, elements.bit_length() - 1)


def _direct_reads(hosts: Hosts) -> int:
    return DIRECT_READS if hosts.size == 2 else SHARED_READS


def _owners(hosts: Hosts, reads: int) -> int:
    """Return how many ranks of one host should share the reducing of so many bytes.

    Each one more shortens the others' reads, and costs every rank two messages, so the best number grows as a square
    root. Crowded ranks gain less by sharing, since they take turns.
    """
    alone = DIRECT_READS if hosts.crowded else SHARED_READS
    return 1 if reads <= alone else min(hosts.size, math.isqrt(4 * reads // alone))


def all_reduce(rank: int, hosts: Hosts, count: int, itemsize: int, codec: str = "") -> Choice:
    size = count * itemsize
    if hosts.size == 1:
        return _choice("copy", copy(count), hosts, count, itemsize)
    if len(hosts) == 1:
        few = hosts.size < STAR_RANKS if hosts.crowded else hosts.size <= DIRECT_RANKS
        if few and size * hosts.size <= _direct_reads(hosts):
            return _choice("direct", direct_all_reduce(rank, hosts, count), hosts, count, itemsize)
        owners = _owners(hosts, size * hosts.size)
        plan, block = split_all_reduce(rank, hosts, count, owners), -(-count // owners)
        if owners == 1:
            return _choice("star", plan, hosts, count, itemsize)
        return _choice("split", plan, hosts, block, itemsize, RETURNED_SEGMENT)._replace(writes_back=True)
    h = len(hosts)
    if size <= max(DOUBLING_ARRAY, RING_BLOCK * h):
        rounds = h.bit_length() - 1 + 2 * (h.bit_count() > 1)
        costs = {"doubling": Cost(rounds, rounds, rounds * size), **_exchanges(h, size)}
        merges, block = as_doubling(h), count
    else:  # a ring's partial results would travel wide, at twice the size
        costs = {} if codec else {"ring": Cost(2 * (h - 1), 2 * (h - 1), 2 * size * (h - 1) / h)}
        costs |= _exchanges(h, size, blocks=h)
        merges, block = (), -(-count // (hosts.smallest * h))
    match name := cheapest(hosts.latency, costs):
        case "doubling":
            return _reduction(name, doubling_all_reduce(rank, hosts, count), hosts, count, itemsize, codec)
        case "ring":
            return _choice(name, ring_all_reduce(rank, hosts, count), hosts, block, itemsize)
    plan = (one_shot_all_reduce if name == "one-shot" else pairwise_all_reduce)(rank, hosts, count, merges)
    return _reduction(name, plan, hosts, block, itemsize, codec, SEGMENTS_AT_ONCE // h)


def compressed(rank: int, hosts: Hosts, count: int, itemsize: int, compression: str) -> Choice | None:
    """Choose a compressed all-reduce, or return None if that would save nothing."""
    codec, sent_itemsize = COMPRESSIONS[compression]
    if len(hosts) == 1 or itemsize <= sent_itemsize:
        return None
    name = cheapest(COMPRESSED_LATENCY, _exchanges(len(hosts), count * sent_itemsize))
    one_shot = name == "one-shot" or len(hosts) == 2  # which then sends no more, and rounds less
    lanes = hosts.smallest if count * itemsize > DOUBLING_ARRAY else 1
    plan = compressed_all_reduce(rank, hosts, count, lanes, one_shot)
    block = -(-count // (lanes * (1 if one_shot else len(hosts)))) + INT8_BLOCK
    sent = _sent_segment(hosts, SEGMENTS_AT_ONCE // len(hosts))
    segment = min(sent // sent_itemsize, _held_segment(hosts, SHARED_SEGMENT) // itemsize)
    segment = max(1, segment // INT8_BLOCK) * INT8_BLOCK
    chosen = _pipelined(plan, hosts, block, segment, segment * sent_itemsize)
    return Choice("one-shot" if one_shot else "pairwise", chosen, codec)


def reduce(rank: int, hosts: Hosts, count: int, itemsize: int, root: int, codec: str = "") -> Choice:
    size, h = count * itemsize, len(hosts)
    if hosts.size == 1:
        return _choice("copy", copy(count), hosts, count, itemsize)
    costs = _rooted(hosts, size)
    usual, name = next(iter(costs)), cheapest(hosts.latency, costs)
    if name != usual:
        plan = direct_reduce(rank, hosts, count, root, as_tree(_TREES[usual], h), name == "relayed")
        return _reduction(name, plan, hosts, count, itemsize, codec, SEGMENTS_AT_ONCE // h)
    lanes = hosts.smallest if hosts.smallest >= LANES_HOST and size * hosts.largest > DIRECT_READS else 1
    plan = tree_reduce(rank, hosts, count, root, binomial if h == 1 else _TREES[name], lanes)
    return _reduction("split" if h == 1 and lanes > 1 else name, plan, hosts, -(-count // lanes), itemsize, codec)


def reduce_scatter(rank: int, hosts: Hosts, counts: tuple[int, ...], itemsize: int, codec: str = "") -> Choice:
    count = sum(counts)
    if hosts.size == 1:
        return _choice("copy", copy(count), hosts, count, itemsize)
    halves = _fits_packed(hosts, count * itemsize) and not codec  # it copies partial results, so it cannot be widened
    if halves and _packs(hosts, count * itemsize):
        return _choice("halving", halving_reduce_scatter(rank, hosts, counts), hosts, count, itemsize)
    plan = direct_reduce_scatter(rank, hosts, counts, as_halving(len(hosts)) if halves else ())
    return _reduction("direct", plan, hosts, max(counts), itemsize, codec)


def scan(rank: int, hosts: Hosts, count: int, itemsize: int, codec: str = "", exclusive: bool = False) -> Choice:
    if count * itemsize * hosts.size <= DIRECT_READS:
        return _choice("direct", direct_scan(rank, hosts, count, exclusive), hosts, count, itemsize)
    plan = chain_scan(rank, hosts.size, count, exclusive, bool(codec))
    return _choice("chain", plan, hosts, count, WIDE_ITEMSIZE if codec else itemsize)._replace(codec=codec)


exscan = functools.partial(scan, exclusive=True)


def _broadcast_segment(hosts: Hosts) -> int:
    return BROADCAST_SEGMENT if hosts.largest > 1 else SHARED_SEGMENT


def broadcast(rank: int, hosts: Hosts, count: int, root: int) -> Choice:
    if (name := cheapest(hosts.latency, _rooted(hosts, count))) == "relayed":
        plan = relayed_broadcast(rank, hosts, count, root)
    else:
        plan = tree_broadcast(rank, hosts, count, root, _TREES[name])
    return _choice(name, plan, hosts, count, most=_broadcast_segment(hosts))


def all_gather(rank: int, hosts: Hosts, counts: tuple[int, ...]) -> Choice:
    if _packs(hosts, sum(counts)):
        return _choice("bruck", bruck_all_gather(rank, hosts, counts), hosts, sum(counts))
    return _choice("direct", direct_all_gather(rank, hosts, counts), hosts, max(counts))


def gather(rank: int, hosts: Hosts, counts: tuple[int, ...], root: int) -> Choice:
    if _packs(hosts, sum(counts)):
        return _choice("binomial", binomial_gather(rank, hosts, counts, root), hosts, sum(counts))
    return _choice("direct", direct_gather(rank, hosts, counts, root), hosts, max(counts))


def scatter(rank: int, hosts: Hosts, counts: tuple[int, ...], root: int) -> Choice:
    if _packs(hosts, sum(counts)):
        return _choice("binomial", binomial_scatter(rank, hosts, counts, root), hosts, sum(counts))
    return _choice("direct", direct_scatter(rank, hosts, counts, root), hosts, max(counts))


def all_to_all(
    rank: int, hosts: Hosts, send_counts: tuple[int, ...], recv_counts: tuple[int, ...], even: bool
) -> Choice:
    """Choose an all-to-all. Unless the blocks are `even`, a rank knows only its own counts, which must not sway it."""
    block = send_counts[0]
    if even and len(hosts) >= BRUCK_HOSTS and block <= BRUCK_BLOCK and _packs(hosts, block * hosts.size):
        return _choice("bruck", bruck_all_to_all(rank, hosts.size, block), hosts, block * hosts.size)
    plan = direct_all_to_all(rank, send_counts, recv_counts)
    return _choice("direct", plan, hosts, block if even else None)


def barrier(rank: int, hosts: Hosts) -> Choice:
    if len(hosts) > 1 and _doubles(hosts, len(hosts)):
        return _choice("dissemination", dissemination_barrier(rank, hosts), hosts, 0)
    if len(hosts) == 1 and hosts.size < STAR_RANKS:
        return _choice("mutual", mutual_barrier(rank, hosts), hosts, 0)
    return _choice("direct", direct_barrier(rank, hosts), hosts, 0)


def broadcast_object(rank: int, hosts: Hosts, root: int) -> Choice:
    name = cheapest(hosts.latency, _rooted(hosts, 0))  # only the root knows the size, and most objects are small
    return _choice(name, tree_broadcast_object(rank, hosts, root, _TREES[name]), hosts, None)


def broadcast_state(rank: int, hosts: Hosts, root: int) -> Choice:
    plan = tree_broadcast_object(rank, hosts, root, chain)  # most states are large
    return _choice("chain", plan, hosts, None, most=_broadcast_segment(hosts))


def all_gather_object(rank: int, hosts: Hosts) -> Choice:
    return _choice("direct", direct_all_gather_object(rank, hosts), hosts, None)


def gather_object(rank: int, hosts: Hosts, root: int) -> Choice:
    return _choice("direct", direct_gather_object(rank, hosts, root), hosts, None)


def scatter_object(rank: int, hosts: Hosts, counts: tuple[int, ...], root: int) -> Choice:
    return _choice("direct", direct_scatter_object(rank, counts, root), hosts, None)


def all_to_all_object(rank: int, hosts: Hosts, counts: tuple[int, ...]) -> Choice:
    return _choice("direct", direct_all_to_all_object(rank, counts), hosts, None)


split = dup = all_gather_object
graph_replay = barrier


def agree(rank: int, hosts: Hosts) -> list[Choice]:
    """Tally the votes in one byte, copy that to the next as a sign that it is whole, and wait until all have it."""
    mark: Plan = [[Copy(Span(OUT, 1, 1), Span(OUT, 0, 1))]]
    return [all_reduce(rank, hosts, 1, 1), _choice("copy", mark, hosts, 1), barrier(rank, hosts)]


def admit(rank: int, hosts: Hosts) -> list[Choice]:
    """Choose the stage in which every rank says that it has come, and rank 0 whether newcomers wait."""
    return [all_reduce(rank, hosts, 1, 1)]


def _exchanges(h: int, size: int, blocks: int = 1) -> dict[str, Cost]:
    """Cost the all-reduces in which every host talks to every other. One shot sends the array in so many `blocks`."""
    return {
        "pairwise": Cost(2, 2 * (h - 1), 2 * size * (h - 1) / h),
        "one-shot": Cost(1, blocks * (h - 1), size * (h - 1)),
    }


def _rooted(hosts: Hosts, size: int) -> dict[str, Cost]:
    """Cost the ways to broadcast or to reduce."""
    h, rounds = len(hosts), (len(hosts) - 1).bit_length()
    costs = {"direct": Cost(1, h - 1, size * (h - 1))}
    if h == 1:
        return costs
    costs |= {"relayed": Cost(2, 2 * (h - 1), RELAY_WASTE * size)} if size else {}
    if size >= CHAIN_PER_HOST * h:
        return {"chain": Cost(h - 1, h - 1, size), **costs}
    return {"binomial": Cost(rounds, rounds, rounds * size), **costs}


def _doubles(hosts: Hosts, peers: int) -> bool:
    """Whether a message in each of log h rounds beats one round with a message for each of so many peers."""
    rounds = (len(hosts) - 1).bit_length()
    return cheapest(hosts.latency, {"log": Cost(rounds, rounds, 0), "direct": Cost(1, peers - 1, 0)}) == "log"


def _fits_packed(hosts: Hosts, size: int) -> bool:
    return len(hosts) >= PACKED_HOSTS and size <= PACKED_ARRAY


def _packs(hosts: Hosts, size: int) -> bool:
    return _fits_packed(hosts, size) and _doubles(hosts, hosts.size)


def _reduction(
    name: str, plan: Plan, hosts: Hosts, longest: int, itemsize: int, codec: str, most: int = SHARED_SEGMENT
) -> Choice:
    if not codec or len(hosts) == 1 or hosts.size == 2:  # one host, or two ranks, reduce in a single step
        return _choice(name, plan, hosts, longest, itemsize, most)
    return _choice(name, widen(plan), hosts, longest, WIDE_ITEMSIZE, most)._replace(codec=codec)


def _choice(
    name: str, plan: Plan, hosts: Hosts, longest: int | None, itemsize: int = 1, most: int = SHARED_SEGMENT
) -> Choice:
    """Schedule a plan. `longest` bounds every rank's steps, in elements, or is None if not all ranks could know it."""
    size = min(_held_segment(hosts, most), _sent_segment(hosts, most))
    return Choice(name, _pipelined(plan, hosts, longest, max(1, size // itemsize), size))


def _held_segment(hosts: Hosts, most: int) -> int:
    """Return the most bytes that a segment may take in memory."""
    if hosts.largest == 1:
        return TCP_SEGMENT
    neighbours = 1 << (hosts.largest - 1).bit_length()  # rounded up, so that segments are whole pages
    return max(SMALLEST_SEGMENT, min(most, SHARED_SEGMENT, SHARED_PER_TICK // neighbours))


def _sent_segment(hosts: Hosts, most: int) -> int:
    """Return the most bytes that a segment may take on the network."""
    return max(SMALLEST_SEGMENT, most if hosts.latency < NEAR else min(most, FAR_SEGMENT))


def _pipelined(plan: Plan, hosts: Hosts, longest: int | None, segment: int, sent: int) -> Schedule:
    """Schedule each round enough ticks behind the last to keep the network busy until its segments have come."""
    if longest is not None and longest <= segment:
        return schedule(plan, max(1, longest), 0)  # no larger than needed, since windows hold segments
    return schedule(plan, segment, 1 + in_flight(hosts.latency) // (sent * len(hosts)))
