"""Who passes updates to whom. Each member works that out from the list of members alone. No I/O."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._model.member import Member

SUBSCRIBER, PUBLISHER = "subscriber", "publisher"


def subscriber_role(cohort: str) -> str:
    return f"{SUBSCRIBER} {cohort}"


class Seat(NamedTuple):
    """The place of one of a publisher's ranks, which is its role in the pool."""

    crew: str  # the same for all its ranks, and for no other publisher
    rank: int
    size: int

    @classmethod
    def of(cls, member: Member) -> "Seat | None":
        kind, *words = (member.role or "").split()
        return cls(words[0], int(words[1]), int(words[3])) if kind == PUBLISHER else None

    @property
    def role(self) -> str:
        return f"{PUBLISHER} {self.crew} {self.rank} of {self.size}"

    def roles_of_crew(self) -> list[str]:
        return [Seat(self.crew, rank, self.size).role for rank in range(self.size)]


def subscribers(members: Sequence[Member]) -> list[Member]:
    return [member for member in members if Seat.of(member) is None]


def leaders(members: Sequence[Member]) -> list[Member]:
    """Return each publisher's rank 0, oldest first."""
    return [member for member in members if (seat := Seat.of(member)) and seat.rank == 0]


def _chain(me: Member, members: Sequence[Member]) -> list[Member]:
    """Order a cohort from oldest to newest, but with each host's together, so that an update enters a host once."""
    cohort = sorted({me, *(member for member in members if member.role == me.role)})
    oldest_on = {member.host: member.id for member in reversed(cohort)}
    return sorted(cohort, key=lambda member: oldest_on[member.host])


def successors(me: Member, members: Sequence[Member]) -> list[Member]:
    chain = _chain(me, members)
    return chain[chain.index(me) + 1 :]


def sources(me: Member, members: Sequence[Member]) -> list[Member]:
    """Return those from whom a subscriber may take updates, best first: those before it, and then the publisher.

    If there is no publisher, its successors may have got a later version while it was frozen.
    """
    chain = _chain(me, members)
    return chain[: chain.index(me)][::-1] + (leaders(members)[-1:] or successors(me, members))


def choose(
    candidates: Sequence[Member],
    current: Member | None,
    is_ready: Callable[[Member], bool],
    is_overdue: Callable[[Member], bool],
) -> tuple[Member | None, list[Member]]:
    """Return the source to take from, and those to be connected to: it, and the better ones that may yet serve."""
    for index, source in enumerate(candidates):
        if is_ready(source):
            return source, list(candidates[: index + 1])
        if not is_overdue(source):
            stays = [each for each in candidates[index + 1 :] if each == current and is_ready(each)]
            return next(iter(stays), None), [*candidates[: index + 1], *stays]
    return None, list(candidates)
