"""Replicas that are each sharded by FSDP2, as one elastic job. Each replica has a launcher of its own:

    aiocoll store --port 29500 &
    aiocoll run -n 2 --max-restarts 3 examples/hsdp_elastic.py tcp://localhost:29500 &
    aiocoll run -n 2 --max-restarts 3 examples/hsdp_elastic.py tcp://localhost:29500

Kill any rank: its launcher starts that replica again, while the other trains on.
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import aiocoll.torch

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("store", help="the address of the job's store")
parser.add_argument("--replicas", type=int, default=2, help="with which the job starts")
parser.add_argument("--min-size", type=int, help="with fewer replicas, wait for newcomers")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--checkpoint", help="a folder to save the job in, and to resume it from")
args = parser.parse_args()

dist.init_process_group("aiocoll")  # of this replica alone
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
inputs = torch.randn(1000, 16, dtype=torch.float64)
targets = inputs[:, :1].sin()
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).double()
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

state, dataset = {"model": model, "optimizer": optimizer}, torch.utils.data.TensorDataset(inputs, targets)
sizes = {"start_size": args.replicas, "min_size": args.min_size}
with (
    aiocoll.elastic(state, replica=mesh, init_method=args.store, checkpoint=args.checkpoint, **sizes) as job,
    aiocoll.torch.average_gradients(job, model) as gradients,
):
    for step, (x, y) in aiocoll.torch.batches(job, dataset, 50, shuffle=True, epochs=args.epochs):
        with step:
            torch.nn.functional.mse_loss(model(x), y).backward()
            gradients.wait()
        if step.committed:
            optimizer.step()
            optimizer.zero_grad()
            if step.ends_epoch and mesh.get_local_rank() == 0:
                print(f"epoch {step.epoch} ended on {job.group.size} replicas")
with torch.no_grad():
    print(f"loss: {torch.nn.functional.mse_loss(model(inputs), targets).item():.10f}")
dist.destroy_process_group()
