"""Which run a task belongs to, in orders that a real cluster seldom gives."""

from aiocoll._rendezvous.ray.runs import Runs


def after_two_runs():
    runs = Runs()
    for run, now in (0, 10), (0, 11), (1, 20), (0, 21):  # every rank reports its run's end, some of them late
        runs.finish(run, now)
    return runs


def test_a_task_is_for_the_run_that_had_not_finished_when_it_was_submitted():
    runs = after_two_runs()
    assert [runs.assign(f"at {time}", 0, time) for time in (5, 10.5, 15, 20.5)] == [0, 1, 1, 2]


def test_a_retry_keeps_its_run_though_its_actor_has_forgotten_the_earlier_ones():
    runs = after_two_runs()
    assert runs.assign("queued", 2, 5) == 2
    assert not runs.needs_time("queued", 0) and runs.assign("queued", 0, 5) == 2


def test_a_retry_keeps_its_run_though_its_actor_has_been_through_a_later_one():
    runs = after_two_runs()
    assert runs.assign("retried", 0, 5) == 0 == runs.assign("retried", 2, 5)
