"""How the engine drives a link and waits for a peer. Unlike the choices of tuning.py, ranks need not agree on these."""

from typing import NamedTuple


class Pacing(NamedTuple):
    """How a rank polls for a peer's answer before it sleeps. All are seconds."""

    spin: float = 200e-6  # always; more than a sleeper takes to answer, or two ranks would keep waking each other
    longest_wait: float = 5e-3  # at most, if most of the recent waits were shorter
    hold: float = 25e-6  # at a stretch, in which a caller keeps its loop from other tasks
    grace: float = 5e-6  # before it offers its core to others, and between two offers
    turn: float = 500e-6  # for which calls may go on ending at once, before the loop's other tasks are due a turn


ROOMY = Pacing()
CROWDED = Pacing(longest_wait=1e-3, hold=500e-6, grace=0.0, turn=2e-3)  # a peer answers only once it has had a core
THROTTLED = Pacing(spin=50e-6, longest_wait=50e-6)  # under a quota, polling spends time that the program then lacks
NO_POLLING = Pacing(spin=0.0, longest_wait=0.0, hold=0.0)

LONG_LINK = 1e-3  # seconds one way, from which TCP's window holds a sender back
FLOWS = 4  # to all of a rank's distant peers together; more only make each other lose packets
CONGESTION = "bbr"  # CUBIC, the usual default, starts slowly after each pause, and slows for every lost packet
MOST_UNSENT = 512 << 10  # so that a fast flow waits for a slow one, and leaves it the bandwidth to catch up


def choose_pacing(ranks: int, cores: int, in_process: int, quota: float) -> Pacing:
    """Choose by the ranks on this machine and in this process, and by the cores that a CPU quota leaves each."""
    if in_process > 1:
        return NO_POLLING  # the peer cannot call while this rank holds the GIL
    if quota < 1:
        return THROTTLED
    return ROOMY if ranks <= cores else CROWDED


def tcp_settings(latency: float, peers: int) -> tuple[int, str, int]:
    """Return the flows, congestion control and unsent limit for a peer this far away, one of `peers` remote ones."""
    return (1, "", 0) if latency < LONG_LINK else (max(1, FLOWS // peers), CONGESTION, MOST_UNSENT)
