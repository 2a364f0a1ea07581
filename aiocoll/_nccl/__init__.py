"""Arrays on a GPU, through CuPy's NCCL bindings. Importing this package imports neither."""

from .job import GpuJob
from .offload import NcclOffload

__all__ = ["GpuJob", "NcclOffload"]
