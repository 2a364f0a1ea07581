"""The store's rules for launchers, with no I/O: how one run of a job ends says nothing of the next."""

import random

import msgspec
import pytest

from aiocoll._store.machines import Machines
from aiocoll._store.registrations import Briefing, JobOutcome, Machine, Phase

TICK = 0.01


class Launcher:
    """An `aiocoll run` of a program that never calls `init`, which takes one step whenever the test lets it."""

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
        self.machine = msgspec.structs.replace(self.machine, phase=phase, round=self.briefing.round)
        self.store.update(self, self.machine)
        self.store.brief()

    def leave(self):
        self.has_left = True
        self.store.release(self)
        self.store.brief()

    def step(self):
        phase = self.machine.phase
        if phase is Phase.RUNNING:
            self.report(Phase.FINISHED)
        elif self.outcome:
            self.leave()
        elif phase is Phase.WAITING and self.briefing.round:
            self.report(Phase.RUNNING)


@pytest.fixture
def store():
    def notify(launchers, briefing):
        for each in launchers:
            each.briefing, each.outcome = briefing, each.outcome or briefing.outcome

    return Machines("store", return_time=1.0, restarted=False, notify=notify)


def tick(store):
    store.registry.tick(TICK)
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


@pytest.mark.parametrize("seed", range(40))
def test_runs_that_follow_each_other_closely_each_run_once_and_end_alone(seed, store):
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
