"""Brings the ranks of a group to one state and one step, whichever of them an earlier attempt had reached."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._api.group import Group
from .._base import log
from .._base.values import name_ranks, printable
from .._diagnostics.diagnosis import raised
from .._model import states
from .._net.messages import typed
from ..errors import Error
from . import contents

TAG = 2**63 - 1
_NEWCOMER, _FOUNDER = -1, 0  # generations of a state that no other rank shares


class Version(NamedTuple):
    """Which state a rank holds. A rank begins a new generation whenever the others must take its own."""

    generation: int
    step: int
    edited: bool = False  # the user has set the step, and perhaps loaded a checkpoint


def choose_source(versions: Sequence[Version]) -> tuple[int, Version]:
    """The rank whose state counts, and the version that all are to hold."""
    latest = max(version.generation for version in versions)
    if latest == _NEWCOMER:
        raise Error("the job's state is lost: every rank that had it has gone, and only newcomers are left")
    ranks = [rank for rank, version in enumerate(versions) if version.generation == latest]
    if latest == _FOUNDER or versions[ranks[0]].edited:
        return ranks[0], Version(latest + 1, versions[ranks[0]].step)
    # Steps differ only if an agreement timed out on some ranks, after the others had committed.
    source = max((rank for rank in ranks if not versions[rank].edited), key=lambda rank: versions[rank].step)
    return source, versions[source]


class Replica:
    """This rank's copy of the job's state."""

    def __init__(self, state: Mapping[Any, Any], newcomer: bool) -> None:
        self._state = state
        self.version = Version(_NEWCOMER if newcomer else _FOUNDER, 0)

    @property
    def informed(self) -> bool:
        return self.version.generation > _FOUNDER

    def set_step(self, step: int) -> None:
        self.version = Version(self.version.generation, step, edited=True)

    def advance(self) -> None:
        if not self.version.edited:
            self.version = Version(self.version.generation, self.version.step + 1)

    async def hand_over(self, group: Group) -> bool:
        """Every rank calls it. True if all had the state already; else those that lacked it now have it."""
        versions = typed(await group.all_gather_object(self.version), list[Version])
        source, version = choose_source(versions)
        holders = [rank for rank in range(group.size) if rank == source or versions[rank] == version]
        lacking = sorted(set(range(group.size)).difference(holders))
        if group.rank == source:
            self.version = version
        if not lacking:
            return True
        if group.rank == source:
            log.info("step %d: giving the state to %s", version.step, name_ranks(lacking))
        # A broadcast would make every rank that has the state hold a second copy.
        if len(holders) == 1:
            given = await group.broadcast_state(self._offer() if group.rank == source else None, source)
        elif group.rank in lacking:
            given = await group.recv_state(holders[lacking.index(group.rank) % len(holders)], TAG)
        elif share := lacking[holders.index(group.rank) :: len(holders)]:
            packed = self._offer()
            await asyncio.gather(*(group.send_state(packed, rank, TAG) for rank in share))
        if group.rank in lacking:
            if isinstance(given, str):
                raise Error(f"the job cannot give this rank its state: {printable(given)}")
            contents.fill(self._state, given)
            self.version = version
        return False

    def _offer(self) -> states.Packed | str:
        """Or why there is none. That must end the rank that asks, and not every rank that has the state in turn."""
        try:
            return pack(self._state)
        except Exception as error:
            log.error("step %d: the state cannot be sent, so no rank can come in: %s", self.version.step, error)
            return raised(error)


def pack(state: Mapping[Any, Any]) -> states.Packed:
    return states.pack(contents.read(state), from_gpu=True)
