"""What one rank of a publisher has for one cohort: the last version that it took, and the changes that led there."""

from . import deltas, history
from .concurrency import in_thread, pipeline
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

        async def compare(index: int) -> tuple[int, Content]:
            piece = self.plan.pieces[index]
            digests, changes = await in_thread(_compare, piece, base.snapshot if base else None, self.snapshot, is_fast)
            if base is None or changes is None:
                return index, Content(digests, ())
            await base.signal.until(lambda: index in base.contents)
            patch = Patch(base.version[1], self.version[1], changes)
            return index, Content(digests, history.extend(base.contents[index].history, [patch], piece.size))

        async def add(found: tuple[int, Content]) -> None:
            self.add(*found)

        await pipeline(map(compare, self.plan.pieces_of(rank)), add)


def _compare(
    piece: Piece, old: Snapshot | None, new: Snapshot, is_fast: bool
) -> tuple[list[int], deltas.Frames | None]:
    memory, limits = new.read(piece), (_MOST_CHANGED_IF_FAST if is_fast else 1, worthwhile_size(piece, is_fast))
    changes = deltas.diff(old.read(piece), memory, piece.itemsize, *limits) if old else None
    return deltas.digests_of(piece, memory), changes
