"""One host of weights.py. Rank 0 trains, and prints the figures. The hosts share a clock."""

import asyncio
import json
import os
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import xxhash

import aiocoll

RANK, FIRST_SUBSCRIBERS = int(os.environ["RANK"]), 4
BATCH, LENGTH, PAUSE = 4, 64, 0.5


class Trainer:
    def __init__(self, folder: str, rate: float) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer, logging

        logging.set_verbosity_error()
        torch.manual_seed(0)
        self.model = AutoModelForCausalLM.from_pretrained(folder).train()
        tokens = AutoTokenizer.from_pretrained(folder)("\n".join(topics.values())).input_ids
        self.sequences = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate)

    def step(self) -> None:
        batch = self.sequences[torch.randint(len(self.sequences), (BATCH,))]
        self.model(batch, labels=batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def scramble(self) -> None:
        for parameter in self.model.parameters():
            parameter.normal_(std=float(parameter.std()))

    def in_bfloat16(self) -> dict[str, torch.Tensor]:
        copies = {parameter.data_ptr(): parameter.detach().bfloat16() for parameter in self.model.parameters()}
        return {name: copies[tensor.data_ptr()] for name, tensor in self.model.state_dict().items()}


def distinct(state: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    return list({tensor.data_ptr(): tensor for tensor in state.values()}.values())


def digest(state: dict[str, torch.Tensor]) -> list[int]:
    return [xxhash.xxh3_64_intdigest(tensor.view(torch.int16).numpy()) for tensor in state.values()]


def bytes_on_the_wire() -> int:
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


async def timed(group: aiocoll.Group, action) -> float:
    """From rank 0's start until the last rank's end."""
    await group.barrier()
    await asyncio.sleep(PAUSE)
    started = time.monotonic()
    await action()
    spans = await group.all_gather_object((started, time.monotonic()))
    return max(end for _, end in spans) - spans[0][0]


async def broadcasts(group: aiocoll.Group, state: dict[str, torch.Tensor]) -> dict[str, float]:
    address = f"tcp://{os.environ['MASTER_ADDR']}:29501"
    dist.init_process_group("gloo", init_method=address, rank=group.rank, world_size=group.size)
    flat = torch.cat([tensor.flatten() for tensor in distinct(state)])
    actions = {
        "broadcast_state": lambda: group.broadcast_state(state),
        "gloo": lambda: asyncio.to_thread(dist.broadcast, flat, 0),
    }
    times = {name: min([await timed(group, action) for _ in range(2)]) for name, action in actions.items()}
    dist.destroy_process_group()
    return times


async def main(folder: str, steps: int, rate: float) -> None:
    async def publish(state=None) -> dict[str, float]:
        async def action() -> None:
            if trainer:
                await publisher.publish(state or trainer.model.state_dict(), dtype=torch.bfloat16)
            elif updates:
                (await anext(updates)).apply()

        return await measured(action, state)

    async def measured(action, state) -> dict[str, float]:
        def sent() -> tuple[int, int]:
            return publisher.stats()["bytes_sent"] if trainer else 0, bytes_on_the_wire()

        before, seconds, after = sent(), await timed(world, action), sent()
        expected = await world.broadcast_object(trainer and digest(state or trainer.in_bfloat16()))
        assert not updates or digest(weights) == expected, "a subscriber's bits are not the trainer's"
        return {"seconds": seconds, "bytes": after[0] - before[0], "wire": after[1] - before[1]}

    async def come_late() -> None:
        nonlocal updates
        if RANK > FIRST_SUBSCRIBERS:
            updates = pool.subscribe("policy", weights)
            (await anext(updates)).apply()

    trainer = Trainer(folder, rate) if RANK == 0 else None
    async with aiocoll.init() as world, aiocoll.pool(job="weights") as pool:
        weights = await world.broadcast_state(trainer and trainer.in_bfloat16())
        found = {"size": sum(tensor.nbytes for tensor in distinct(weights))}
        if five := await world.split(0 if RANK <= FIRST_SUBSCRIBERS else None):
            found |= await broadcasts(five, weights)
        for tensor in weights.values():
            tensor.zero_()
        updates = pool.subscribe("policy", weights) if 0 < RANK <= FIRST_SUBSCRIBERS else None
        if publisher := trainer and pool.publisher("policy"):
            await publisher.wait_for_subscribers(FIRST_SUBSCRIBERS)
        found["first"], found["steps"] = await publish(), []
        for _ in range(steps):
            previous = trainer and trainer.in_bfloat16()
            if trainer:
                trainer.step()
            found["steps"].append(await publish())
        last, dense = trainer and trainer.in_bfloat16(), []
        for _ in range(2):
            if trainer:
                trainer.scramble()
            dense.append((await publish())["seconds"])
        found["dense"] = statistics.mean(dense)
        await publish(last)
        found["late"] = await measured(come_late, last)
        found["for_eight"] = sum([(await publish(state))["wire"] for state in (previous, last)]) // 2
        if RANK > 1:
            updates = await updates.aclose()
        await asyncio.sleep(4 * PAUSE)
        await publish(previous), await publish(last)  # by now the last has found the trainer
        found["for_one"] = sum([(await publish(state))["wire"] for state in (previous, last)]) // 2
    if trainer:
        print(json.dumps(found))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])))
