"""A DistributedDataParallel job that goes back to its last checkpoint when a rank dies.

    aiocoll run -n 2 --max-restarts 1 examples/restart_ddp.py checkpoint.pt --kill 1
    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/restart_ddp.py checkpoint.pt --kill 1

torchrun starts every rank again. `aiocoll run` replaces only the dead one, which the others meet in a new group.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aiocoll.torch  # noqa: F401  # not needed from torch 2.14

STEPS, SAVE_EVERY, ATTEMPTS = 100, 10, 3


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    first, rank = 0, dist.get_rank()
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        print(f"resuming at step {(first := saved['step'])}")
    parallel = DistributedDataParallel(model)
    for step in range(first, STEPS):
        if rank == args.kill and step == 55 and not first:
            os.kill(os.getpid(), signal.SIGKILL)
        x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * dist.get_world_size() + rank))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()
        if rank == 0 and (step + 1) % SAVE_EVERY == 0:
            partial = args.checkpoint.with_suffix(".partial")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, partial)
            partial.replace(args.checkpoint)  # so that a death while saving spoils nothing
    print(f"after {STEPS} steps the weights sum to {model.weight.sum().item():.8f}")


def main(args: argparse.Namespace) -> None:
    for attempt in range(1, ATTEMPTS + 1):
        dist.init_process_group("aiocoll")  # which waits for the replacement
        try:
            return train(args)
        except RuntimeError as error:
            if attempt == ATTEMPTS:
                raise
            print(f"starting again: {error}")
        finally:
            dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--kill", type=int, metavar="RANK", help="have this rank die once, to show the restart")
    main(parser.parse_args())
