"""Decides who is gone, from what every rank reports that it cannot hear.

A rank is gone if most ranks do not hear it, or if it is beyond a clean partition. Any other silence is a bad link, and
the leader has one end of each leave. Verdicts are final, and every rank that hears of one adopts it. Ranks that
do not vote cannot outnumber one that does, and are the first to leave.
"""

import collections
from collections.abc import Callable, Iterable

from .._engine import Contact, Presence
from .._engine.events import Loss
from .electorate import Electorate
from .events import Action, Expel, SetTimer

SETTLING_TICKS = 3  # the two ends of a link notice within a heartbeat of each other, and their reports must travel


class Verdicts:
    """Judges the reports, and records who is gone."""

    def __init__(
        self, rank: int, size: int, quiet_ticks: float, electorate: Electorate, act: Callable[[Action], None]
    ) -> None:
        self.rank, self.size, self._quiet_ticks, self._act = rank, size, quiet_ticks, act
        self.electorate = electorate
        self.gone: dict[int, Loss] = {}
        self.witnessed: set[int] = set()  # those whose own channel has shown their death or their goodbye
        self.leader = 0  # the lowest rank that is not gone
        self._quiet: set[int] = set()  # peers that will soon be either heard or suspects
        self._suspects: dict[int, Presence] = {}  # with the verdict that each would get
        self._reports: dict[int, set[int]] = {}  # whom each peer does not hear
        self._accusers: dict[int, set[int]] = {}  # the same, the other way round
        self._calm_ticks = 0
        self._timer_set = False

    @property
    def left_out(self) -> bool:
        return self.rank in self.gone

    @property
    def count(self) -> int:
        """How many ranks are not gone."""
        return self.size - len(self.gone)

    def living(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.gone]

    def on_contact(self, peer: int, contact: Contact) -> None:
        self._quiet.discard(peer)
        self._suspects.pop(peer, None)
        if contact is Contact.QUIET:
            self._quiet.add(peer)
        elif contact is not Contact.HEARD:
            self._suspects[peer] = Presence.SILENT if contact is Contact.SILENT else Presence.REFUSED
        self._judge()

    def on_departure(self, peer: int, presence: Presence) -> None:
        self.witnessed.add(peer)
        self._remove(peer, Loss(presence))
        self._judge()

    def on_report(self, peer: int, unheard: set[int], gone: dict[int, Loss]) -> None:
        if self.rank in gone:
            return self._on_dismissal(peer, gone)
        # A goodbye is not passed on: it must not overtake what its rank sent first.
        leavers = {rank for rank, loss in gone.items() if loss.presence is Presence.LEFT}
        self._note_report(peer, {rank for rank in unheard | leavers if rank not in self.gone})
        self.expel({rank: loss for rank, loss in gone.items() if rank not in leavers})

    def _on_dismissal(self, peer: int, gone: dict[int, Loss]) -> None:
        """Judge a peer that has parted with this rank, and takes others along. The smaller side is out."""
        kept, voters = self.electorate.without([*self.gone, *gone]), self.electorate.without(self.gone)
        if 2 * kept >= voters or gone[self.rank].presence is Presence.EXCLUDED:
            self.expel({self.rank: gone[self.rank]})
        else:
            self.expel({peer: Loss(Presence.UNLINKED, self.rank)})

    def on_tick(self) -> None:
        self._timer_set = False
        self._calm_ticks += 1
        if self._calm_ticks >= SETTLING_TICKS and not self._quiet:
            claims = self._claims()
            # A claim that its other end does not share may be the last word of a rank that has since fallen silent.
            shared = all((rank, peer) in claims for peer, rank in claims)
            if shared or self._calm_ticks >= SETTLING_TICKS + self._quiet_ticks:
                losers = _ends_to_drop(claims, self.electorate.nonvoters)
                self.expel({self.rank: losers[self.rank]} if self.rank in losers else losers)
        self._set_timer()

    def exclude(self, ranks: Iterable[int]) -> None:
        self.expel(dict.fromkeys(ranks, Loss(Presence.EXCLUDED)))

    def expel(self, losses: dict[int, Loss]) -> None:
        if losses := {rank: loss for rank, loss in losses.items() if rank not in self.gone}:
            self._act(Expel(losses))
            for rank, loss in losses.items():
                self._remove(rank, loss)
        self._judge()

    def _judge(self) -> None:
        if self.left_out:
            return
        self._calm_ticks, suspects = 0, self._suspects
        witnesses = {}
        for rank in suspects:
            accusers = self._accusers.get(rank, set())
            witnesses[rank] = 1 + len(accusers) - len(accusers & suspects.keys())  # this rank, and those that it hears
        lost = {rank: Loss(suspects[rank]) for rank, count in witnesses.items() if self._are_most(rank, count)}
        # The smaller side of a partition parts with the whole of the other at once, or those that it spared would
        # adopt its verdicts if the network mended.
        if all(count == self.count - len(suspects) for count in witnesses.values()):
            lost = {rank: Loss(presence) for rank, presence in suspects.items()}
        if lost:
            self.expel(lost)
        self._set_timer()

    def _are_most(self, suspect: int, witnesses: int) -> bool:
        """Whether the witnesses are a majority. Against a voter, only voters count."""
        nonvoters = self.electorate.nonvoters
        if not nonvoters or suspect in nonvoters:
            return 2 * witnesses > self.count
        unheeded = (nonvoters & {self.rank, *self._accusers.get(suspect, ())}) - self._suspects.keys()
        return 2 * (witnesses - len(unheeded)) > self.electorate.without(self.gone)

    def _set_timer(self) -> None:
        if self.leader == self.rank and (self._suspects or self._accusers) and not self._timer_set:
            self._timer_set = True
            self._act(SetTimer())

    def _claims(self) -> set[tuple[int, int]]:
        """Pair each rank with those that it does not hear. The leader's suspects cannot say, and count as agreeing."""
        suspects, reports = self._suspects, self._reports.items()
        claims = {(peer, rank) for peer, unheard in reports if peer not in suspects for rank in unheard}
        claims |= {(self.rank, rank) for rank in suspects}
        return claims | {(rank, peer) for peer, rank in claims if rank in suspects}

    def _note_report(self, peer: int, unheard: set[int]) -> None:
        for rank in self._reports.pop(peer, set()) - unheard:
            self._accusers[rank].discard(peer)
            if not self._accusers[rank]:
                del self._accusers[rank]
        for rank in unheard:
            self._reports[peer] = unheard
            self._accusers.setdefault(rank, set()).add(peer)

    def _remove(self, rank: int, loss: Loss) -> None:
        self.gone[rank] = loss
        self._quiet.discard(rank)
        self._suspects.pop(rank, None)
        self._note_report(rank, set())
        for peer in self._accusers.pop(rank, ()):
            self._reports[peer].discard(rank)
        while self.leader in self.gone:
            self.leader += 1


def _ends_to_drop(claims: set[tuple[int, int]], nonvoters: set[int]) -> dict[int, Loss]:
    """Choose an end of each bad link: one with no vote, then the one with the most, the less heard, the higher."""
    links: dict[int, set[int]] = collections.defaultdict(set)
    for peer, rank in claims:
        links[peer].add(rank)
        links[rank].add(peer)
    accusations, losers = collections.Counter(rank for _, rank in claims), {}
    while any(links.values()):
        loser = max(
            filter(links.get, links), key=lambda rank: (rank in nonvoters, len(links[rank]), accusations[rank], rank)
        )
        others = links.pop(loser)
        losers[loser] = Loss(Presence.UNLINKED, min(others))
        for rank in others:
            links[rank].discard(loser)
    # One with no vote is chosen first, and need not go after all if the other ends of its links do.
    for loser in [rank for rank in losers if rank in nonvoters]:
        if all(peer in losers and rank in losers for peer, rank in claims if loser in (peer, rank)):
            del losers[loser]
    return losers
