"""`recover` and `admit`: at most one group ever replaces this one.

This is single-decree Paxos, with the leader's rank as the ballot's number. A rank accepts a view by forming it. The
leader commits once every rank that it counts as living has accepted, and those must be a quorum. A later leader keeps
any view that may have been committed.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .electorate import Probation
from .events import Action, BuildView, Discard, FailRecovery, Form, Install, Send
from .followers import Followers
from .messages import (
    Abandon,
    Ballot,
    Commit,
    Decline,
    Failure,
    FollowerState,
    Proposal,
    ProposedView,
    RecoverRequest,
    Refusal,
    Shortfall,
)
from .quorum import Quorum
from .verdicts import Verdicts

ATTEMPTS = 5  # at forming a group, before `recover` gives up
ATTEMPTS_WITH_NEWCOMERS = 2  # unless they are needed, since one of them may be what cannot be reached


class Acceptor:
    """Every rank's part: it forms the view that the leader proposes, and installs the one that is committed."""

    def __init__(self, verdicts: Verdicts, act: Callable[[Action], None]) -> None:
        self._verdicts, self._act = verdicts, act
        self.request_count = 0
        self.request: RecoverRequest | None = None
        self.accepted: Proposal | None = None
        self.failure: Failure | None = None
        self.replaced = False
        self._forming: Proposal | None = None

    @property
    def view_id(self) -> str | None:
        """The id of the view that this rank forms or has accepted."""
        proposal = self.accepted or self._forming
        return proposal.view.id if proposal else None

    def recover(self, min_size: int, invite: bool, quorum: int) -> None:
        if self.request is None or (self.request.min_size, self.request.quorum) != (min_size, quorum):
            self.request_count += 1
            self.request = RecoverRequest(self.request_count, min_size, invite, quorum)

    def on_proposal(self, proposal: Proposal) -> None:
        if self.accepted is None or self.accepted.view.id != proposal.view.id:
            self.discard()
            self._forming = proposal
            self._act(Form(proposal.view))
        else:
            self.accepted = proposal

    def on_formed(self, view_id: str, ok: bool, reason: str | None) -> None:
        if self._forming is None or self._forming.view.id != view_id:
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
        if self.accepted and self.accepted.view.id == commit.view_id:
            self.replaced = True
            # This rank now leaves, so nobody could ask it later. The leader may have died before it had told all.
            self._act(Send(self._verdicts.living(), commit))
            self._act(Install(is_stale=self.accepted.excused != self.accepted.view.absent))

    def on_refusal(self, refusal: Refusal) -> None:
        if self.request and self.request.serial == refusal.serial:
            self.request = None
            electorate, lost = self._verdicts.electorate, refusal.lost
            self._act(
                FailRecovery(
                    lost=lost,
                    unaccounted=[rank for rank in lost if rank not in self._verdicts.witnessed],
                    voters=electorate.size,
                    voters_left=electorate.without(lost),
                    has_nonvoters=bool(electorate.nonvoters),
                    failure=refusal.failure,
                )
            )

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
    inherited: bool = False  # its view may have been committed, and so is never abandoned


class Proposer:
    """The leader's part: it proposes a view, and commits or abandons it."""

    def __init__(self, verdicts: Verdicts, followers: Followers, quorum: Quorum, act: Callable[[Action], None]) -> None:
        self._verdicts, self._followers, self._quorum, self._act = verdicts, followers, quorum, act
        self._attempt: _Attempt | None = None
        self._attempts = self._admissions = self._declined = 0
        self._failures: list[Failure] = []
        self._refused: dict[int, int] = {}  # the serial of each rank's request

    def admit(self, number: int) -> None:
        self._admissions = max(self._admissions, number)

    def on_follower_state(self, state: FollowerState) -> None:
        if (attempt := self._attempt) and state.failure and state.failure.ballot == attempt.ballot:
            self._failures += [state.failure] * (not attempt.admission)
            self._give_up(attempt)

    def on_view_built(self, number: int, view: ProposedView | None) -> None:
        if (attempt := self._attempt) is None or attempt.ballot[1] != number:
            return
        if view is not None:
            return self._propose(attempt, view)
        self._give_up(attempt)
        if not attempt.admission:
            asked = {rank: request.min_size for rank, request in self._requests().items()}
            min_size = max(asked.values())
            self._tell_all(Shortfall(len(asked), min_size, [rank for rank in asked if asked[rank] == min_size]))

    def lead(self, broken: bool) -> None:
        if (stale := self._attempt) and stale.losses != len(self._verdicts.gone):
            self._give_up(stale)
            if stale.proposed and not stale.inherited:
                return  # until this rank has itself discarded the view, which would otherwise seem to be committed
        if attempt := self._attempt:
            if attempt.proposed and self._followers.all("accepted", lambda _, s: _accepts(s, attempt.ballot)):
                accepted = self._followers.states[self._verdicts.rank].accepted
                assert accepted is not None
                self._act(Send([self._verdicts.rank], Commit(accepted.view.id)))  # and so, through it, to all
        elif self._admissions > self._declined:
            if broken or self._verdicts.gone:
                self._decline(self._admissions)
            else:
                self._build_view(self._verdicts.size + 1, self._admissions)
        elif self._followers.all(
            "requested", lambda rank, s: s.request and s.request.serial > self._refused.get(rank, 0)
        ):
            self._recover()

    def _recover(self) -> None:
        verdicts, requests = self._verdicts, self._requests()
        if (has_quorum := self._quorum.holds([request.quorum for request in requests.values()])) is None:
            return
        if not has_quorum:
            self._refuse(requests, sorted(verdicts.gone))
        elif earlier := self._possibly_committed():
            # Those that it excused were gone, and their news will come.
            if all(rank in verdicts.gone for rank in earlier.excused):
                self._propose(self._begin(inherited=True), earlier.view)
        elif len(self._failures) >= ATTEMPTS:
            self._refuse(requests, [])
        else:
            self._build_view(max(request.min_size for request in requests.values()))

    def _possibly_committed(self) -> Proposal | None:
        """Find the proposal that an earlier leader may have committed.

        A commit needs all that a proposal does not excuse. So one without the view proves there was none.
        """
        states = self._followers.living()
        proposals = [state.accepted for state in states.values() if state.accepted]
        if not proposals:
            return None
        latest = max(proposals, key=lambda proposal: proposal.ballot)
        needed = [states[rank].accepted for rank in states.keys() - set(latest.excused)]
        return latest if all(each and each.view.id == latest.view.id for each in needed) else None

    def _begin(self, admission: int = 0, inherited: bool = False) -> _Attempt:
        self._attempts += 1
        ballot = self._verdicts.rank, self._attempts
        self._attempt = _Attempt(ballot, len(self._verdicts.gone), admission, inherited=inherited)
        return self._attempt

    def _build_view(self, min_size: int, admission: int = 0) -> None:
        self._begin(admission)
        welcome = len(self._failures) < ATTEMPTS_WITH_NEWCOMERS and all(
            request.invite for request in self._requests().values()
        )
        invite = welcome or self._verdicts.count < min_size
        absent, ends_probation = sorted(self._verdicts.gone), self._quorum.probation is Probation.OVER
        self._act(BuildView(self._attempts, absent, min_size, invite, not admission, ends_probation))

    def _propose(self, attempt: _Attempt, view: ProposedView) -> None:
        attempt.proposed = True
        self._tell_all(Proposal(attempt.ballot, sorted(self._verdicts.gone), view))

    def _give_up(self, attempt: _Attempt) -> None:
        self._attempt = None
        if attempt.proposed and not attempt.inherited:
            self._tell_all(Abandon(attempt.ballot))
        if attempt.admission:
            self._decline(attempt.admission)

    def _decline(self, admission: int) -> None:
        self._declined = admission
        self._tell_all(Decline(admission))

    def _refuse(self, requests: dict[int, RecoverRequest], lost: list[int]) -> None:
        failure = next((failure for failure in reversed(self._failures) if failure.reason), None)
        self._failures.clear()
        self._quorum.forget_denials()
        for rank, request in requests.items():
            self._refused[rank] = request.serial
            self._act(Send([rank], Refusal(request.serial, lost, failure)))

    def _requests(self) -> dict[int, RecoverRequest]:
        return {rank: state.request for rank, state in self._followers.living().items() if state.request}

    def _tell_all(self, message: Proposal | Abandon | Shortfall | Decline) -> None:
        self._act(Send(self._verdicts.living(), message))


def _accepts(state: FollowerState, ballot: Ballot) -> bool:
    return state.accepted is not None and state.accepted.ballot == ballot
