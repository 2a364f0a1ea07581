"""The `torch.distributed` backend under Lightning, which takes the backend's name.

pip install ".[torch]" lightning
aiocoll run -n 2 examples/train_lightning.py
"""

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

import aiocoll.torch  # noqa: F401  # not needed from torch 2.14


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, x):
        self.log("loss", loss := self.layer(x).square().mean(), sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model, strategy = Model(), DDPStrategy(process_group_backend="aiocoll")
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, logger=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4))
