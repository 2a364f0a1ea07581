"""A newcomer takes a large state while the job goes on."""

import fcntl
import os

import numpy as np
import pytest
from elastic.forked import Cluster, founder, outcomes, say

import aiocoll
from aiocoll._elastic.tutor import Tutor
from aiocoll._runtime.lessons import call_pupil

torch = pytest.importorskip("torch")

MIB = 1 << 20


@pytest.fixture
def gate(tmp_path):
    """A locked file. Closing it lets the newcomers through."""
    with open(tmp_path / "gate", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


class Gate:
    """Stops a newcomer as it loads the job's state for the first time."""

    def __init__(self):
        self.is_open = self.is_the_jobs = founder() is not None

    def state_dict(self):
        return {"is_the_jobs": self.is_the_jobs}

    def load_state_dict(self, state):
        self.is_the_jobs = True
        if not self.is_open:
            self.is_open = True
            say("loading")
            with open(os.environ["GATE"]) as gate:
                fcntl.flock(gate, fcntl.LOCK_SH)


def train(kind, size, width=1024):
    """Goes on until the job has had `size` members, and says each step. Gives the state, and the bytes of admission."""
    table, model = np.full((16, MIB), os.getpid() % 256, np.uint8), torch.nn.Linear(width, 1024)
    optimizer = torch.optim.Adam(model.parameters())
    if kind == "paced":  # however slow the test itself is to let the newcomer through
        aiocoll._elastic.tutor._MOST_BACKLOG = 100
    state = {"gate": Gate(), "table": table, "model": model, "optimizer": optimizer}
    with aiocoll.elastic(state) as job:
        received = sum(job.group.stats()[f"bytes_received_{way}"] for way in ("shm", "tcp"))
        for step in job.steps():
            with step as group:
                is_last = group.members[-1].id >= size - 1
                model(torch.full((1, width), step.number / 100)).square().mean().backward()
            if step.committed:
                if kind == "optimizer" or (kind == "paced" and step.number % 50 == 0):
                    optimizer.step()
                optimizer.zero_grad()
                table[3, step.number % MIB] += 1
                say(step.number)
                if is_last:
                    break
    return int(table.sum()), model.weight.sum().item(), received / MIB


async def admit_after(gate, kind, steps):
    """Has the job step so often while a newcomer loads. Gives both ranks' states, and the MiB of its admission."""
    async with Cluster() as cluster:
        (veteran,) = cluster.found(1, train, kind, 2)
        await veteran.hear()
        newcomer = cluster.start(train, kind, 2, GATE=gate.name)
        assert await newcomer.hear() == "loading"
        before = len(veteran.said)
        await cluster.until(lambda: len(veteran.said) > before + steps)
        gate.close()
        (*own, _), (*given, mebibytes) = await outcomes([veteran, newcomer])
    return own, given, mebibytes


async def test_the_job_steps_while_a_newcomer_loads_and_then_sends_only_what_has_changed(gate):
    own, given, mebibytes = await admit_after(gate, "paced", 60)
    # One row of the table. The model and Adam's moments, 12 MiB, it has kept up with by itself.
    assert own == given and mebibytes < 1.5


async def test_one_that_cannot_catch_up_gets_the_rest_on_admission(gate):
    own, given, mebibytes = await admit_after(gate, "optimizer", 100)
    assert own == given and 5 < mebibytes < 14


@pytest.mark.parametrize("victim", ["tutor", "newcomer"])
async def test_a_death_during_a_lesson_only_starts_it_again(gate, victim):
    async with Cluster() as cluster:
        veterans = cluster.found(2, train, "paced", 3)
        await veterans[0].hear()
        newcomer = cluster.start(train, "paced", 3, GATE=gate.name)
        await newcomer.hear()
        (dead := veterans.pop(0) if victim == "tutor" else newcomer).signal()
        await dead.outcome()
        gate.close()
        if victim == "newcomer":
            newcomer = cluster.start(train, "paced", 3, GATE=gate.name)
        ends = await outcomes([*veterans, newcomer])
    assert len({end[:2] for end in ends}) == 1 and ends[-1][2] < 1.5


async def test_a_newcomer_whose_state_does_not_fit_never_enters():
    async with Cluster() as cluster:
        (veteran,) = cluster.found(1, train, "paced", 2)
        await veteran.hear()
        error = await cluster.start(misfit).outcome()
        steps = len(veteran.said)
        await cluster.until(lambda: veteran.ended or len(veteran.said) > steps + 5)
        assert "every rank must build the same state" in str(error) and not veteran.ended


def misfit():
    with aiocoll.elastic({"table": np.zeros(16 * MIB)}):
        pass


async def test_a_state_from_a_job_that_has_ended_does_not_found_the_next(gate):
    async with Cluster() as cluster:
        (veteran,) = cluster.found(1, train, "paced", 2)
        await veteran.hear()
        newcomer = cluster.start(found_if_alone, GATE=gate.name)
        await newcomer.hear()
        veteran.signal()
        await veteran.outcome()
        gate.close()
        assert "state is lost" in str(await newcomer.outcome())


def found_if_alone():
    model = torch.nn.Linear(1024, 1024)
    state = {"gate": Gate(), "table": np.zeros((16, MIB), np.uint8), "model": model}
    with aiocoll.elastic(state | {"optimizer": torch.optim.Adam(model.parameters())}, start_size=1):
        pass


def train_with_a_tutor_that_only_calls():
    def tend(_, world, pupils):
        if pupils and not called:
            called.append(
                world.runtime.thread.block_on(call_pupil(world.runtime, world.local.view.peers[0], pupils[0]))
            )
            say("called")

    Tutor.tend, called = tend, []
    with aiocoll.elastic({"table": np.zeros(16 * MIB, np.uint8)}, min_size=2) as job:
        for step in job.steps():
            with step as group:
                pass
            if step.committed and group.members[-1].id == 2:
                return "trained"


async def test_a_newcomer_that_is_needed_before_its_lesson_has_begun_does_not_wait_for_that():
    async with Cluster() as cluster:
        tutor, victim = cluster.found(2, train_with_a_tutor_that_only_calls)
        newcomer = cluster.start(train_with_a_tutor_that_only_calls)
        await tutor.hear()
        victim.signal()
        assert await outcomes([tutor, newcomer]) == ["trained"] * 2
