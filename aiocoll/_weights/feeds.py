"""What one rank of a publisher has for one cohort: the last version that it took, and the changes that led there."""

from . import deltas, history
from .concurrency import in_thread
from .copying import Bytes
from .history import Patch
from .manifest import Path
from .messages import Version
from .plan import Piece, Plan
from .releases import Content, Release, worthwhile_size
from .snapshots import Snapshot

_MOST_CHANGED_IF_FAST = 1 / 12  # of the elements. Past that, sending all takes less time than coding the changes.


class Feed(Release):
    def __init__(self, version: Version, plan: Plan, values: dict[Path, bytes], snapshot: Snapshot) -> None:
        super().__init__(version, plan, values)
        self.snapshot = snapshot

    async def read(self, index: int) -> Bytes:
        return await in_thread(self.snapshot.read, self.plan.pieces[index])

    async def compute(self, rank: int, base: "Feed | None", is_fast: bool) -> None:
        """Hash this rank's pieces, and find how they differ from those of `base`, however many versions ago that is."""
        indices, old = self.plan.pieces_of(rank), base.snapshot if base else None
        if base:
            await base.signal.until(lambda: len(base.contents) == len(indices))
        jobs = [in_thread(_compare, self.plan.pieces[index], old, self.snapshot, is_fast) for index in indices]
        try:
            for index, job in zip(indices, jobs, strict=True):
                digests, changes = await job
                if base and changes is not None:
                    patch, size = Patch(base.version[1], self.version[1], changes), self.plan.pieces[index].size
                    self.add(index, Content(digests, history.extend(base.contents[index].history, [patch], size)))
                else:
                    self.add(index, Content(digests, ()))
        finally:
            for job in jobs:
                job.cancel()


def _compare(
    piece: Piece, old: Snapshot | None, new: Snapshot, is_fast: bool
) -> tuple[list[int], deltas.Frames | None]:
    memory = new.read(piece)
    most = _MOST_CHANGED_IF_FAST if is_fast else 1
    changes = deltas.diff(old.read(piece), memory, piece.itemsize, most) if old else None
    if changes and deltas.size_of(changes) > worthwhile_size(piece, is_fast):
        changes = None
    return deltas.digests_of(piece, memory), changes
