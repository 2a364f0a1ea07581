"""Brings the launchers of a job together, and tells each what becomes of its processes. No I/O.

Machines that wait start a *round* once there are enough, and none still runs the last. One that comes later is let in
as soon as the job asks for newcomers. To a launcher a pool is a job that always does.
"""

import collections
from collections.abc import Hashable
from dataclasses import dataclass, field

from .._base.values import MAX_RANKS
from .pools import Pools
from .registrations import Briefing, Departure, JobOutcome, Machine, Phase, PoolSeat, Refused, Round, Seat
from .registry import FRESH, LeaseRecord, Notify, Registry


@dataclass(eq=False)
class _Node:
    """What the store knows of one launcher."""

    entry: LeaseRecord[Machine]
    ranks_job: str  # the name under which its ranks enter, which their program may choose
    is_early: bool  # it came when the job had begun to end, and so may be there for the next run
    was_told_of_end: bool  # by an earlier store
    round: Round | None = None  # None while it waits
    is_past: bool = False  # a later run has started, of which its end says nothing
    members: dict[str, tuple[str, int]] = field(default_factory=dict)  # the id and the pid, by tag
    departed: dict[str, bool] = field(default_factory=dict)
    has_members: bool = False  # now or earlier in this round
    exits: set[str] = field(default_factory=set)  # the commands of the launchers that it has seen end their round
    outcome: JobOutcome = JobOutcome.UNKNOWN
    told: Briefing | None = None

    @property
    def machine(self) -> Machine:
        return self.entry.registration

    @property
    def has_seen_end(self) -> bool:
        return not (self.is_early or self.is_past) and (self.was_told_of_end or bool(self.exits or self.outcome))


@dataclass
class _Census:
    """What is the same for all the launchers of a job."""

    running: bool | None
    waiting: int
    active: int
    in_round: collections.Counter[str]
    commands: int  # different ones, of the active


class Machines:
    """The launchers at one store. Whoever changes it, or the registry, then calls `brief`."""

    def __init__(self, store_id: str, return_time: float, restarted: bool, notify: Notify) -> None:
        self._notify, self.registry = notify, Registry(store_id, return_time, restarted, notify, self)
        self.pools = Pools(return_time, restarted, notify, self)
        self._nodes: dict[str, _Node] = {}
        self._by_client: dict[Hashable, _Node] = {}
        self._by_job: dict[str, dict[str, _Node]] = {}
        self._censuses: dict[str, _Census] = {}
        self._changed: set[str] = set()  # names of jobs
        self._has_news: set[_Node] = set()

    def __contains__(self, client: Hashable) -> bool:
        return client in self._by_client

    def __len__(self) -> int:
        return len(self._nodes)

    def waiting(self) -> dict[str, int]:
        """Return how many machines wait, by the job's name."""
        return {name: census.waiting for name, census in self._censuses.items() if census.waiting}

    def update(self, client: Hashable, machine: Machine) -> None:
        now = self.registry.now
        for known in self._by_client.get(client), self._nodes.get(machine.id):
            if known and (known.machine.id, known.machine.name) != (machine.id, machine.name):
                self._forget(known)
        entry = LeaseRecord(client, machine, now, now, now + machine.term)
        node = self._nodes.get(machine.id) or self._add(entry)
        if node.entry.client != client:
            del self._by_client[node.entry.client]
            node.told = None
        before, node.entry, self._by_client[client] = node.entry, entry, node
        if machine.phase is not Phase.WAITING:
            node.round = machine.round
        elif node.round and node.round == machine.round:  # and not one that it has yet to hear of
            node.round, node.members, node.departed = None, {}, {}
            node.has_members = node.is_past = False
        if before is entry or node.told is None or before.registration.phase is not machine.phase:
            self._changed.add(machine.name)

    def renew(self, client: Hashable) -> None:
        if node := self._by_client.get(client):
            node.entry.renew(self.registry.now)

    def disconnect(self, client: Hashable) -> None:
        if node := self._by_client.get(client):
            node.entry.disconnect(self.registry.now + self.registry.return_time)

    def release(self, client: Hashable) -> None:
        if node := self._by_client.get(client):
            for other in self._of(node.machine.name) if node.round and not node.is_past else ():
                other.exits.add(node.machine.command)
            self._forget(node)

    def tick(self) -> None:
        for node in list(self._nodes.values()):
            if node.entry.expires <= self.registry.now:
                self._forget(node)
            elif node.round is None or self.registry.now <= 2 * self.registry.return_time:
                self._changed.add(node.machine.name)

    def on_member(self, seat: Seat | PoolSeat) -> None:
        node, pid = self._owner(seat.tag), seat.card.get("pid") if isinstance(seat.card, dict) else None
        is_new = node and (node.members.get(seat.tag) != (seat.id, pid) or seat.tag in node.departed)
        if node and is_new and isinstance(pid, int) and 0 < pid < 2**31:
            node.members[seat.tag], node.has_members = (seat.id, pid), True
            node.is_early = node.is_past = False
            node.departed.pop(seat.tag, None)
            self._has_news.add(node)
            if node.ranks_job != (name := seat.charter.name if isinstance(seat, Seat) else seat.name or ""):
                node.ranks_job = name
                self._changed.add(node.machine.name)

    def on_departure(self, departure: Departure) -> None:
        id, tag, left_out = departure
        if (node := self._owner(tag)) and node.members.get(tag, (id,))[0] == id:  # unless it has come back since
            node.departed[tag] = left_out
            self._has_news.add(node)

    def on_job_change(self, name: str) -> None:
        self._changed.update(
            each.machine.name for each in self._nodes.values() if name in (each.machine.name, each.ranks_job)
        )

    def has_ended(self, tag: str) -> bool:
        node, number = self._owner(tag), tag.rpartition("/")[2]
        if node is None or not number.isdecimal():
            return False
        return int(number) < node.machine.started and int(number) not in node.machine.alive

    def brief(self) -> None:
        while self._changed:
            self._review(self._changed.pop())
        while self._has_news:
            if (node := self._has_news.pop()) is self._nodes.get(node.machine.id):
                self._brief(node, self._censuses[node.machine.name])

    def _add(self, entry: LeaseRecord[Machine]) -> _Node:
        machine = entry.registration
        others = self._of(machine.name)
        is_early = not machine.is_ending and any(other.has_seen_end for other in others)
        for other in others if machine.is_ending else ():  # they have reached this store first, but came later
            other.is_early |= not (other.round or other.has_seen_end)
        node = _Node(entry, machine.name, is_early, machine.is_ending)
        self._nodes[machine.id] = self._by_job.setdefault(machine.name, {})[machine.id] = node
        for name in self.registry.names() if machine.round else ():  # its ranks may have come back first
            for seat in self.registry.members(name):
                if self._owner(seat.tag) is node:
                    self.on_member(seat)
            for departure in self.registry.departures(name):
                if self._owner(departure.tag) is node:
                    self.on_departure(departure)
        for name in self.pools.names() if machine.round else ():
            for member in self.pools.members(name):
                if self._owner(member.tag) is node:
                    self.on_member(member)
        return node

    def _forget(self, node: _Node) -> None:
        if self._nodes.pop(node.machine.id, None):
            del self._by_client[node.entry.client], self._by_job[node.machine.name][node.machine.id]
            self._changed.add(node.machine.name)

    def _owner(self, tag: str) -> _Node | None:
        return self._nodes.get(tag.rpartition("/")[0])

    def _of(self, name: str) -> list[_Node]:
        return list(self._by_job.get(name, {}).values())

    def _is_fresh(self, node: _Node) -> bool:
        return node.entry.connected and self.registry.now - node.entry.heard <= FRESH

    def _is_active(self, node: _Node) -> bool:
        """Whether a machine takes part in a round. Once its ranks are members, a silent one counts by their leases."""
        is_there = not node.has_members or self._is_fresh(node)
        return node.round is not None and node.machine.phase is not Phase.FINISHED and is_there

    def _review(self, name: str) -> None:
        if not (nodes := self._of(name)):
            self._by_job.pop(name, None)
            self._censuses.pop(name, None)
            return
        registry, names = self.registry, {name, *(node.ranks_job for node in nodes)}
        has_pool = any(map(self.pools.is_running, names))
        running = has_pool or any(map(registry.is_running, names)) or (False if registry.is_settled else None)
        active = list(filter(self._is_active, nodes))
        if running is False:
            _conclude([node for node in nodes if not node.is_past], has_active=bool(active))
        waiting = [node for node in nodes if not (node.round or node.outcome) and self._is_fresh(node)]
        if has_pool or any(map(registry.admits, names)):
            for node in waiting:
                if len(active) < node.machine.max_nodes:
                    node.round = _late_round(node.machine, [each.round for each in active if each.round])
                    active.append(node)
        elif waiting and not active and running is False:
            self._start_round(waiting)
        rounds = collections.Counter(node.round.id for node in nodes if node.round)
        commands = len({node.machine.command for node in nodes if self._is_active(node)})
        self._censuses[name] = _Census(running, len(nodes) - rounds.total(), len(active), rounds, commands)
        self._has_news.update(nodes)

    def _brief(self, node: _Node, census: _Census) -> None:
        round = node.round
        is_short = round is not None and not round.joins and census.in_round[round.id] < round.nodes
        briefing = Briefing(
            round=round,
            waiting=0 if round else census.waiting,
            active=0 if round else census.active,
            running=census.running,
            members={tag: pid for tag, (_, pid) in node.members.items()},
            departed=dict(node.departed),
            has_lost_machine=is_short and self.registry.is_settled,
            has_other_command=round is not None and census.commands > 1,
            is_ending=node.has_seen_end,
            outcome=node.outcome,
        )
        if briefing != node.told:
            node.told = briefing
            self._notify([node.entry.client], briefing)
        for tag in list(filter(self.has_ended, node.departed)):  # the launcher remembers
            del node.departed[tag]
            node.members.pop(tag, None)

    def _start_round(self, waiting: list[_Node]) -> None:
        if len(waiting) < max(each.machine.min_nodes for each in waiting):
            return
        chosen = waiting[: min(each.machine.max_nodes for each in waiting)]
        chosen.sort(key=lambda each: MAX_RANKS if each.machine.node_rank is None else each.machine.node_rank)
        size, first = sum(each.machine.ranks for each in chosen), chosen[0].machine
        if reason := _refusal_reason([each.machine for each in chosen], size):
            if min(each.entry.heard for each in chosen) > max(each.entry.since for each in chosen):  # so all live
                self._notify([each.entry.client for each in chosen], Refused(reason=reason))
                for node in chosen:
                    self._forget(node)
            return
        for node in self._of(first.name):
            node.is_past, node.was_told_of_end, node.exits = bool(node.round or node.outcome), False, set()
        for node in waiting:
            node.is_early = False
        id, first_rank = f"{first.id}-{first.started}", 0
        for node_rank, node in enumerate(chosen):
            node.round = Round(id, node_rank, len(chosen), first_rank, size, first.host, first.master_port)
            first_rank += node.machine.ranks


def _conclude(nodes: list[_Node], has_active: bool) -> None:
    """Once no rank is in the job, tell how it has ended to the machines that have come for this run of it."""
    finished = {node.machine.command for node in nodes if node.machine.phase is Phase.FINISHED}
    for node in nodes:
        took_part = node.has_members or (node.round is not None and not node.round.joins)
        is_spare = not node.is_early and node.machine.command in finished | node.exits
        if finished and (took_part or is_spare):
            node.outcome = JobOutcome.FINISHED
        elif is_spare and not (node.outcome or has_active or node.machine.may_restart):
            node.outcome = JobOutcome.FAILED


def _refusal_reason(machines: list[Machine], size: int) -> str | None:
    if size > MAX_RANKS:
        return f"the machines have {size} ranks together, and the limit is {MAX_RANKS}"
    if len(machines) < max(machine.min_nodes for machine in machines):
        return "the machines disagree on how many they are: give each the same --nnodes"
    if any(machine.node_rank not in (None, index) for index, machine in enumerate(machines)):
        given = ", ".join(str(machine.node_rank) for machine in machines)
        return f"the machines have --node-rank {given}: each needs its own, from 0 up. Give each job its own --job"
    return None


def _late_round(machine: Machine, rounds: list[Round]) -> Round:
    """Make a round for a late machine. Its numbers only label its processes: the job gives each newcomer its rank."""
    nodes, size = max((each.nodes for each in rounds), default=0), max((each.size for each in rounds), default=0)
    id = f"{machine.id}-{machine.started}"
    return Round(id, nodes, nodes + 1, size, size + machine.ranks, machine.host, machine.master_port, joins=True)
