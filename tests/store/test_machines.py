"""The store's rules for launchers, with no I/O: how one run of a job ends says nothing of the next."""

import itertools
import random

import msgspec
import pytest

from aiocoll._store.machines import Machines
from aiocoll._store.registrations import Briefing, JobIdentity, JobOutcome, Machine, Phase, Seat
from aiocoll._store.registry import FRESH

RETURN_TIME = 1.0


class Launcher:
    """An `aiocoll run` that takes one step whenever the test lets it."""

    def __init__(self, store, command, nodes=1):
        self.store, self.briefing, self.outcome, self.has_left = store, Briefing(), JobOutcome.UNKNOWN, False
        self.machine = Machine(
            id=str(id(self)),
            term=30,
            name="job",
            command=command,
            ranks=1,
            min_nodes=nodes,
            max_nodes=nodes,
            node_rank=None,
            host="host",
            master_port=1,
        )
        self.report(Phase.WAITING)

    def report(self, phase):
        changes = {"phase": phase, "round": self.briefing.round, "is_ending": self.briefing.is_ending}
        self.machine = msgspec.structs.replace(self.machine, **changes)
        self.store.update(self, self.machine)
        self.store.brief()

    def return_to(self, store):
        self.store = store
        self.report(self.machine.phase)

    def start_member(self, serial):
        tag, charter = f"{self.machine.id}/{serial}", JobIdentity("job", "family", "id", "store")
        self.store.on_member(Seat(id=tag, term=30, card={"pid": 1}, charter=charter, tag=tag))
        self.store.brief()

    def leave(self):
        self.has_left = True
        self.store.release(self)
        self.store.brief()

    def step(self):
        phase = self.machine.phase
        if phase is Phase.RUNNING:
            self.report(Phase.FINISHED)
        elif phase is Phase.WAITING and self.briefing.round:
            self.report(Phase.RUNNING)
        elif self.outcome:
            self.leave()


def notify(launchers, briefing):
    for each in launchers:
        each.briefing, each.outcome = briefing, each.outcome or briefing.outcome


@pytest.fixture
def store():
    return Machines("store", RETURN_TIME, restarted=False, notify=notify)


def tick(store, seconds=0.01):
    store.registry.tick(seconds)
    store.tick()
    store.brief()


def test_the_next_run_starts_unfinished_while_the_last_one_is_still_leaving(store):
    (first := Launcher(store, "old")).report(Phase.RUNNING)
    spare, early = Launcher(store, "old"), Launcher(store, "new")
    first.report(Phase.FINISHED)
    spare.leave()
    assert first.outcome is spare.outcome is JobOutcome.FINISHED
    assert early.briefing.round and not early.outcome


def test_a_spare_of_the_next_run_ends_with_that_run_though_the_command_is_the_same(store):
    quick, slow = Launcher(store, "same", nodes=2), Launcher(store, "same", nodes=2)
    for each in quick, slow:
        each.report(Phase.RUNNING)
    quick.report(Phase.FINISHED)
    quick.leave()
    early = Launcher(store, "same")
    slow.report(Phase.FINISHED)
    early.report(Phase.RUNNING)
    spare = Launcher(store, "same")
    slow.leave()
    assert early.briefing.round and not early.outcome and not spare.outcome
    early.report(Phase.FINISHED)
    assert spare.outcome is JobOutcome.FINISHED


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_restarted_store_tells_a_spare_from_a_machine_of_the_next_run(order, store):
    quick, slow, spare = (Launcher(store, "same", nodes=2) for _ in range(3))
    for each in quick, slow:
        each.report(Phase.RUNNING)
    quick.leave()
    early = Launcher(store, "same", nodes=2)
    restarted = Machines("next", RETURN_TIME, restarted=True, notify=notify)
    for index in order:
        (slow, spare, early)[index].return_to(restarted)
    tick(restarted, RETURN_TIME)
    slow.report(Phase.FINISHED)
    assert spare.outcome is JobOutcome.FINISHED and not early.outcome


def test_a_machine_of_an_earlier_run_whose_ranks_join_the_next_can_finish_that(store):
    (silent := Launcher(store, "same")).report(Phase.RUNNING)
    silent.start_member(0)
    tick(store, FRESH + 1)
    (successor := Launcher(store, "same")).report(Phase.RUNNING)
    spare = Launcher(store, "same")
    assert successor.briefing.round and not spare.briefing.round
    store.renew(silent)
    silent.start_member(1)
    successor.leave()
    silent.report(Phase.FINISHED)
    assert silent.outcome is spare.outcome is JobOutcome.FINISHED


@pytest.mark.parametrize("seed", range(40))
def test_runs_that_follow_each_other_closely_each_have_one_round_and_their_own_end(seed, store):
    rng, runs = random.Random(seed), []

    def has_finished(run):
        return any(each.machine.phase is Phase.FINISHED for each in run)

    for _ in range(10_000):
        if len(runs) < 4 and (not runs or any(each.briefing.round for each in runs[-1])) and rng.random() < 0.3:
            nodes, spares = rng.randint(1, 3), rng.randint(0, 2)
            runs.append([Launcher(store, f"run {len(runs)}", nodes) for _ in range(nodes + spares)])
        if present := [each for run in runs for each in run if not each.has_left]:
            rng.choice(present).step()
        elif len(runs) == 4:
            break
        if rng.random() < 0.2:
            tick(store)
        for run in runs:
            assert has_finished(run) or not any(each.outcome for each in run)
    assert len(runs) == 4 and not store
    for run in runs:
        assert {each.outcome for each in run} == {JobOutcome.FINISHED}
        assert len({each.briefing.round.id for each in run if each.briefing.round}) == 1
