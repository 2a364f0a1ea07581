"""JAX and optax's Adam as an elastic job: aiocoll run -n 3 --max-restarts 1 examples/jax_elastic.py"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import aiocoll

SAMPLES, BATCH, STEPS = 1200, 48, 500

inputs = np.random.default_rng(0).normal(size=(SAMPLES, 16)).astype(np.float32)
targets, optimizer = np.sin(inputs[:, 0]), optax.adam(0.01)


def summed_loss(params, x, y):
    """A sum and not a mean, so that shares of any size add up to the batch's."""
    return jnp.square(jnp.tanh(x @ params["hidden"]) @ params["output"] - y).sum()


@jax.jit
def updated(params, moments, gradients):
    updates, moments = optimizer.update(jax.tree.map(lambda each: each / BATCH, gradients), moments)
    return optax.apply_updates(params, updates), moments


gradients_of = jax.jit(jax.grad(summed_loss))
first = {"hidden": jax.random.normal(jax.random.key(0), (16, 64)) / 4, "output": jnp.zeros(64)}
state = {"params": first, "moments": optimizer.init(first)}

with aiocoll.elastic(state) as job:
    for step in job.steps(STEPS):
        with step as group:
            mine = step.share(np.random.default_rng(step.number).choice(SAMPLES, BATCH, replace=False))
            gradients = group.all_reduce(gradients_of(state["params"], inputs[mine], targets[mine]))
        if step.committed:  # JAX's arrays never change, so the new ones must go into the state
            state["params"], state["moments"] = updated(state["params"], state["moments"], gradients)
print(f"loss: {summed_loss(state['params'], inputs, targets) / SAMPLES:.5f}")
