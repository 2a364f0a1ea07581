"""Whether the leader's side may go on: by the votes that it has or, failing those, by the store's ruling."""

from collections.abc import Callable

from .electorate import Probation, Share
from .events import Action, Appeal
from .followers import Followers
from .verdicts import Verdicts


class Quorum:
    def __init__(
        self, verdicts: Verdicts, followers: Followers, has_arbiter: bool, act: Callable[[Action], None]
    ) -> None:
        self._verdicts, self._followers, self._has_arbiter, self._act = verdicts, followers, has_arbiter, act
        self._rulings: dict[int, bool | None] = {}  # by how many ranks were gone, which tells the sides apart

    @property
    def probation(self) -> Probation:
        """The furthest that any rank of this side has seen."""
        return max([self._verdicts.electorate.probation, *(s.probation for s in self._followers.living().values())])

    def holds(self, lowered: list[int]) -> bool | None:
        """Whether this side may go on; None until that is known.

        `lowered` is the quorum that each rank asks for, with 0 for the usual one.
        """
        verdicts, gone = self._verdicts, self._verdicts.gone.keys()
        witnessed = {rank for each in self._followers.living().values() for rank in each.witnessed}
        ended = (witnessed | verdicts.witnessed) & gone
        share = verdicts.electorate.share(gone, ended, self.probation)
        if share is Share.MAJORITY or (all(lowered) and verdicts.electorate.reaches(max(lowered), gone)):
            return True
        missing = gone - ended
        if not self._followers.all("caught up", lambda _, state: missing.issubset(state.gone)):
            return None  # one of them may be a witness
        if not self._has_arbiter or not verdicts.electorate.without(gone):
            return False
        if len(gone) not in self._rulings:
            self._rulings[len(gone)] = None
            self._act(Appeal(len(gone), verdicts.living(), sorted(missing), share is Share.HALF))
        return self._rulings[len(gone)]

    def is_likely(self, absent: set[int], lowered: list[int]) -> bool:
        """Whether it would hold without these ranks, by what this rank alone knows."""
        electorate = self._verdicts.electorate
        share = electorate.share(absent, self._verdicts.witnessed, electorate.probation)
        enough = Share.HALF if self._has_arbiter else Share.MAJORITY
        return share >= enough or (all(lowered) and electorate.reaches(max(lowered), absent))

    def on_ruling(self, appeal: int, granted: bool) -> None:
        self._rulings[appeal] = granted

    def forget_denials(self) -> None:
        """Forget the store's denials, so that the next call of `recover` asks again."""
        self._rulings = {appeal: ruling for appeal, ruling in self._rulings.items() if ruling is not False}
