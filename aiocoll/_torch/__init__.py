"""The `torch.distributed` backend, and averaging gradients."""

import torch  # noqa: F401  # first, since under `aiocoll run` this import loads modules of this package
