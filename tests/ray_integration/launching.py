"""Drivers in which Ray is the launcher. The argument names the one to run."""

import asyncio
import concurrent.futures
import contextlib
import os
import signal
import sys
import tempfile
import time

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import aiocoll
from aiocoll._net.credentials import find_credentials
from aiocoll._store.client import connect_client


def store():
    return ray.get_actor(f"store-{ray.get_runtime_context().namespace}", "aiocoll")


def stores():
    return {each["name"] for each in ray.util.list_named_actors(all_namespaces=True) if each["namespace"] == "aiocoll"}


def kill_store():
    ray.kill(store())
    until(lambda: not has_store())


def has_store():
    return f"store-{ray.get_runtime_context().namespace}" in stores()


def raises(kind, ref, **options):
    try:
        ray.get(ref, **options)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


def until(condition):
    while not condition():
        time.sleep(0.05)


async def until_one_waits():
    host, port, _ = await store().locate.remote(ray.get_runtime_context().get_job_id())
    client = await connect_client(host, port, find_credentials(await store().token.remote()), None)
    while not any(applicants for _, _, applicants, _ in await client.ask(["jobs"], b"", 10)):
        await asyncio.sleep(0.05)
    await client.close()


@ray.remote(num_cpus=0)
class Board:
    """Tells the driver the size of the job, and tells the job when to stop."""

    size, is_stopped = 0, False

    def report(self, size):
        self.size = size
        return self.is_stopped

    def stop(self):
        self.is_stopped = True

    def read(self):
        return self.size


def until_size(board, size):
    until(lambda: ray.get(board.read.remote()) == size)


def count(amount, steps=None, board=None, **options):
    """Add `amount` in each step, and return the sum for each step."""
    state = {"sum": 0}
    with aiocoll.elastic(state, timeout=100, **options) as job:
        for step in job.steps(steps):
            with step as group:
                part = group.all_reduce(sum(step.share([amount] * 6)))
                stops = group.all_reduce(bool(board and ray.get(board.report.remote(group.size))))
                time.sleep(0.01)
            if step.committed:
                state["sum"] += part // 6
                if stops:
                    break
    return state["sum"] / job.step


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
class Counter:
    def count(self, *arguments, **options):
        return count(*arguments, **options)

    def count_in_thread(self, *arguments, **options):
        with concurrent.futures.ThreadPoolExecutor() as threads:
            return threads.submit(count, *arguments, **options).result()

    @ray.method(retry_exceptions=[aiocoll.PeerLostError])
    def count_and_retry(self, *arguments, **options):
        return count(*arguments, **options)

    def pid(self):
        return os.getpid()

    def finish_slowly(self, board):
        with aiocoll.elastic({}, start_size=1):
            board.report.remote(1)
            asyncio.run(until_one_waits())

    def count_unless_killed(self, amount, mark, name):
        """The first call with a mark dies once it has entered."""
        if mark and not os.path.exists(mark):
            with aiocoll.elastic({"sum": 0}, start_size=2, job=name) as job:
                for step in job.steps():
                    with step:
                        os.mkdir(mark)
                        os._exit(1)
        with contextlib.suppress(aiocoll.JobFinishedError):
            return count(amount, 5, start_size=2, job=name)

    def add_to_own_state(self, is_late):
        self.state = getattr(self, "state", {"sum": 0})
        if is_late:
            asyncio.run(until_one_waits())
        with aiocoll.elastic(self.state, start_size=2) as job:
            for step in job.steps(5):
                with step:
                    pass
                self.state["sum"] += step.committed
        return self.state["sum"]

    def count_and_die(self, *arguments, **options):
        count(*arguments, **options)
        os._exit(1)


@ray.remote(num_cpus=0)
class Rank:
    async def add(self, rank, variables=None, **options):
        os.environ.update(variables or {})
        async with aiocoll.init(rank=rank, world_size=2, **options) as group:
            return await group.all_reduce(rank + 1)

    async def add_by_variables(self, variables):
        os.environ.update(variables)
        async with aiocoll.init() as group:
            return await group.all_reduce(group.rank + 1)


@ray.remote(num_cpus=0)
def add(rank, **options):
    with aiocoll.init(rank=rank, world_size=2, **options) as group:
        return group.all_reduce(rank + 1)


def init_needs_only_ranks():
    first, second = Rank.remote(), Rank.remote()
    for _ in range(2):
        assert ray.get([first.add.remote(0), second.add.remote(1)]) == [3, 3]
    task = add.remote(1)
    with aiocoll.init(rank=0, world_size=2) as group:
        assert group.all_reduce(1) == 3 == ray.get(task)
    assert "does not number" in str(raises(ValueError, add.remote(None)))
    assert raises(aiocoll.InitTimeoutError, first.add.remote(0, timeout=1)).missing == [1]
    raises(aiocoll.AuthError, first.add.remote(0, token="another"))

    slurm = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_NODELIST": "nowhere"}
    assert ray.get([first.add.remote(0, slurm), second.add.remote(1, slurm)]) == [3, 3]

    os.environ.update(slurm, SLURM_NTASKS="1")  # a driver that is the only rank of its launcher
    with aiocoll.init() as group:
        assert group.size == 1

    # As under Ray Train.
    kill_store()
    given = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29555", "WORLD_SIZE": "2"}
    sums = [each.add_by_variables.remote({**given, "RANK": str(rank)}) for rank, each in enumerate([first, second])]
    assert ray.get(sums) == [3, 3] and not has_store()
    assert ray.get([first.add.remote(0, init_method="ray://"), add.remote(1)]) == [3, 3]


def the_store_takes_the_first_token_and_outlives_its_starters_placement_group():
    bundles = ray.util.placement_group([{"CPU": 1}])
    inside = PlacementGroupSchedulingStrategy(bundles, placement_group_capture_child_tasks=True)
    tasks = [add.options(scheduling_strategy=inside).remote(rank, token="given") for rank in range(2)]
    assert ray.get(tasks) == [3, 3]
    ray.util.remove_placement_group(bundles)
    assert ray.get([add.remote(0, token="given"), add.remote(1)]) == [3, 3]
    assert ray.get(store().__ray_call__.remote(lambda _: ray.util.get_current_placement_group())) is None


def runs_follow_each_other():
    old = [Counter.remote() for _ in range(2)]
    queued = [each.count.remote(amount, 5, start_size=2) for amount in (1, 2) for each in old]
    assert ray.get(queued) == [1, 1, 2, 2]
    new = [Counter.remote() for _ in range(2)]
    assert ray.get([each.count.remote(3, 5, start_size=2) for each in (old[0], new[0])]) == [3, 3]
    assert ray.get([each.count_in_thread.remote(4, 5, start_size=2) for each in old]) == [4, 4]
    task = new[1].count.remote(5, 5, start_size=2)
    assert count(5, 5, start_size=2) == 5 == ray.get(task)


def a_restarted_actor_mixes_no_runs_and_erases_no_state():
    for names in (None, None), ("one", "three"):
        first, second = Counter.remote(), Counter.remote()
        with tempfile.TemporaryDirectory() as folder:
            calls = [
                each.count_unless_killed.remote(amount, f"{folder}/died" * ((amount, each) == (1, first)), name)
                for amount, name in zip((1, 3), names, strict=True)
                for each in (first, second)
            ]
            assert ray.get(calls) in ([None, 1, 3, 3], [1, 1, 3, 3])

    assert ray.get([each.add_to_own_state.remote(False) for each in (first, second)]) == [5, 5]
    pid = ray.get(first.pid.remote())
    ray.kill(first, no_restart=False)
    until(lambda: ray.get(first.pid.remote()) != pid)
    assert ray.get([first.add_to_own_state.remote(False), second.add_to_own_state.remote(True)]) == [10, 10]


def latecomers_start_no_second_job():
    """With a `start_size` of 1, each of them could."""
    counter = Counter.remote()
    raises(aiocoll.JobFinishedError, counter.count_and_die.remote(1, 5, start_size=1))
    assert ray.get(counter.count.remote(2, 5, start_size=1)) == 2

    # One that already waits at the store as the job finishes.
    board = Board.remote()
    finishing = counter.finish_slowly.remote(board)
    until_size(board, 1)
    raises(aiocoll.JobFinishedError, ray.remote(num_cpus=0)(count).remote(1, 5, start_size=1))
    ray.get(finishing)

    # The second waits for the first's processors, as for an autoscaler. A third waits until the store has restarted.
    whole = ray.remote(num_cpus=ray.cluster_resources()["CPU"])(count)
    tasks = [whole.remote(3, 5, start_size=1) for _ in range(2)]
    gate = Board.remote()
    later = ray.remote(num_cpus=0)(count).remote(wait_for_stop.remote(gate), 5, start_size=1)
    (first,), (second,) = ray.wait(tasks)
    assert ray.get(first) == 3
    raises(aiocoll.JobFinishedError, second)
    restart_store()
    gate.stop.remote()
    raises(aiocoll.JobFinishedError, later)


@ray.remote(num_cpus=0)
def wait_for_stop(board):
    until(lambda: ray.get(board.report.remote(0)))
    return 3


def restart_store():
    def pid():
        return ray.get(store().__ray_call__.remote(lambda _: os.getpid()))

    os.kill(before := pid(), signal.SIGKILL)
    until(lambda: pid() != before)


def a_job_outlives_its_actors_and_its_store():
    homeless = Counter.options(runtime_env={"env_vars": {"XDG_CONFIG_HOME": os.devnull}})  # and so is their store
    board, counters = Board.remote(), [homeless.remote() for _ in range(3)]
    results = [each.count.remote(7, board=board, start_size=2) for each in counters[:2]]
    until_size(board, 2)
    restart_store()
    results.append(counters[2].count.remote(7, board=board, start_size=2))
    until_size(board, 3)
    for each in counters[:2]:  # one of them has started the store
        ray.kill(each)
    until_size(board, 1)
    kill_store()
    counters.append(Counter.remote())
    results.append(counters[3].count.remote(7, board=board, start_size=1))
    until_size(board, 2)
    board.stop.remote()
    assert ray.get(results[2:]) == [7, 7]


def a_job_whose_tasks_all_die_resumes():
    @ray.remote(num_cpus=0)
    def train(folder):
        state = {"sum": 0}
        with aiocoll.elastic(state, start_size=2, checkpoint=folder, checkpoint_every=4) as job:
            first = job.step
            for step in job.steps(10):
                if step.number == 6 and not first:
                    os._exit(1)
                with step as group:
                    part = group.all_reduce(sum(step.share([step.number] * 6)))
                if step.committed:
                    state["sum"] += part // 6
        return first, state["sum"]

    with tempfile.TemporaryDirectory() as folder:
        for first, total in ray.get([train.remote(folder) for _ in range(2)]):
            assert 4 <= first <= 6 and total == 45


def an_actor_that_was_left_out_comes_back_by_a_retry():
    board, counters = Board.remote(), [Counter.remote() for _ in range(2)]
    pid = ray.get(counters[0].pid.remote())
    results = [each.count_and_retry.remote(7, board=board, start_size=2, peer_timeout=2) for each in counters]
    until_size(board, 2)
    os.kill(pid, signal.SIGSTOP)
    until_size(board, 1)
    os.kill(pid, signal.SIGCONT)
    until_size(board, 2)
    board.stop.remote()
    assert ray.get(results) == [7, 7] and ray.get(counters[0].pid.remote()) == pid


def cancelling_ends_a_wait_or_a_part():
    board, task = Board.remote(), ray.remote(num_cpus=0)(count)
    results = [task.remote(1, board=board, start_size=2) for _ in range(2)]
    until_size(board, 2)
    ray.cancel(results[0])
    raises(ray.exceptions.TaskCancelledError, results[0])
    until_size(board, 1)
    board.stop.remote()
    assert ray.get(results[1]) == 1

    actor = Rank.remote()
    for start in add.remote, actor.add.remote:
        waiting = start(0, timeout=None)
        asyncio.run(until_one_waits())
        ray.cancel(waiting)
        raises(ray.exceptions.TaskCancelledError, waiting)


def stay_in_pools():
    """Say who is in an unnamed pool and a named one, once two are in the named one."""

    async def main():
        async with aiocoll.pool(role="driver") as own, aiocoll.pool(role="driver", job="shared") as shared:
            print("entered")
            await shared.wait_for("driver", 2)
            await asyncio.to_thread(sys.stdin.readline)
            print("members:", len(own.members()), len(shared.members()))
            await asyncio.to_thread(sys.stdin.readline)

    asyncio.run(main())


def until_no_store_is_left():
    """Of other Ray jobs. Its own stays."""
    assert ray.get([add.remote(rank) for rank in range(2)]) == [3, 3]
    until(lambda: stores() == {"store-last"})


if __name__ == "__main__":
    ray.init(namespace=os.environ.get("NAMESPACE"))
    globals()[sys.argv[1]]()
