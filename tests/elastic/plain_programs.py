"""Training programs with no `async`, each made from a seed: on DDP, on sharded replicas, and on JAX.

Like those of programs.py, each has a plain loop in one process whose result it must have.
"""

import contextlib
import dataclasses
import logging
import os
import random
import signal
import time
import warnings

import numpy as np
import torch
import torch.distributed as dist
from elastic.forked import enter_replica, founder, say
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import aiocoll
import aiocoll.torch

PACE = 0.004  # stands for work
STEPS = 36  # at least


@dataclasses.dataclass(frozen=True)
class PlainRecipe:
    form: str  # "ddp", "hsdp", "tensor parallel" or "optax"
    width: int
    samples: int
    batch: int
    drop_last: bool
    workers: int
    averaging: str
    ddp_options: tuple[str, ...]
    accumulation: str
    skips_empty: bool
    optimizer: str
    clips: bool
    zeroes_first: bool
    loop_for_each_epoch: bool
    replica_backend: str
    background: bool  # newcomers take the state there, as they otherwise do only a large one
    saves: bool

    @classmethod
    def of(cls, form, seed):
        pick = random.Random(seed).choice
        samples, batch = pick([(37, 12), (25, 12), (24, 8), (9, 2)])
        recipe = cls(
            form=form,
            width=pick([6, 97]),
            samples=samples,
            batch=batch,
            drop_last=pick([False, False, True]),
            workers=pick([0, 0, 2]),
            averaging=pick(["torch", "torch", "torch's hook", "aiocoll"]),
            ddp_options=pick([(), (), ("gradient_as_bucket_view",), ("find_unused_parameters",), ("static_graph",)]),
            accumulation=pick(["none", "none", "across steps", "in no_sync"]),
            skips_empty=pick([False, True]),
            optimizer=pick(["sgd", "adam"]),
            clips=pick([False, True]),
            zeroes_first=pick([False, True]),
            loop_for_each_epoch=pick([False, False, True]),
            replica_backend=pick(["gloo", "aiocoll"]),
            background=pick([False, True]),
            saves=pick([False, True]),
        )
        refuses_no_sync = form != "ddp" or "static_graph" in recipe.ddp_options
        skips_empty = recipe.skips_empty and form == "ddp"
        return dataclasses.replace(
            recipe,
            samples=samples + (skips_empty and samples % batch == 1),  # or one death could take all that ran a step
            accumulation="none" if refuses_no_sync and "no_sync" in recipe.accumulation else recipe.accumulation,
            skips_empty=skips_empty,
        )

    depends_on_ranks = False

    @property
    def shards(self):
        return 2 if self.form in ("hsdp", "tensor parallel") else None

    @property
    def per_epoch(self):
        return self.samples // self.batch if self.drop_last else -(-self.samples // self.batch)

    @property
    def epochs(self):
        return -(-STEPS // self.per_epoch)

    def data(self):
        x = np.random.default_rng(0).normal(size=(self.samples, 4))
        return x, np.sin(x.sum(1, keepdims=True))

    def options(self, folder):
        logging.disable(logging.ERROR)
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")  # an epoch may end as gradients accumulate
        if self.background:
            aiocoll._elastic.tutor.LEAST_BYTES = 0
        return {"checkpoint": folder, "checkpoint_every": 4} if self.saves else {}


class Flatten(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)  # which refuses an empty batch


class Trainer:
    """The parts of a torch program that know nothing of ranks."""

    def __init__(self, recipe, seed, mesh=None):
        torch.manual_seed(seed)
        self.recipe, width = recipe, recipe.width + (recipe.form == "tensor parallel") * (recipe.width % 2)
        first = Flatten() if recipe.form == "ddp" and recipe.averaging != "aiocoll" else nn.Identity()
        layers = first, nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        model = self.model = nn.Sequential(*layers).double()
        if mesh and recipe.form == "hsdp":
            self.sharded = [fully_shard(each, mesh=mesh) for each in (model[3], model)]
        elif mesh:
            parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
        if recipe.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(model.parameters(), 0.002, momentum=0.8)
        else:
            self.optimizer = torch.optim.AdamW(model.parameters(), 0.002)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.state = {"model": model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.state["uses"] = np.zeros((recipe.epochs, recipe.samples))
        self.dataset = torch.utils.data.TensorDataset(torch.arange(recipe.samples), *map(torch.tensor, recipe.data()))

    def applies(self, step):
        return self.recipe.accumulation == "none" or step % 3 == 2

    def begin(self, step):
        if self.recipe.zeroes_first and self.applies(step - 1):
            self.optimizer.zero_grad()

    def clip(self, step):
        if self.recipe.clips and self.applies(step) and self.recipe.form != "tensor parallel":
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)

    def apply(self, step, epoch, uses, ends_epoch):
        self.state["uses"][epoch] += uses
        if self.applies(step):
            self.optimizer.step()
            if not self.recipe.zeroes_first:
                self.optimizer.zero_grad()
        if ends_epoch:
            self.scheduler.step()

    def result(self):
        uses = self.state["uses"]
        assert (
            uses.max() == 1
            and (uses.sum(1) == min(self.recipe.samples, self.recipe.per_epoch * self.recipe.batch)).all()
        )
        whole = [
            each.full_tensor() if hasattr(each, "full_tensor") else each for each in self.model.state_dict().values()
        ]
        return np.concatenate([uses.ravel(), *(each.numpy().ravel() for each in whole)])


def train_alone(recipe):
    if recipe.form == "optax":
        return train_with_optax(recipe, None)
    trainer, step = Trainer(recipe, seed=0), 0
    order = torch.utils.data.DistributedSampler(trainer.dataset, 1, 0, seed=5)
    loader = torch.utils.data.DataLoader(trainer.dataset, recipe.batch, sampler=order, drop_last=recipe.drop_last)
    for epoch in range(recipe.epochs):
        order.set_epoch(epoch)
        for number, (indices, x, y) in enumerate(loader, 1):
            trainer.begin(step)
            (trainer.model(x) - y).square().mean().backward()
            trainer.clip(step)
            trainer.apply(step, epoch, np.bincount(indices, minlength=recipe.samples), number == len(loader))
            step += 1
    return trainer.result()


def train(recipe, folder):
    """A rank. Its result is None if it has left."""
    return (train_with_optax if recipe.form == "optax" else train_with_torch)(recipe, folder)


def train_with_torch(recipe, folder):
    options, mesh = recipe.options(folder), None
    if recipe.shards:
        options |= {"init_method": enter_replica(recipe.replica_backend), "start_size": 2}
        mesh = options["replica"] = dist.init_device_mesh("cpu", (recipe.shards,))
    trainer = Trainer(recipe, 0 if mesh else random.getrandbits(30) if founder() is None else founder(), mesh)
    with aiocoll.elastic(trainer.state, **options) as job:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        model, no_sync, wait = parallelize(trainer, job)
        for epochs in range(1 if recipe.loop_for_each_epoch else recipe.epochs, recipe.epochs + 1):
            loading = {"seed": 5, "drop_last": recipe.drop_last, "num_workers": recipe.workers, "epochs": epochs}
            for step, (indices, x, y) in aiocoll.torch.batches(job, trainer.dataset, recipe.batch, True, **loading):
                trainer.begin(step.number)
                with step as group:
                    time.sleep(PACE)
                    uses = group.all_reduce(np.bincount(indices, minlength=recipe.samples))
                    if recipe.form == "hsdp":
                        dist.all_reduce(torch.from_numpy(uses))
                    syncs = trainer.applies(step.number) or "no_sync" not in recipe.accumulation
                    if len(x) or not recipe.skips_empty:
                        with contextlib.nullcontext() if syncs else no_sync():
                            (model(x) - y).square().mean().backward()
                        if syncs:
                            wait()
                    if mesh:  # a call within the replica, after those between replicas
                        trainer.clip(step.number)
                    time.sleep(PACE)
                if step.committed:
                    if not mesh:
                        trainer.clip(step.number)
                    trainer.apply(step.number, step.epoch, uses, step.ends_epoch)
                say((step.number, step.committed, {member.pid for member in group.members}))
    return None if job.left else trainer.result()


def parallelize(trainer, job):
    """The model to call, its `no_sync`, and what to call after `backward()`."""
    recipe, model = trainer.recipe, trainer.model
    if recipe.form == "hsdp" and recipe.averaging == "torch's hook":
        replicas = aiocoll.torch.process_group(job)
        for each in trainer.sharded:
            each.set_all_reduce_hook(lambda x: dist.all_reduce(x, dist.ReduceOp.AVG, replicas))
        return model, None, lambda: None
    if recipe.shards or recipe.averaging == "aiocoll":
        gradients = aiocoll.torch.average_gradients(job, model, bucket_bytes=1000)
        return model, gradients.no_sync, gradients.wait
    options = dict.fromkeys(recipe.ddp_options, True)
    ddp = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job), bucket_cap_mb=0.001, **options)
    if recipe.averaging == "torch's hook":
        ddp.register_comm_hook(None, allreduce_hook)
    return ddp, ddp.no_sync, lambda: None


def train_with_optax(recipe, folder):
    """With no folder it is the one process."""
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", True)
    seed = 0 if folder is None else os.getpid() if founder() is None else founder()
    first, second = np.random.default_rng(seed).normal(size=(2, 4, recipe.width))
    params = {"layers": [jnp.array(first), jnp.array(second[0] / recipe.width)], "bias": jnp.zeros(())}
    optimizer = optax.chain(
        optax.clip(0.3 if recipe.clips else 9), optax.adam(optax.cosine_decay_schedule(0.01, STEPS))
    )
    state, (x, y) = {"params": params, "optimizer": optimizer.init(params), "key": jax.random.key(seed)}, recipe.data()
    state["uses"] = jnp.zeros(recipe.samples)

    @jax.jit
    @jax.grad
    def gradients_of(params, weights):
        errors = jnp.tanh(x @ params["layers"][0]) @ params["layers"][1] + params["bias"] - y[:, 0]
        return weights @ errors**2

    @jax.jit
    def updated(state, gradients, uses):
        updates, moments = optimizer.update(gradients, state["optimizer"])
        params, key = optax.apply_updates(state["params"], updates), jax.random.split(state["key"])[0]
        return {"params": params, "optimizer": moments, "key": key, "uses": state["uses"] + uses}

    def batch_of(step):
        epoch, index = divmod(step, recipe.per_epoch)
        return np.random.default_rng(epoch).permutation(recipe.samples)[index * recipe.batch :][: recipe.batch]

    def work(batch, mine):
        uses = jnp.array(np.bincount(mine, minlength=recipe.samples).astype(float))
        return gradients_of(state["params"], uses / len(batch)), uses

    steps = recipe.epochs * recipe.per_epoch
    updated(state, *work(batch_of(0), batch_of(0)))  # so that the others do not wait while it compiles
    if folder is None:
        for number in range(steps):
            state.update(updated(state, *work(batch_of(number), batch_of(number))))
    else:
        with aiocoll.elastic(state, **recipe.options(folder)) as job:
            signal.signal(signal.SIGTERM, lambda *_: job.leave())
            for step in job.steps(steps):
                with step as group:
                    time.sleep(15 * PACE)  # since a newcomer first has to compile
                    summed = group.all_reduce(work(batch := batch_of(step.number), step.share(batch)))
                if step.committed:
                    state.update(updated(state, *summed))
                say((step.number, step.committed, {member.pid for member in group.members}))
        if job.left:
            return None
    assert recipe.drop_last or (state["uses"] == recipe.epochs).all()
    state["key"] = jax.random.key_data(state["key"])
    return np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(state)])
