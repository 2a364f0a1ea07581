"""The `torch.distributed` backend, and averaging gradients."""
