"""Drivers that use aiocoll through Ray's own interfaces. The argument names the one to run."""

import os
import signal
import sys

import numpy as np
import ray
import ray.experimental.collective
import ray.util.collective as collective
import torch
from launching import raises, until
from ray.util.collective.types import ReduceOp

import aiocoll.ray

aiocoll.ray.register()
SIZE = 2


def every_call(make, group):
    rank = collective.get_rank(group)

    def own():
        return make([[rank + 2.0, 5.0 - rank]] * 3)

    def check(array, row):
        assert array.tolist() == [row] * 3, (array, row)

    for op, row in {"SUM": [5, 9], "PRODUCT": [6, 20], "MIN": [2, 4], "MAX": [3, 5]}.items():
        collective.allreduce(x := own(), group, ReduceOp[op])
        check(x, row)
        collective.reduce(x := own(), 1, group, ReduceOp[op])
        check(x, row if rank == 1 else [2, 5])
    collective.broadcast(x := own(), 1, group)
    check(x, [3, 4])
    collective.allgather(gathered := [own(), own()], own(), group)
    check(gathered[0], [2, 5])
    check(gathered[1], [3, 4])
    collective.reducescatter(x := own(), parts := [own(), own() * 10], group, ReduceOp.MAX)
    check(x, [30, 50] if rank else [3, 5])
    check(parts[0], [rank + 2, 5 - rank])
    collective.reducescatter(x := make(0.0), [make(1.0), make(2.0)], group)
    assert x == 2 * (rank + 1)
    collective.allgather(gathered := [make(0.0), make(0.0)], x, group)
    assert gathered == [2, 4]
    (collective.recv if rank else collective.send)(x := own(), 1 - rank, group)
    check(x, [2, 5])
    collective.barrier(group)


@ray.remote(num_cpus=0, max_restarts=1)
class Rank:
    def __init__(self):
        aiocoll.ray.register()

    async def call(self, function, *arguments):
        """On the actor's loop."""
        return function(*arguments)


def collectives():
    actors = [Rank.remote() for _ in range(SIZE)]

    def on_all(function):
        return [actor.call.remote(function, rank) for rank, actor in enumerate(actors)]

    def start(rank):
        collective.init_collective_group(SIZE, rank, "aiocoll")

    def add(_, group="default"):
        collective.allreduce(x := np.ones(2), group)
        return x[0]

    ray.get(on_all(start))
    for make in np.array, torch.tensor, lambda values: torch.tensor(values, requires_grad=True):
        ray.get(on_all(lambda _, make=make: every_call(make, "default")))

    collective.create_collective_group(actors, SIZE, [1, 0], "aiocoll", "Declared")
    made = ray.experimental.collective.create_collective_group(actors, "aiocoll", "declared")
    assert ray.get(on_all(lambda rank: add(rank, "Declared") + add(rank, "declared"))) == [4, 4]
    ray.get(on_all(lambda _: collective.destroy_collective_group("Declared")))

    wrong = actors[0].call.remote(lambda: collective.allgather([np.ones(2), np.ones(1)], np.ones(2)))
    assert "tensor_list[1] is float64 of shape (1,)" in str(raises(ValueError, wrong))
    for ref in on_all(lambda rank: collective.allreduce(np.ones(rank + 1), made.name)):
        raises(aiocoll.MismatchError, ref)

    waiting = actors[0].call.remote(add, 0)
    ray.kill(actors[1], no_restart=False)
    assert raises(aiocoll.PeerLostError, waiting).ranks == [1]
    ray.get(actors[0].call.remote(collective.destroy_collective_group))
    ray.get(actors[1].call.options(max_task_retries=-1).remote(os.getpid))
    ray.get(actors[0].call.remote(lambda: aiocoll.ray.register(op_timeout=3)))
    ray.get(on_all(start))
    assert raises(aiocoll.OpTimeoutError, actors[0].call.remote(add, 0)).missing == [1]


@ray.remote(num_cpus=0, max_restarts=1, max_task_retries=1)
class Holder:
    def __init__(self):
        aiocoll.ray.register()

    @ray.method(tensor_transport="aiocoll")
    def make(self, value):
        return sample(value)

    @ray.method(tensor_transport="aiocoll")
    def give(self, function):
        return function()

    def put(self):
        return ray.put(torch.arange(3), _tensor_transport="aiocoll")

    def take(self, made):
        return total(made)

    def pid(self):
        return os.getpid()


def sample(value):
    large = torch.full((1000, 1000), value)
    return {"large": large, "strided": torch.arange(6).view(2, 3).T, "half": torch.ones(2).bfloat16(), "n": value}


def total(made):
    assert made["strided"].tolist() == [[0, 3], [1, 4], [2, 5]] and made["half"].dtype == torch.bfloat16
    return made["large"].mean().item() + made["n"]


def ready(ref):
    ray.wait([ref], fetch_local=False)
    return ref


def transfers():
    source, receiver = Holder.remote(), Holder.remote()
    source_pid, receiver_pid = ray.get([source.pid.remote(), receiver.pid.remote()])
    assert ray.get(receiver.take.remote(source.make.remote(1.0))) == 2
    assert total(ray.get(source.make.remote(2.0))) == 4
    assert ray.get(source.give.remote(lambda: "no tensor")) == "no tensor"
    ray.experimental.set_target_for_ref(ref := ray.get(source.put.remote()), [buffer := torch.zeros(3, dtype=int)])
    assert ray.get(ref).tolist() == [0, 1, 2] == buffer.tolist()
    sparse = source.give.remote(lambda: torch.eye(2).to_sparse())
    assert "sparse" in str(raises(Exception, receiver.take.remote(sparse)))

    # Ray aborts a transfer from a frozen source. The receiver's thread for transfers is then free for the next.
    ref = ready(source.make.remote(3.0))
    os.kill(source_pid, signal.SIGSTOP)
    error = raises(Exception, receiver.take.remote(ref))
    thread = receiver.__ray_call__.options(concurrency_group="_ray_system")
    stored = ray.get(thread.remote(lambda _, id: outcome(id), ref.hex()))
    assert "Ray has aborted the transfer" in f"{error} {stored}", (error, stored)
    raises(ray.exceptions.GetTimeoutError, ref, timeout=0.5)
    os.kill(source_pid, signal.SIGCONT)
    assert ray.get(receiver.take.remote(source.make.remote(4.0))) == 8
    assert ray.get([source.pid.remote(), receiver.pid.remote()]) == [source_pid, receiver_pid]

    # The source dies before it has answered.
    ref = ready(source.make.remote(5.0))
    os.kill(source_pid, signal.SIGSTOP)
    taking = receiver.take.remote(ref)
    os.kill(source_pid, signal.SIGKILL)
    assert "cannot be fetched from actor" in str(raises(Exception, taking))
    until(lambda: ray.get(source.pid.remote()) != source_pid)
    assert ray.get(receiver.take.remote(source.make.remote(6.0))) == 12
    assert ray.get(receiver.pid.remote()) == receiver_pid

    # So does the receiver, for which Ray would kill the source of a transport that cannot abort.
    source_pid, ref = ray.get(source.pid.remote()), ready(source.make.remote(7.0))
    os.kill(receiver_pid, signal.SIGSTOP)
    taking = receiver.take.remote(ref)
    ray.kill(receiver)
    os.kill(receiver_pid, signal.SIGKILL)
    raises(ray.exceptions.RayActorError, taking)
    assert ray.get(Holder.remote().take.remote(ref)) == 14
    assert ray.get(source.pid.remote()) == source_pid

    # A driver that connects again is another Ray job, with another store.
    ray.shutdown()
    connect()
    assert ray.get(Holder.remote().take.remote(ray.put(sample(8.0), _tensor_transport="aiocoll"))) == 16


def outcome(id):
    """Return the error that Ray has stored for a transfer, unless the task that needed the object has taken it."""
    store = ray._private.worker.global_worker.rdt_manager.rdt_store
    try:
        return repr(store.wait_and_pop_object(id, timeout=0))
    except aiocoll.Error as error:
        return str(error)
    except TimeoutError:
        return None


def connect():
    here = {"PYTHONPATH": os.path.dirname(__file__), "RAY_rdt_fetch_fail_timeout_milliseconds": "8000"}
    ray.init(runtime_env={"env_vars": here})


if __name__ == "__main__":
    connect()
    globals()[sys.argv[1]]()
