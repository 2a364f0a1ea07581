"""The `torch.distributed` backend under accelerate, which takes a process group that exists.

pip install ".[torch]" accelerate
aiocoll run -n 2 examples/train_accelerate.py
"""

import torch
import torch.distributed as dist
from accelerate import Accelerator

import aiocoll.torch  # noqa: F401  # not needed from torch 2.14

dist.init_process_group("aiocoll")
accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for x in loader:
    optimizer.zero_grad()
    accelerator.backward(model(x).square().mean())
    optimizer.step()
dist.destroy_process_group()
