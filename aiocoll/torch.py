"""PyTorch: importing this registers the `torch.distributed` backend "aiocoll".

For training loops that await, there is `average_gradients`.
"""

import os

import torch
import torch.distributed

from . import _engine
from ._api.dynamo import hide_calls
from ._torch import launcher, process_group
from ._torch.gradients import GradientAverager, average_gradients

__all__ = ["GradientAverager", "average_gradients"]

torch.distributed.Backend.register_backend(
    process_group.NAME, process_group.create, extended_api=True, devices=["cpu", "cuda"]
)
_engine.skip_frames_under(os.path.dirname(torch.__file__) + os.sep)
launcher.share_port()
hide_calls()
