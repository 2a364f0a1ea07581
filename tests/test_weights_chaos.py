import random
import signal

from control_support import is_stopped, until
from weights_chaos import FAULTS, Fleet, chaos


async def test_no_subscriber_holds_a_mixture_under_seeded_faults():
    survived, updates = await chaos(faults=len(FAULTS), seed=1)
    assert survived.keys() == set(FAULTS) and updates


async def test_followers_go_round_frozen_relays_long_before_those_are_left_out(port):
    fleet = Fleet(port, 3600, random.Random(0))
    try:
        await fleet.start_store()
        await fleet.start_trainer(1)
        for _ in range(4):
            await fleet.start_subscriber(0, 1)
            await fleet.all_advance()
        for frozen in fleet.subscribers[1:2], fleet.subscribers[:3]:
            for process in frozen:
                process.send_signal(signal.SIGSTOP)
                await is_stopped(process.pid)
            await fleet.all_advance(but=frozen)
            for process in frozen:
                process.send_signal(signal.SIGCONT)
            await fleet.all_advance()
    finally:
        await fleet.stop()


async def test_a_relay_that_was_frozen_catches_up_from_its_followers_once_the_trainer_has_gone(port):
    fleet = Fleet(port, 3600, random.Random(0))
    try:
        await fleet.start_store()
        await fleet.start_trainer(1)
        for _ in range(2):
            await fleet.start_subscriber(0, 1)
            await fleet.all_advance()
        first, second = fleet.subscribers
        first.send_signal(signal.SIGSTOP)
        await is_stopped(first.pid)
        for _ in range(5):  # more than can be on their way to the first
            await fleet.all_advance(but=[first])
        await fleet.kill_trainer()
        first.send_signal(signal.SIGCONT)
        await until(lambda: fleet.applied[first] == fleet.applied[second])
    finally:
        await fleet.stop()
