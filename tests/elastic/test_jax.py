"""JAX's trees in a job's state. Adam under random faults is in training_chaos.py."""

import dataclasses
import os
import signal
from typing import Any

import pytest
from elastic.forked import founder, run, run_with_replacement

import aiocoll

optax = pytest.importorskip("optax")
import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Training:
    params: Any
    moments: Any
    steps: int
    optimizer: Any = dataclasses.field(metadata={"static": True})


def train(folder, steps, size):
    optimizer = optax.adamw(0.1)
    params = {"w": jnp.full(3, founder() or 0, jnp.bfloat16), "b": jnp.zeros(())}
    state = {"training": Training(params, optimizer.init(params), 0, optimizer)}
    with aiocoll.elastic(state, checkpoint=folder, min_size=size) as job:
        for step in job.steps(steps):
            with step as group:
                now = state["training"]
                now.steps += 1  # which a failed step undoes
                if step.number == 2 and founder() == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                gradients = group.all_reduce(jax.tree.map(lambda each: each + 1, now.params), "max")
                moments = group.broadcast(now.moments)
            if step.committed:
                updates, moments = now.optimizer.update(gradients, moments, now.params)
                state["training"] = Training(optax.apply_updates(now.params, updates), moments, now.steps, optimizer)
    return repr(jax.tree.leaves(state)), type(state["training"].moments[0]).__name__, state["training"].steps


async def test_a_tree_of_any_nodes_reaches_a_newcomer_and_a_resumed_job(tmp_path):
    (expected,) = await run(train, None, 6, 1, size=1)
    assert expected[1:] == ("ScaleByAdamState", 6)
    first, second, newcomer = await run_with_replacement(train, tmp_path, 4, 3)
    assert first == second == newcomer
    assert await run(train, tmp_path, 6, 1, size=2) == [expected] * 2


def change_a_static_field(folder):
    with aiocoll.elastic(state := {"training": Training(jnp.zeros(1), None, 0, 0.1)}, checkpoint=folder) as job:
        state["training"] = Training(jnp.zeros(1), None, 0, 0.05)
        job.save()


async def test_a_static_field_that_changes_is_not_lost_in_silence(tmp_path):
    assert "static fields have changed" in str(*await run(change_a_static_field, tmp_path, size=1))
