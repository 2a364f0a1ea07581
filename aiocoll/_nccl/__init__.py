"""Arrays on a GPU, through CuPy's NCCL bindings. Importing this package imports neither."""

from .backend import NcclBackend

__all__ = ["NcclBackend"]
