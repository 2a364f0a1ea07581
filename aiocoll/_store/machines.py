"""Brings the launchers of a job together, and tells each what becomes of its processes. No I/O.

Machines that wait start a *round* once there are enough, and none is left of the last. One that comes later is let in
as soon as the job asks for newcomers.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from .._base.values import MAX_RANKS
from .registry import FRESH, Lease, Registry, Tell
from .standings import Briefing, Machine, Phase, Refused, Round, Seat


@dataclass(eq=False)
class _Launcher:
    lease: Lease[Machine]
    round: Round | None  # None while it waits
    members: dict[str, int] = field(default_factory=dict)
    departed: dict[str, bool] = field(default_factory=dict)
    has_entered: bool = False  # some rank of this round has
    follows: str = ""  # the name of the job that its ranks enter, which their program may choose
    finished: bool = False  # some machine has
    told: Briefing | None = None

    @property
    def machine(self) -> Machine:
        return self.lease.standing


class Machines:
    """Whoever changes it, or the registry, then calls `brief`."""

    registry: Registry

    def __init__(self, tell: Tell) -> None:
        self._tell = tell
        self._launchers: dict[str, _Launcher] = {}
        self._ids: dict[Hashable, str] = {}
        self._changed: set[str] = set()  # names of jobs
        self._has_news: set[_Launcher] = set()

    def watch(self, registry: Registry) -> None:
        self.registry = registry

    def __contains__(self, client: Hashable) -> bool:
        return client in self._ids

    def __len__(self) -> int:
        return len(self._launchers)

    def update(self, client: Hashable, machine: Machine) -> None:
        now = self.registry.now
        if self._ids.get(client, machine.id) != machine.id:
            self.release(client)
        lease = Lease(client, machine, now, now, now + machine.term)
        if (launcher := self._launchers.get(machine.id)) is None:
            launcher = self._launchers[machine.id] = _Launcher(lease, None, follows=machine.name)
            for name in self.registry.names():  # after a restart, its ranks may have come back first
                for tag, left_out in self.registry.departures(name):
                    if self._owner(tag) is launcher:
                        self.on_departure(tag, left_out)
                for seat in self.registry.members(name):
                    if self._owner(seat.tag) is launcher:
                        self.on_member(seat)
        elif launcher.lease.client != client:
            self._ids.pop(launcher.lease.client, None)
            launcher.told = None
        else:
            lease.since = launcher.lease.since
        launcher.lease, self._ids[client] = lease, machine.id
        if machine.phase is not Phase.WAITING:
            launcher.round = machine.round
        elif launcher.round and launcher.round == machine.round:  # and not one that it has yet to hear of
            launcher.round, launcher.members, launcher.departed, launcher.has_entered = None, {}, {}, False
            lease.since = now
        launcher.members = {tag: pid for tag, pid in launcher.members.items() if not self.has_ended(tag)}
        self._changed.add(machine.name)

    def renew(self, client: Hashable) -> None:
        if client in self._ids:
            lease = self._launchers[self._ids[client]].lease
            lease.heard, lease.expires = self.registry.now, self.registry.now + lease.standing.term

    def disconnect(self, client: Hashable) -> None:
        if client in self._ids:
            lease = self._launchers[self._ids[client]].lease
            lease.connected, lease.expires = False, min(lease.expires, self.registry.now + self.registry.return_time)

    def release(self, client: Hashable) -> None:
        if client in self._ids:
            launcher = self._launchers.pop(self._ids.pop(client))
            self._changed.add(launcher.machine.name)

    def tick(self) -> None:
        for launcher in list(self._launchers.values()):
            if launcher.lease.expires <= self.registry.now:
                self.release(launcher.lease.client)
            elif launcher.round is None or self.registry.now <= 2 * self.registry.return_time:
                self._changed.add(launcher.machine.name)

    def on_member(self, seat: Seat) -> None:
        launcher = self._owner(seat.tag)
        if launcher and isinstance(seat.card, dict):
            pid = seat.card.get("pid")
            is_news = launcher.members.get(seat.tag) != pid or seat.tag in launcher.departed
            if is_news and isinstance(pid, int) and 0 < pid < 2**31:
                launcher.members[seat.tag], launcher.follows = pid, seat.charter.name
                launcher.departed.pop(seat.tag, None)
                launcher.has_entered = True
                self._has_news.add(launcher)

    def on_departure(self, tag: str, left_out: bool) -> None:
        if launcher := self._owner(tag):
            launcher.departed[tag] = left_out
            self._has_news.add(launcher)

    def on_job_change(self, name: str) -> None:
        self._changed.add(name)
        self._changed.update(each.machine.name for each in self._launchers.values() if each.follows == name)

    def has_ended(self, tag: str) -> bool:
        launcher, number = self._owner(tag), tag.rpartition("/")[2]
        if launcher is None or not number.isdecimal():
            return False
        return int(number) < launcher.machine.started and int(number) not in launcher.machine.alive

    def brief(self) -> None:
        while self._changed:
            name = self._changed.pop()
            self._note_finish(name)
            self._start_those_that_wait(name)
            self._has_news.update(self._of(name))
        while self._has_news:
            launcher = self._has_news.pop()
            if launcher.machine.id in self._launchers and (briefing := self._briefing(launcher)) != launcher.told:
                launcher.told = briefing
                self._tell([launcher.lease.client], briefing)

    def _briefing(self, launcher: _Launcher) -> Briefing:
        round, others = launcher.round, self._of(launcher.machine.name)
        mates = sum(bool(round and other.round and other.round.id == round.id) for other in others)
        return Briefing(
            round=round,
            waiting=0 if round else sum(not other.round for other in others),
            active=0 if round else sum(map(self._is_active, others)),
            running=self._is_running(launcher.machine.name),
            members=dict(launcher.members),
            departed=dict(launcher.departed),
            has_lost_machine=bool(round and not round.joins and mates < round.nodes and self.registry.is_settled),
            finished=launcher.finished,
        )

    def _owner(self, tag: str) -> _Launcher | None:
        return self._launchers.get(tag.rpartition("/")[0])

    def _of(self, name: str) -> list[_Launcher]:
        return [launcher for launcher in self._launchers.values() if launcher.machine.name == name]

    def _followed(self, name: str) -> set[str]:
        return {name, *(launcher.follows for launcher in self._of(name))}

    def _is_running(self, name: str) -> bool | None:
        return any(map(self.registry.is_running, self._followed(name))) or (False if self.registry.is_settled else None)

    def _is_fresh(self, launcher: _Launcher) -> bool:
        return launcher.lease.connected and self.registry.now - launcher.lease.heard <= FRESH

    def _is_active(self, launcher: _Launcher) -> bool:
        """Once its ranks have entered the job, their own leases say whether a silent machine still counts."""
        is_there = self._is_fresh(launcher) or not launcher.has_entered
        return launcher.round is not None and launcher.machine.phase is not Phase.FINISHED and is_there

    def _note_finish(self, name: str) -> None:
        """A machine that waits with another command has come early for the next job."""
        if self._is_running(name) is False:
            commands = {each.machine.command for each in self._of(name) if each.machine.phase is Phase.FINISHED}
            for each in self._of(name) if commands else ():
                each.finished |= each.machine.round is not None or each.machine.command in commands

    def _start_those_that_wait(self, name: str) -> None:
        registry, launchers = self.registry, self._of(name)
        active = list(filter(self._is_active, launchers))
        waiting = [each for each in launchers if not each.round and not each.finished and self._is_fresh(each)]
        if any(map(registry.admits, self._followed(name))):
            for launcher in waiting:
                if len(active) < launcher.machine.max_nodes:
                    launcher.round = _late_round(launcher.machine, [each.round for each in active if each.round])
                    active.append(launcher)
        elif waiting and not active and self._is_running(name) is False:
            self._start_round(waiting)

    def _start_round(self, waiting: list[_Launcher]) -> None:
        if len(waiting) < max(each.machine.min_nodes for each in waiting):
            return
        chosen = waiting[: min(each.machine.max_nodes for each in waiting)]
        chosen.sort(key=lambda each: MAX_RANKS if each.machine.node_rank is None else each.machine.node_rank)
        size, first = sum(each.machine.ranks for each in chosen), chosen[0].machine
        if reason := _objection([each.machine for each in chosen], size):
            if all(each.lease.heard > max(other.lease.since for other in chosen) for each in chosen):  # so all live
                self._tell([each.lease.client for each in chosen], Refused(reason=reason))
                for each in chosen:
                    self.release(each.lease.client)
            return
        id, first_rank = f"{first.id}-{first.started}", 0
        for node_rank, launcher in enumerate(chosen):
            launcher.round = Round(id, node_rank, len(chosen), first_rank, size, first.host, first.master_port)
            first_rank += launcher.machine.ranks


def _objection(machines: list[Machine], size: int) -> str | None:
    if size > MAX_RANKS:
        return f"the machines have {size} ranks together, and the limit is {MAX_RANKS}"
    if len(machines) < max(machine.min_nodes for machine in machines):
        return "the machines disagree on how many they are: give each the same --nnodes"
    if any(machine.node_rank not in (None, index) for index, machine in enumerate(machines)):
        given = ", ".join(str(machine.node_rank) for machine in machines)
        return f"the machines have --node-rank {given}: each needs its own, from 0 up. Give each job its own --job"
    return None


def _late_round(machine: Machine, rounds: list[Round]) -> Round:
    """Its numbers follow those in use, and only label its processes: the job gives each newcomer its rank."""
    nodes, size = max((each.nodes for each in rounds), default=0), max((each.size for each in rounds), default=0)
    id = f"{machine.id}-{machine.started}"
    return Round(id, nodes, nodes + 1, size, size + machine.ranks, machine.host, machine.master_port, joins=True)
