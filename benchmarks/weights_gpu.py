"""What publishing costs where the weights are on a GPU. Run it with `aiocoll run -n 2`, on one GPU or two.

Rank 0 publishes bfloat16 from float32 master weights, of which 1% change in each version. Rank 1 applies each version,
and compares its bits with those of a model that it changes alike.
"""

import argparse
import statistics
import time

import torch

import aiocoll

TENSORS, COLUMNS = 200, 2500


def change(masters: dict[str, torch.Tensor]) -> None:
    for tensor in masters.values():
        tensor *= 1 + (torch.rand_like(tensor) < 0.01) / 128  # by one or two units in bfloat16's last place


async def main(args: argparse.Namespace) -> None:
    async with aiocoll.init() as world, aiocoll.pool() as pool:
        gpu = torch.accelerator
        gpu.set_device_index(world.local_rank % gpu.device_count())
        torch.manual_seed(0)
        rows, is_trainer = args.megabytes * 10**6 // (2 * TENSORS * COLUMNS), world.rank == 0
        masters = {str(number): torch.randn(rows, COLUMNS, device="cuda") for number in range(TENSORS)}
        model = {} if is_trainer else {name: torch.zeros_like(each).bfloat16() for name, each in masters.items()}
        versions = []
        async with (publisher := pool.publisher("m")) if is_trainer else (updates := pool.subscribe("m", model)):
            for _ in range(args.versions):
                change(masters)
                gpu.synchronize()
                gpu.reset_peak_memory_stats()
                await world.barrier()
                started, cpu, memory = time.monotonic(), time.process_time(), gpu.memory_allocated()
                if is_trainer:
                    call = started
                    await publisher.publish(masters, dtype=torch.bfloat16)
                else:
                    update = await anext(updates)
                    call = time.monotonic()
                    update.apply()
                ended = time.monotonic()
                await world.barrier()
                own = ended - call, ended - started, time.process_time() - cpu, gpu.max_memory_allocated() - memory
                trainer, server = await world.all_gather_object(own)
                versions.append(
                    {
                        "publish, ms": trainer[0] * 1e3,
                        "until it is applied, ms": server[1] * 1e3,
                        "apply(), ms": server[0] * 1e3,
                        "the trainer's CPU time, ms": trainer[2] * 1e3,
                        "the server's CPU time, ms": server[2] * 1e3,
                        "the trainer's GPU memory, MB": trainer[3] / 1e6,
                        "the server's GPU memory, MB": server[3] / 1e6,
                    }
                )
                assert all(torch.equal(each, masters[name].bfloat16()) for name, each in model.items())
    if is_trainer:
        print(f"{f'{args.megabytes} MB':<30}{'first':>8}{'second':>8}{'later':>8}   (the median)")
        for name in versions[0]:
            first, second, *later = (version[name] for version in versions)
            print(f"{name:<30}{first:>8.0f}{second:>8.0f}{statistics.median(later):>8.0f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--megabytes", type=int, default=2000, help="of the model, in bfloat16")
parser.add_argument("--versions", type=int, default=9, help="how many to publish, at least 3")
aiocoll.run(main(parser.parse_args()))
