"""How the engine drives a link and waits for a peer. Unlike the choices of tuning.py, ranks need not agree on these."""

SPIN = 200e-6  # seconds; longer than a sleeping peer takes to answer, or two ranks would keep waking each other
CROWDED_SPIN = 100e-6  # spinning offers the core at each turn, so even here it is several times faster than sleeping
THROTTLED_SPIN = 50e-6  # under a quota of less than a core a rank, spinning spends time that the program then lacks

LONG_LINK = 1e-3  # seconds one way, from which TCP's window holds a sender back
FLOWS = 4  # to all of a rank's distant peers together; more only make each other lose packets
CONGESTION = "bbr"  # CUBIC, the usual default, starts slowly after each pause, and slows for every lost packet
MOST_UNSENT = 512 << 10  # so that a fast flow waits for a slow one, and leaves it the bandwidth to catch up


def spin_time(ranks: int, cores: int, in_process: int, quota: float) -> float:
    """Return how long to poll for a peer's answer before sleeping.

    It depends on the ranks on this machine and in this process, and on the cores that a CPU quota leaves each.
    """
    if in_process > 1:
        return 0.0  # the peer cannot call while this rank holds the GIL
    if quota < 1:
        return THROTTLED_SPIN
    return SPIN if ranks <= cores else CROWDED_SPIN


def tcp_settings(latency: float, peers: int) -> tuple[int, str, int]:
    """Return the flows, congestion control and unsent limit for a peer this far away, one of `peers` remote ones."""
    return (1, "", 0) if latency < LONG_LINK else (max(1, FLOWS // peers), CONGESTION, MOST_UNSENT)
