"""Data-parallel training on scikit-learn's digits, as an elastic job: aiocoll run -n 2 examples/train_torch.py"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import aiocoll
from aiocoll.torch import average_gradients

TRAINING, BATCH, EPOCHS = 1536, 64, 10
STEPS = TRAINING // BATCH  # in an epoch


async def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer, "epoch": 0, "loss": 0.0}

    async with aiocoll.elastic(state) as job, average_gradients(job, model) as gradients:
        for epoch in range(state["epoch"], EPOCHS):
            batches = torch.randperm(TRAINING, generator=torch.Generator().manual_seed(epoch)).split(BATCH)
            async for step in job.steps((epoch + 1) * STEPS):
                async with step as group:
                    mine = step.share(batches[step.number % STEPS])
                    losses = nn.functional.cross_entropy(model(x[mine]), y[mine], reduction="none")
                    losses.mean().backward()  # starts averaging each bucket of gradients as soon as it is full
                    await gradients.wait()
                    total = await group.all_reduce(losses.detach().sum())
                if step.committed:
                    optimizer.step()
                    optimizer.zero_grad()
                    state["loss"] += total.item() / TRAINING
            if job.group.rank == 0:
                accuracy = (model(x[TRAINING:]).argmax(1) == y[TRAINING:]).float().mean()
                print(f"epoch {epoch}: loss {state['loss']:.3f}, held-out accuracy {accuracy:.3f}")
            state["epoch"], state["loss"] = epoch + 1, 0.0


if __name__ == "__main__":
    aiocoll.run(main())
