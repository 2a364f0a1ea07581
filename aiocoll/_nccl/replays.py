"""Judges the replays of a group's CUDA graphs, from each rank's counts of the calls in them. It does no I/O."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .._base.values import name_ranks

DOUBT = 0.4  # seconds for which a difference must last, since counts are read while the GPU writes them


class CapturedCall(NamedTuple):
    name: str
    timeout: float


class Progress(NamedTuple):
    """How far a rank's GPU has come. Captured calls are numbered alike on all ranks."""

    began: int = 0
    ended: int = 0
    latest: int = 0  # the number of the one that it began last
    checksum: int = 0  # of the numbers of those that have ended


class ReplayJudge:
    def __init__(self, rank: int, size: int, calls: Sequence[CapturedCall]) -> None:
        self._peers, self._calls = [peer for peer in range(size) if peer != rank], calls
        self._seen, self._moved_at, self._doubted_at = Progress(), 0.0, math.inf
        self.is_stalled = False  # in a call, as of the last `judge`

    def judge(
        self,
        time: float,
        own: Progress,
        heard: Mapping[int, Progress],
        left: Collection[int],
        checksum_after: Callable[[int], int | None],
    ) -> str | None:
        """Return why the group must break, if it must.

        Args:
            heard: The latest from each peer.
            left: The peers that have closed the group.
            checksum_after: This rank's after so many calls, if that is known.
        """
        if own != self._seen:
            self._seen, self._moved_at = own, time
        peers = {peer: heard.get(peer, Progress()) for peer in self._peers}
        odd = [peer for peer, theirs in peers.items() if _differs(own, theirs, checksum_after(theirs.ended))]
        self._doubted_at = min(self._doubted_at, time) if odd else math.inf
        if time - self._doubted_at > DOUBT:
            return f"it and {name_ranks(odd)} have replayed different CUDA graphs, so their results are wrong"
        self.is_stalled = own.began > own.ended and time - self._moved_at > DOUBT
        if not self.is_stalled:
            return None
        call = self._calls[own.latest]
        late = [peer for peer, theirs in peers.items() if theirs.began <= own.ended]
        if gone := [peer for peer in late if peer in left]:
            return f"{call.name} in a CUDA graph waits for {name_ranks(gone)}, which closed the group"
        if time - self._moved_at <= call.timeout:
            return None
        blame = f"{name_ranks(late)} had not begun it" if late else "all ranks had begun it, so a link has stalled"
        return f"{call.name} in a CUDA graph timed out after {call.timeout:g} s: {blame}"


def _differs(own: Progress, theirs: Progress, checksum: int | None) -> bool:
    both_wait = own.began == theirs.began == own.ended + 1 == theirs.ended + 1
    return checksum not in (None, theirs.checksum) or (both_wait and own.latest != theirs.latest)
