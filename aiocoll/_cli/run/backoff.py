"""How long to wait before starting a rank again."""

FIRST, LONGEST = 0.5, 30.0
HEALTHY_AFTER = 60.0  # a process that has run for so long did not fail for the reason that the last one did


class Backoff:
    """Exponential backoff. A first failure is replaced at once, and each that follows closely waits twice as long."""

    def __init__(self) -> None:
        self._next: dict[int, float] = {}

    def delay(self, local_rank: int, lifetime: float) -> float:
        delay = 0.0 if lifetime >= HEALTHY_AFTER else self._next.get(local_rank, 0.0)
        self._next[local_rank] = min(max(FIRST, 2 * delay), LONGEST)
        return delay
