"""Ordinary training programs, each made from a seed, and the plain loop in one process whose result each must have."""

import asyncio
import contextlib
import dataclasses
import logging
import random
import signal

import numpy as np
import torch
from elastic.forked import founder, say

import aiocoll
from aiocoll.torch import average_gradients

EPOCHS, EPOCH = 6, 6  # the second in steps
PACE = 0.004  # stands for work, before and after backward()


@dataclasses.dataclass(frozen=True)
class Recipe:
    width: int  # the wider model's arrays are too large for the job to copy
    layer: str
    batch: int
    data: str
    draws_before_step: bool
    accumulation: str
    clipping: str
    scaler: bool
    prepares_in_step: bool  # unscales and clips there, and not after the commit
    optimizer: str
    steps_in_step: bool  # calls the optimizer there
    scheduler: str
    epochs: str
    zeroing: str
    set_to_none: bool
    skips_empty: bool
    saves: bool

    @classmethod
    def of(cls, seed):
        pick = random.Random(seed).choice
        recipe = cls(
            width=pick([6, 96]),
            layer=pick(["none", "counter", "counter", "batch norm", "dropout"]),
            batch=pick([2, 7, 12, 13]),
            data=pick(["by step", "torch", "numpy", "python"]),
            draws_before_step=pick([False, True]),
            accumulation=pick(["none", "within a step", "across steps", "across steps in no_sync"]),
            clipping=pick(["none", "norm", "value"]),
            scaler=pick([False, False, True]),
            prepares_in_step=pick([False, True]),
            optimizer=pick(["sgd", "adam", "fused adam"]),
            steps_in_step=pick([False, False, True]),
            scheduler=pick(["none", "each step", "each epoch", "plateau"]),
            epochs=pick(["one loop", "from 0", "from job.step", "from the state"]),
            zeroing=pick(["before the step", "in the step", "after the optimizer"]),
            set_to_none=pick([False, True]),
            skips_empty=pick([False, True]),
            saves=pick([False, False, True]),
        )
        return dataclasses.replace(
            recipe,
            batch=13 if recipe.layer == "batch norm" else recipe.batch,  # which needs two rows on each rank
            skips_empty=recipe.skips_empty and not recipe.scaler,  # which refuses to step before it has scaled
        )

    @property
    def depends_on_ranks(self):
        skips_a_count = self.skips_empty and (self.layer, self.accumulation, self.batch) == (
            "counter",
            "within a step",
            2,
        )
        return self.layer in ("batch norm", "dropout") or skips_a_count


class Counter(torch.nn.Module):
    """Has a buffer that every forward pass changes, and that changes the result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return x * (1 + self.calls.item() / 100)


class Trainer:
    """The parts of a program that know nothing of ranks."""

    def __init__(self, recipe, seed):
        torch.manual_seed(seed)
        self.recipe, width, nn = recipe, recipe.width, torch.nn
        layer = {"none": nn.Identity(), "counter": Counter(), "batch norm": nn.BatchNorm1d(width)}
        layers = nn.Linear(4, width), layer.get(recipe.layer, nn.Dropout()), nn.Linear(width, width), nn.Tanh()
        self.model = nn.Sequential(*layers, nn.Linear(width, 1)).double()
        if recipe.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.002, momentum=0.8)
        else:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.002, fused="fused" in recipe.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=5, enabled=recipe.scaler)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
        self.state |= {"epoch": 0, "rows": 0, "losses": [], "average": np.zeros(width)}
        schedulers = torch.optim.lr_scheduler
        if recipe.scheduler == "plateau":
            self.state["scheduler"] = schedulers.ReduceLROnPlateau(self.optimizer, "max", 0.7, patience=0)
        elif recipe.scheduler != "none":
            self.state["scheduler"] = schedulers.ExponentialLR(self.optimizer, 0.9)
        generators = torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)
        self.state["data"] = dict(zip(("torch", "numpy", "python"), generators, strict=True))

    def draw(self, step):
        data = self.state["data"]
        seed = {
            "by step": lambda: step,
            "torch": lambda: torch.randint(1 << 30, (), generator=data["torch"]).item(),
            "numpy": lambda: data["numpy"].integers(1 << 30),
            "python": lambda: data["python"].getrandbits(30),
        }[self.recipe.data]()
        lengths = [self.recipe.batch] + [self.recipe.batch + 3] * (self.recipe.accumulation == "within a step")
        return [torch.tensor(np.random.default_rng([seed, rows]).normal(size=(rows, 4))) for rows in lengths]

    def loss(self, rows):
        return (self.model(rows) - rows.sum(1, keepdim=True).sin()).square().mean()

    def backward(self, rows):
        self.scaler.scale(self.loss(rows)).backward()

    def applies(self, step):
        return "across" not in self.recipe.accumulation or step % 3 == 2

    def zero(self, where, step):
        """Just before the first step of each accumulation, or else just after the last."""
        if self.recipe.zeroing == where and self.applies(step - (where != "after the optimizer")):
            self.optimizer.zero_grad(self.recipe.set_to_none)

    def prepare(self, step):
        if self.applies(step):
            self.scaler.unscale_(self.optimizer)
            if self.recipe.clipping != "none":
                getattr(torch.nn.utils, f"clip_grad_{self.recipe.clipping}_")(self.model.parameters(), 0.3)

    def apply(self, step):
        if self.applies(step):
            self.scaler.step(self.optimizer)
            self.scaler.update()
            if self.recipe.scheduler == "each step":
                self.state["scheduler"].step()
        self.zero("after the optimizer", step)
        self.state["rows"] += self.recipe.batch
        self.state["average"] = 0.9 * self.state["average"] + 0.1 * self.model[0].weight.detach().numpy()[:, 0]

    def end_epoch(self):
        with torch.no_grad():
            self.model.eval()
            self.state["losses"].append(loss := self.loss(torch.eye(4).double()).item())
            self.model.train()
        if self.recipe.scheduler in ("each epoch", "plateau"):
            self.state["scheduler"].step(*[loss] * (self.recipe.scheduler == "plateau"))
        self.state["epoch"] += 1

    def result(self):
        state, rate = self.state, self.optimizer.param_groups[0]["lr"]
        numbers = [rate, self.scaler.get_scale(), state["epoch"], state["rows"], *state["losses"], *state["average"]]
        return np.concatenate([numbers, *(each.numpy().ravel() for each in self.model.state_dict().values())])


def train_alone(recipe):
    trainer = Trainer(recipe, seed=0)
    for step in range(EPOCHS * EPOCH):
        trainer.zero("before the step", step)
        trainer.zero("in the step", step)
        for rows in trainer.draw(step):
            trainer.backward(rows)
        trainer.prepare(step)
        trainer.apply(step)
        if (step + 1) % EPOCH == 0:
            trainer.end_epoch()
    return trainer.result()


async def train(recipe, folder):
    """A rank. Its result is None if it has left."""
    logging.disable(logging.ERROR)
    trainer = Trainer(recipe, seed=random.getrandbits(30) if founder() is None else founder())
    options = {"checkpoint": folder, "checkpoint_every": 4} if recipe.saves else {}
    async with aiocoll.elastic(trainer.state, **options) as job, average_gradients(job, trainer.model) as gradients:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        first = {"from 0": 0, "from job.step": job.step // EPOCH, "from the state": job.state["epoch"]}
        for epoch in range(first.get(recipe.epochs, EPOCHS - 1), EPOCHS):
            async for step in job.steps((epoch + 1) * EPOCH):
                await take_step(trainer, step, gradients)
                if step.committed and recipe.epochs == "one loop" and job.step % EPOCH == 0:
                    trainer.end_epoch()
            if recipe.epochs != "one loop":
                trainer.end_epoch()
    return None if job.left else trainer.result()


async def take_step(trainer, step, gradients):
    recipe, number = trainer.recipe, step.number
    batches = trainer.draw(number) if recipe.draws_before_step else None
    trainer.zero("before the step", number)
    async with step as group:
        batches = batches or trainer.draw(number)
        trainer.zero("in the step", number)
        await asyncio.sleep(PACE)
        worked, syncs = False, trainer.applies(number) or "no_sync" not in recipe.accumulation
        for rows in batches:
            if len(mine := step.share(rows)) or not recipe.skips_empty:
                with contextlib.nullcontext() if syncs and rows is batches[-1] else gradients.no_sync():
                    trainer.backward(mine)
                worked = True
        if worked and syncs:
            await gradients.wait()
            if recipe.prepares_in_step or recipe.steps_in_step:
                trainer.prepare(number)
        if recipe.steps_in_step:
            trainer.apply(number)
        await asyncio.sleep(PACE)
    if step.committed and not recipe.steps_in_step:
        if not recipe.prepares_in_step:
            trainer.prepare(number)
        trainer.apply(number)
    say((number, step.committed, {member.pid for member in group.members}))
