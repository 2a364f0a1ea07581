"""A rank of test_training.py, and the one process whose weights the job must end with."""

import asyncio
import json
import os
import signal
from pathlib import Path

import torch

import aiocoll
from aiocoll.torch import average_gradients

BATCH = 12


class Data:
    """Batches that depend on every draw before them."""

    def __init__(self):
        self.position, self.generator = 0, torch.Generator().manual_seed(0)
        self.advance()

    def advance(self):
        self.position, self.batch = self.position + 1, torch.randn(BATCH, 5, generator=self.generator).double()

    def state_dict(self):
        return {"position": self.position, "batch": self.batch, "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.position, self.batch = state["position"], state["batch"]
        self.generator.set_state(state["generator"])


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 7, 2)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": Data()}


def backward(state, rank, size):
    rows = state["data"].batch[rank::size]
    state["optimizer"].zero_grad()
    ((state["model"](rows[:, :4]) - rows[:, 4:]).square().sum() * size / BATCH).backward()


def apply(state):
    state["optimizer"].step()
    state["scheduler"].step()
    state["data"].advance()


def weights(state):
    return torch.nn.utils.parameters_to_vector(state["model"].parameters()).tolist()


def train_alone(steps):
    state = build(seed=0)
    for _ in range(steps):
        backward(state, 0, 1)
        apply(state)
    return weights(state)


async def train(directory):
    state = build(seed=int(os.environ["SEED"]))
    log = open(Path(directory, str(os.getpid())), "w", buffering=1)  # noqa: SIM115
    async with aiocoll.elastic(state) as job, average_gradients(job, state["model"].parameters()) as gradients:
        signal.signal(signal.SIGTERM, lambda *_: job.leave())
        async for step in job.steps():
            async with step as group:
                backward(state, group.rank, group.size)
                await asyncio.sleep(0.01)  # stands for work
                await gradients.wait()
                last = await group.broadcast_object(Path(directory, "stop").exists())
            print(json.dumps([step.number, step.committed, [member.pid for member in group.members]]), file=log)
            if step.committed:
                apply(state)
                if last:
                    break
    print(json.dumps([job.step, weights(state)]))
