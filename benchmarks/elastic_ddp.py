"""A healthy step of DDP: plain on our backend, in an elastic job, and on torchft. They take turns, step by step.

    aiocoll run -n 2 benchmarks/elastic_ddp.py

It needs torchft as elastic.py does. The mean includes the job's occasional comparison of the ranks' states, which comes
by the clock, and so here three times as often for each of its steps as in a job that has the machine to itself.
"""

import argparse
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist
from elastic_ranks import torchft_manager
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import aiocoll.torch

WARM_UP, TARGET = 4, 1.03
_jobs = itertools.count()


def build(name: str) -> tuple[nn.Module, torch.optim.Optimizer, torch.Tensor]:
    """A model, its optimizer, and a batch for all ranks together."""
    torch.manual_seed(0)
    if name == "transformer":
        model = nn.Sequential(*(nn.TransformerEncoderLayer(384, 6, 1536, 0, batch_first=True) for _ in range(6)))
        return model, torch.optim.AdamW(model.parameters()), torch.randn(4 * dist.get_world_size(), 64, 384)
    width, layers = {"wide": (2048, 6), "tiny": (32, 2)}[name]
    model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))
    return model, torch.optim.SGD(model.parameters(), 0.01), torch.randn(4 * dist.get_world_size(), width)


def plain(name: str) -> Iterator[None]:
    model, optimizer, batch = build(name)
    ddp = DistributedDataParallel(model)
    while True:
        ddp(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def elastic(name: str) -> Iterator[None]:
    model, optimizer, batch = build(name)
    with aiocoll.elastic({"model": model, "optimizer": optimizer}, job=f"round-{next(_jobs)}") as job:
        ddp = DistributedDataParallel(model, process_group=aiocoll.torch.process_group(job))
        for step in job.steps():
            with step:
                ddp(step.share(batch)).square().mean().backward()
            if step.committed:
                optimizer.step()
                optimizer.zero_grad()
                yield


def on_torchft(name: str) -> Iterator[None]:
    import torchft
    from torchft.coordination import LighthouseServer

    model, optimizer, batch = build(name)
    server = None if dist.get_rank() else LighthouseServer("127.0.0.1:0", dist.get_world_size(), 60_000, 100, 5000)
    dist.broadcast(port := torch.tensor(int(server.address().rpartition(":")[2]) if server else 0), 0)
    with torchft_manager(model, optimizer, f"http://127.0.0.1:{port}") as manager:
        ddp, wrapped = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, optimizer)
        while True:
            wrapped.zero_grad()  # which begins torchft's step
            ddp(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
            wrapped.step()
            optimizer.zero_grad()  # so that all three free their gradients at the same point
            yield


def take_turns(contenders: Iterable[Callable[[str], Iterator[None]]], name: str, steps: int) -> torch.Tensor:
    """Each contender's time for each step, which is that of its slowest rank."""
    with contextlib.ExitStack() as stack:
        runs = list(enumerate(stack.enter_context(contextlib.closing(each(name))) for each in contenders))
        times = torch.zeros(len(runs), WARM_UP + steps, dtype=torch.float64)
        for step in range(WARM_UP + steps):
            for row, run in [runs[0], *runs[1:][:: (-1) ** step]]:  # so that each follows each other as often
                dist.barrier()
                start = time.perf_counter()
                next(run)
                times[row, step] = time.perf_counter() - start
        dist.all_reduce(times, dist.ReduceOp.MAX)
    return times[:, WARM_UP:]


def measure(name: str, args: argparse.Namespace) -> bool:
    """Print the figures, and return whether they meet the targets."""
    contenders = {"plain": plain, "elastic": elastic} | ({} if args.no_torchft else {"torchft": on_torchft})
    times = torch.cat([take_turns(contenders.values(), name, args.steps) for _ in range(args.rounds)], 1)
    rows = dict(zip(contenders, times, strict=True))
    ratios = {each: statistics.median((row / rows["plain"]).tolist()) for each, row in rows.items()}
    for each, row in rows.items() if dist.get_rank() == 0 else ():
        print(f"{name:12}{each:8} {row.median() * 1e3:8.2f} ms a step, {ratios[each]:6.3f} times plain;", end=" ")
        print(f"by the mean {row.mean() / rows['plain'].mean():6.3f}")
    return (name == "tiny" or ratios["elastic"] <= TARGET) and ratios["elastic"] < ratios.get("torchft", torch.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=["transformer", "wide", "tiny"], action="append", help="by default all")
    parser.add_argument("--steps", type=int, default=20, help="in a round")
    parser.add_argument("--rounds", type=int, default=6, help="each with new models, since where one lies matters")
    parser.add_argument("--no-torchft", action="store_true")
    parser.add_argument("--check", action="store_true", help="fail if a target is missed. The 3%% is not for tiny")
    args = parser.parse_args()
    dist.init_process_group("aiocoll")
    met = [measure(name, args) for name in args.model or ["transformer", "wide", "tiny"]]
    dist.destroy_process_group()
    if args.check and not all(met):
        raise SystemExit("aiocoll misses a target")


if __name__ == "__main__":
    main()
