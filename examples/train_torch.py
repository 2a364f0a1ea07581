"""Data-parallel training on scikit-learn's digits: aiocoll run -n 2 examples/train_torch.py"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import aiocoll
from aiocoll.torch import average_gradients

TRAINING, BATCH, EPOCHS = 1536, 64, 10


async def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    async with aiocoll.init() as group, average_gradients(group, model.parameters()) as gradients:
        await group.broadcast(model.state_dict())
        for epoch in range(EPOCHS):
            total = torch.zeros(())
            for batch in torch.randperm(TRAINING).split(BATCH):  # the same seed gives each rank the same batches
                mine = batch[group.rank :: group.size]
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x[mine]), y[mine])
                loss.backward()  # starts averaging each bucket of gradients as soon as it is full
                await gradients.wait()
                optimizer.step()
                total += loss.detach() * BATCH / TRAINING
            await group.all_reduce(total, "avg")
            if group.rank == 0:
                accuracy = (model(x[TRAINING:]).argmax(1) == y[TRAINING:]).float().mean()
                print(f"epoch {epoch}: loss {total:.3f}, held-out accuracy {accuracy:.3f}")


if __name__ == "__main__":
    aiocoll.run(main())
