"""A DistributedDataParallel step on aiocoll and on Gloo, taking turns: aiocoll run -n 2 benchmarks/ddp.py"""

import argparse
import gc
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import aiocoll.torch  # noqa: F401

WARM_UP = 3  # DDP rebuilds its buckets after the first step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--batch", type=int, default=4, help="for each rank")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--bucket-view", action="store_true", help="DDP's gradient_as_bucket_view, for both")
    args = parser.parse_args()

    dist.init_process_group("aiocoll")
    runs = {}
    for name, group in {"aiocoll": None, "gloo": dist.new_group(backend="gloo"), "no-op": None}.items():
        torch.manual_seed(0)
        layers = [part for _ in range(args.layers) for part in (nn.Linear(args.width, args.width), nn.ReLU())]
        model = DistributedDataParallel(
            nn.Sequential(*layers), process_group=group, gradient_as_bucket_view=args.bucket_view
        )
        if name == "no-op":  # the same step without communication: the floor for any backend
            model.register_comm_hook(None, noop_hook)
        runs[name] = model, torch.optim.SGD(model.parameters(), lr=0.01)

    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(args.batch, args.width)
    times = torch.zeros(len(runs), WARM_UP + args.steps, dtype=torch.float64)
    for step in range(WARM_UP + args.steps):
        for row, (model, optimizer) in enumerate(runs.values()):
            dist.barrier()
            start = time.perf_counter()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            times[row, step] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)  # a step takes as long as its slowest rank

    ours, theirs, _ = (list(model.parameters()) for model, _ in runs.values())
    torch.testing.assert_close(ours, theirs)
    if dist.get_rank() == 0:
        count = sum(parameter.numel() for parameter in ours)
        print(f"{count / 1e6:.1f} million parameters, batch {args.batch}, {dist.get_world_size()} ranks")
        rows = (1e3 * times[:, WARM_UP:]).tolist()
        for name, row in zip(runs, rows, strict=True):
            print(f"{name:8} median {statistics.median(row):7.1f} ms a step (from {min(row):.1f} to {max(row):.1f})")
        print(f"Gloo's time over aiocoll's: {statistics.median(rows[1]) / statistics.median(rows[0]):.2f}")
    runs.clear()
    gc.collect()  # Gloo can deadlock if a DDP model is the last to hold its group
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
