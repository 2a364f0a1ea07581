"""Arrays on a GPU, through CuPy's NCCL bindings. Importing this package imports neither."""

from .executor import NcclOffload
from .job import GpuJob

__all__ = ["GpuJob", "NcclOffload"]
