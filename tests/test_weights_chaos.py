import random
import signal

import pytest
from control_support import is_stopped, until
from weights_chaos import FAULTS, Fleet, chaos


async def test_no_subscriber_holds_a_mixture_under_seeded_faults():
    survived, updates = await chaos(faults=len(FAULTS), seed=1)
    assert survived.keys() == set(FAULTS) and updates


@pytest.fixture
async def chain_of(port):
    """`await chain_of(count)` gives a trainer with so many subscribers, in their order. Nobody is ever left out."""
    fleet = Fleet(port, 3600, random.Random(0))

    async def start(count):
        await fleet.start_store()
        await fleet.start_trainer(1)
        for _ in range(count):
            await fleet.start_subscriber(0, 1)
            await fleet.all_advance()
        return fleet

    yield start
    await fleet.stop()


async def test_followers_go_round_frozen_relays_long_before_those_are_left_out(chain_of):
    fleet = await chain_of(4)
    for frozen in fleet.subscribers[1:2], fleet.subscribers[:3]:
        for process in frozen:
            process.send_signal(signal.SIGSTOP)
            await is_stopped(process.pid)
        await fleet.all_advance(but=frozen)
        for process in frozen:
            process.send_signal(signal.SIGCONT)
        await fleet.all_advance()


async def test_a_relay_that_was_frozen_catches_up_from_its_followers_once_the_trainer_has_gone(chain_of):
    fleet = await chain_of(2)
    first, second = fleet.subscribers
    first.send_signal(signal.SIGSTOP)
    await is_stopped(first.pid)
    for _ in range(5):  # more than can be on their way to the first
        await fleet.all_advance(but=[first])
    await fleet.kill_trainer()
    first.send_signal(signal.SIGCONT)
    await until(lambda: fleet.applied[first] == fleet.applied[second])
