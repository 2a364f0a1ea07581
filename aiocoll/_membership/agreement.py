"""`agree`: one answer on every survivor.

No rank gets an answer before every living rank has cast that very vote. So it may return at once, and even leave.

In a whole group the engine sees to that: an all-reduce gives each rank the tally for its vote, and a barrier follows.
In a broken group the leader does. It waits until all have come, has them cast their votes, has them all vote no if one
did, and then decides.

The vote on a step is a *commit*, which asks more of a yes. Only a tally proves that the ranks which are gone voted for
it, so without one a rank casts a no. And the leader needs a quorum that has parted with the same ranks as it has: any
other side that could go on then lies among those, and so says yes too.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass

from .._engine import Presence
from .events import Action, Answer, Send
from .followers import Followers
from .messages import CastVotes, Decision, FollowerState
from .quorum import Quorum
from .verdicts import Verdicts

_CERTAIN = (Presence.DEAD, Presence.LEFT)  # such a rank is on no side


@dataclass(slots=True)
class _Vote:
    ok: bool
    quorum: int | None  # for a commit
    cast: bool = False  # others may have acted on it, so it cannot be withdrawn


class Voter:
    """Every rank's part: it holds its open votes, and casts them when asked."""

    def __init__(self, act: Callable[[Action], None]) -> None:
        self._act = act
        self.decided, self.answer = 0, False
        self._open: collections.deque[_Vote] = collections.deque()

    @property
    def called(self) -> int:
        return self.decided + len(self._open)

    @property
    def vote(self) -> bool | None:
        return self._open[0].ok if self._open and self._open[0].cast else None

    @property
    def commit_quorum(self) -> int | None:
        """The quorum of a commit for which this rank has cast a yes."""
        return self._open[0].quorum if self.vote else None

    def is_cast(self, number: int) -> bool:
        return number <= self.decided or self._find(number).cast

    def call(self, ok: bool, quorum: int | None) -> None:
        self._open.append(_Vote(ok, quorum))

    def withdraw(self, number: int) -> None:
        if not self.is_cast(number):
            self._find(number).ok = False

    def on_tally(self, number: int, answer: bool, final: bool) -> None:
        if not self.is_cast(number):
            self._open[number - self.decided - 1] = _Vote(answer, self._find(number).quorum, cast=True)
        if final:
            self.on_decision(number, answer)

    def on_cast_votes(self, number: int, against: bool) -> None:
        if number == self.decided + 1 and self._open:
            vote = self._open[0]
            lacks_tally = vote.quorum is not None and not vote.cast
            self._open[0] = _Vote(vote.ok and not against and not lacks_tally, vote.quorum, cast=True)

    def on_decision(self, number: int, answer: bool) -> None:
        if number == self.decided + 1 and self._open:
            self._open.popleft()
            self.decided, self.answer = number, answer
            self._act(Answer(number, answer))

    def _find(self, number: int) -> _Vote:
        return self._open[number - self.decided - 1]


class VoteCoordinator:
    """The leader's part: it counts the votes. No rank that waits is ever more than one agreement behind another."""

    def __init__(self, verdicts: Verdicts, followers: Followers, quorum: Quorum, act: Callable[[Action], None]) -> None:
        self._verdicts, self._followers, self._quorum, self._act = verdicts, followers, quorum, act
        self._last = Decision(0, False)
        self._wanted = 0  # the latest agreement that any rank has called
        self._asked = CastVotes(0, False)

    def on_follower_state(self, rank: int, state: FollowerState) -> None:
        self._wanted = max(self._wanted, state.called)
        if state.decided > self._last.number:
            self._announce(Decision(state.decided, state.answer))
        elif _awaits(state, self._last.number):
            self._act(Send([rank], self._last))

    def lead(self) -> None:
        number, followers = self._last.number + 1, self._followers
        if number > self._wanted or not followers.all("came", lambda _, s: _awaits(s, number) or _abstains(s)):
            return
        if not followers.all("cast", lambda _, s: s.vote is not None or _abstains(s)):
            self._ask(CastVotes(number, False))
        elif followers.all("for", lambda _, s: s.vote):
            self._decide_for(number)
        elif followers.all("against", lambda _, s: not s.vote):
            self._announce(Decision(number, False))
        else:
            self._ask(CastVotes(number, True))

    def _decide_for(self, number: int) -> None:
        """Decide an agreement for which every living rank has cast a yes. A commit also needs a quorum."""
        verdicts, followers = self._verdicts, self._followers
        if followers.states[verdicts.rank].commit_quorum is not None:
            parted = {rank for rank, loss in verdicts.gone.items() if loss.presence not in _CERTAIN}
            if not followers.all("parted", lambda _, s: parted.issubset(s.gone)):
                return
            if (holds := self._quorum.holds([s.commit_quorum or 0 for s in followers.living().values()])) is None:
                return
            if not holds:
                return self._ask(CastVotes(number, True))
        self._announce(Decision(number, True))

    def _ask(self, request: CastVotes) -> None:
        if request != self._asked:
            self._asked = request
            self._act(Send(self._waiting_for(request.number), request))

    def _announce(self, decision: Decision) -> None:
        self._last = decision
        self._act(Send(self._waiting_for(decision.number), decision))

    def _waiting_for(self, number: int) -> list[int]:
        return [rank for rank, state in self._followers.living().items() if _awaits(state, number)]


def _awaits(state: FollowerState, number: int) -> bool:
    return state.decided + 1 == number <= state.called


def _abstains(state: FollowerState) -> bool:
    return state.retired and state.called == state.decided
