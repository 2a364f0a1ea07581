"""Breaks a group, and says why it is broken."""

from collections.abc import Iterable

from .. import _engine
from ..errors import GroupError, PeerLostError
from .diagnosis import Fault, Reporter, Status

_LONGEST_REASON = 4000


class Faults:
    """Breaks one group and words its errors, from any thread."""

    def __init__(self, core: _engine.Group, reporter: Reporter) -> None:
        self._core, self.reporter = core, reporter

    def abort(self, reason: str) -> None:
        self._core.abort(reason[:_LONGEST_REASON].encode(errors="replace"))

    def found(self) -> bool:
        """Whether the group is broken, and its diagnosis complete. `fault` and `error` need that."""
        return self._core.fault() is not None

    def fault(self) -> Fault:
        raw = self._core.fault()
        assert raw is not None
        return Fault.read(raw)

    def error(self, at_fault: bool = False) -> GroupError:
        return self.reporter.error(self.fault(), at_fault)

    def statuses(self, ranks: Iterable[int]) -> list[Status]:
        """These ranks' statuses, as of the last heartbeat."""
        return list(map(Status.read, self._core.survey(list(ranks))))

    def loss(self, rank: int) -> PeerLostError:
        return PeerLostError(self.reporter.loss(*self.statuses([rank])), [rank])

    def absences(self, ranks: Iterable[int]) -> str:
        return self.reporter.absences(self.statuses(ranks))
