"""`recover` and `admit`: at most one group ever replaces this one.

This is single-decree Paxos, with the leader's rank as the ballot's number. A rank accepts a draft by forming it. The
leader commits once every rank that it counts as living has accepted, and those must be a quorum. A later leader keeps
any draft that may have been committed.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .electorate import Probation
from .events import Action, Discard, Draw, Form, Install, Send
from .followers import Followers
from .messages import (
    Abandon,
    Ballot,
    Commit,
    Decline,
    Draft,
    Failure,
    Proposal,
    Refusal,
    Shortfall,
    Standing,
    Wish,
)
from .quorum import Quorum
from .verdicts import Verdicts

ATTEMPTS = 5  # at forming a group, before `recover` gives up
ATTEMPTS_WITH_NEWCOMERS = 2  # unless they are needed, since one of them may be what cannot be reached


class Acceptor:
    def __init__(self, verdicts: Verdicts, act: Callable[[Action], None]) -> None:
        self._verdicts, self._act = verdicts, act
        self.wishes = self.declined = 0
        self.wish: Wish | None = None
        self.accepted: Proposal | None = None
        self.failure: Failure | None = None
        self.replaced = False
        self._forming: Proposal | None = None

    @property
    def draft_id(self) -> str | None:
        """Of the group that this rank forms or holds."""
        proposal = self.accepted or self._forming
        return proposal.draft.id if proposal else None

    @property
    def successor_is_stale(self) -> bool:
        """Whether ranks of the group that has replaced this one were gone before it was committed."""
        return self.replaced and self.accepted is not None and self.accepted.excused != self.accepted.draft.absent

    def recover(self, min_size: int, invite: bool, quorum: int) -> None:
        if self.wish is None or (self.wish.min_size, self.wish.quorum) != (min_size, quorum):
            self.wishes += 1
            self.wish = Wish(self.wishes, min_size, invite, quorum)

    def on_proposal(self, proposal: Proposal) -> None:
        if self.accepted is None or self.accepted.draft.id != proposal.draft.id:
            self.discard()
            self._forming = proposal
            self._act(Form(proposal.draft))
        else:
            self.accepted = proposal

    def on_formed(self, draft_id: str, ok: bool, reason: str | None) -> None:
        if self._forming is None or self._forming.draft.id != draft_id:
            return
        if ok:
            self.accepted, self._forming = self._forming, None
        else:
            self.failure = Failure(self._forming.ballot, self._verdicts.rank, reason)
            self.discard()

    def on_abandon(self, ballot: Ballot) -> None:
        if (proposal := self.accepted or self._forming) and proposal.ballot == ballot:
            self.discard()

    def on_new_leader(self) -> None:
        if self._forming:
            self.discard()

    def on_commit(self, commit: Commit) -> None:
        if self.accepted and self.accepted.draft.id == commit.draft_id:
            self.replaced = True
            # This rank now leaves, so nobody could ask it later. The leader may have died before it had told all.
            self._act(Send(self._verdicts.living(), commit))
            self._act(Install())

    def on_refusal(self, refusal: Refusal) -> None:
        if self.wish and self.wish.serial == refusal.serial:
            self.wish = None
            self._act(refusal)

    def on_decline(self, number: int) -> None:
        self.declined = max(self.declined, number)

    def discard(self) -> None:
        if self.accepted or self._forming:
            self.accepted = self._forming = None
            self._act(Discard())


@dataclass
class _Attempt:
    ballot: Ballot
    losses: int  # how many ranks were gone when it began
    admission: int = 0  # the call of `admit` that it serves, if any
    proposed: bool = False
    inherited: bool = False  # its draft may have been committed, and so is never abandoned


class Proposer:
    """The leader's part."""

    def __init__(self, verdicts: Verdicts, followers: Followers, quorum: Quorum, act: Callable[[Action], None]) -> None:
        self._verdicts, self._followers, self._quorum, self._act = verdicts, followers, quorum, act
        self._attempt: _Attempt | None = None
        self._attempts = self._admissions = self._declined = 0
        self._failures: list[Failure] = []
        self._refused: dict[int, int] = {}  # the serial of each rank's wish

    def admit(self, number: int) -> None:
        self._admissions = max(self._admissions, number)

    def on_standing(self, standing: Standing) -> None:
        if (attempt := self._attempt) and standing.failure and standing.failure.ballot == attempt.ballot:
            self._failures += [standing.failure] * (not attempt.admission)
            self._give_up(attempt)

    def on_drafted(self, number: int, draft: Draft | None) -> None:
        if (attempt := self._attempt) is None or attempt.ballot[1] != number:
            return
        if draft is not None:
            return self._propose(attempt, draft)
        self._give_up(attempt)
        if not attempt.admission:
            asked = {rank: wish.min_size for rank, wish in self._wishes().items()}
            min_size = max(asked.values())
            self._tell_all(Shortfall(len(asked), min_size, [rank for rank in asked if asked[rank] == min_size]))

    def lead(self, broken: bool) -> None:
        if (stale := self._attempt) and stale.losses != len(self._verdicts.gone):
            self._give_up(stale)
            if stale.proposed and not stale.inherited:
                return  # until this rank has itself discarded the draft, which would otherwise seem to be committed
        if attempt := self._attempt:
            if attempt.proposed and self._followers.all("accepted", lambda _, s: _accepts(s, attempt.ballot)):
                accepted = self._followers.standings[self._verdicts.rank].accepted
                assert accepted is not None
                self._act(Send([self._verdicts.rank], Commit(accepted.draft.id)))  # and so, through it, to all
        elif self._admissions > self._declined:
            if broken or self._verdicts.gone:
                self._decline(self._admissions)
            else:
                self._draw(self._verdicts.size + 1, self._admissions)
        elif self._followers.all("wished", lambda rank, s: s.wish and s.wish.serial > self._refused.get(rank, 0)):
            self._recover()

    def _recover(self) -> None:
        verdicts, wishes = self._verdicts, self._wishes()
        if (has_quorum := self._quorum.holds([wish.quorum for wish in wishes.values()])) is None:
            return
        if not has_quorum:
            self._refuse(wishes, sorted(verdicts.gone))
        elif earlier := self._possibly_committed():
            # Those that it excused were gone, and their news will come.
            if all(rank in verdicts.gone for rank in earlier.excused):
                self._propose(self._begin(inherited=True), earlier.draft)
        elif len(self._failures) >= ATTEMPTS:
            self._refuse(wishes, [])
        else:
            self._draw(max(wish.min_size for wish in wishes.values()))

    def _possibly_committed(self) -> Proposal | None:
        """A commit needs all that a proposal does not excuse. So one without the draft proves there was none."""
        standings = self._followers.living()
        proposals = [standing.accepted for standing in standings.values() if standing.accepted]
        if not proposals:
            return None
        latest = max(proposals, key=lambda proposal: proposal.ballot)
        needed = [standings[rank].accepted for rank in standings.keys() - set(latest.excused)]
        return latest if all(each and each.draft.id == latest.draft.id for each in needed) else None

    def _begin(self, admission: int = 0, inherited: bool = False) -> _Attempt:
        self._attempts += 1
        ballot = self._verdicts.rank, self._attempts
        self._attempt = _Attempt(ballot, len(self._verdicts.gone), admission, inherited=inherited)
        return self._attempt

    def _draw(self, min_size: int, admission: int = 0) -> None:
        self._begin(admission)
        welcome = len(self._failures) < ATTEMPTS_WITH_NEWCOMERS and all(wish.invite for wish in self._wishes().values())
        invite = welcome or self._verdicts.count < min_size
        absent, ends_probation = sorted(self._verdicts.gone), self._quorum.probation is Probation.OVER
        self._act(Draw(self._attempts, absent, min_size, invite, not admission, ends_probation))

    def _propose(self, attempt: _Attempt, draft: Draft) -> None:
        attempt.proposed = True
        self._tell_all(Proposal(attempt.ballot, sorted(self._verdicts.gone), draft))

    def _give_up(self, attempt: _Attempt) -> None:
        self._attempt = None
        if attempt.proposed and not attempt.inherited:
            self._tell_all(Abandon(attempt.ballot))
        if attempt.admission:
            self._decline(attempt.admission)

    def _decline(self, admission: int) -> None:
        self._declined = admission
        self._tell_all(Decline(admission))

    def _refuse(self, wishes: dict[int, Wish], lost: list[int]) -> None:
        failure = next((failure for failure in reversed(self._failures) if failure.reason), None)
        self._failures.clear()
        self._quorum.forget_denials()
        for rank, wish in wishes.items():
            self._refused[rank] = wish.serial
            self._act(Send([rank], Refusal(wish.serial, lost, failure)))

    def _wishes(self) -> dict[int, Wish]:
        return {rank: standing.wish for rank, standing in self._followers.living().items() if standing.wish}

    def _tell_all(self, message: Proposal | Abandon | Shortfall | Decline) -> None:
        self._act(Send(self._verdicts.living(), message))


def _accepts(standing: Standing, ballot: Ballot) -> bool:
    return standing.accepted is not None and standing.accepted.ballot == ballot
