"""The cost model, by which tuning.py weighs trips across the network against messages and bytes.

Only the latency is measured. Measuring bandwidth would delay every job, and what matters to a short call is less the
wire's rate than how much TCP lets out in one trip.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

NEAR = 50e-6  # a shorter trip is lost in the time that a rank takes to wake, and counts as none
MESSAGE_TIME = 25e-6  # to send one and receive one
FASTEST_RATE = 1.25e9  # bytes a second
BYTES_PER_TRIP = 512 << 10  # what a host is taken to get out in the time of one, with TCP's windows not yet wide open
MOST_IN_FLIGHT = 32 << 20
WORTHWHILE = 0.98  # for a smaller gain the usual algorithm stays, since it needs fewer connections


class Cost(NamedTuple):
    """What lies on a call's longest path."""

    trips: int
    messages: int
    size: float  # bytes through one host's link

    def seconds(self, latency: float) -> float:
        rate = min(FASTEST_RATE, BYTES_PER_TRIP / latency)
        return self.trips * latency + self.messages * MESSAGE_TIME + self.size / rate


def cheapest(latency: float, costs: Mapping[str, Cost]) -> str:
    """Name the fastest algorithm. The first is the usual one, which is the best between near hosts."""
    usual = next(iter(costs))
    if latency < NEAR:
        return usual
    best = min(costs, key=lambda name: costs[name].seconds(latency))
    return best if costs[best].seconds(latency) < WORTHWHILE * costs[usual].seconds(latency) else usual


def in_flight(latency: float) -> int:
    """Return the bytes that keep a fast link busy for a round trip."""
    return min(MOST_IN_FLIGHT, math.ceil(2 * latency * FASTEST_RATE))
