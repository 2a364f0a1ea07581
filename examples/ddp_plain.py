"""A DDP script that knows nothing of aiocoll: aiocoll run -n 3 examples/ddp_plain.py"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

torch.manual_seed(0)
inputs = torch.randn(4800, 16, dtype=torch.float64)
targets = inputs[:, :1].sin()
dataset = data.TensorDataset(inputs, targets)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).double()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
loss = torch.nn.MSELoss()

dist.init_process_group("gloo")
ddp = DistributedDataParallel(model)
loader = data.DataLoader(dataset, 48 // dist.get_world_size(), sampler=data.DistributedSampler(dataset))
for epoch in range(5):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        loss(ddp(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    scheduler.step()
if dist.get_rank() == 0:
    print(f"loss: {loss(model(inputs), targets).item():.10f}")
dist.destroy_process_group()
