"""ddp_plain.py as an elastic job: aiocoll run -n 3 --max-restarts 1 examples/ddp_elastic.py"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

import aiocoll.torch

torch.manual_seed(0)
inputs = torch.randn(4800, 16, dtype=torch.float64)
targets = inputs[:, :1].sin()
dataset = data.TensorDataset(inputs, targets)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).double()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
loss = torch.nn.MSELoss()

with aiocoll.elastic({"model": model, "optimizer": optimizer, "scheduler": scheduler}) as job:
    aiocoll.torch.process_group(job)
    ddp = DistributedDataParallel(model)
    for step, (x, y) in aiocoll.torch.batches(job, dataset, 48, shuffle=True, epochs=5):
        with step:
            loss(ddp(x), y).backward()
        if step.committed:
            optimizer.step()
            optimizer.zero_grad()
            if step.ends_epoch:
                scheduler.step()
if dist.get_rank() == 0:
    print(f"loss: {loss(model(inputs), targets).item():.10f}")
dist.destroy_process_group()
