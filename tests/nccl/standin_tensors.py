"""Passes CPU tensors off as CUDA tensors on the stand-in, for a torch that has no CUDA.

Only aiocoll's calls run on streams. Reading a tensor with `cpu()` waits for the current one, as on a GPU.
"""

import cupy
import torch

_memory = []  # torch would reuse a GPU's only on the same stream, so what is queued there may still use it
recorded = []  # by `record_stream`: each address, with its stream
_device = property(lambda self: torch.device("cuda", cupy.cuda.Device().id))


class _Storage(torch.UntypedStorage):
    device = _device


class OnGpu(torch.Tensor):
    is_cuda, is_cpu, device = True, False, _device

    @property
    def data(self):
        return on_gpu(super().data)

    def cpu(self):
        cupy.cuda.get_current_stream().synchronize()
        return self.as_subclass(torch.Tensor).clone()


def on_gpu(tensor):
    _memory.append(tensor)
    tensor.untyped_storage().__class__ = _Storage
    return tensor.as_subclass(OnGpu)


def _record_stream(tensor, stream):
    if tensor.untyped_storage().resizable():  # torch's allocator skips a storage that does not own its memory
        recorded.append((tensor.untyped_storage().data_ptr(), stream))


_construct = torch._C._construct_storage_from_data_pointer
torch._C._construct_storage_from_data_pointer = lambda address, _, size: _construct(address, torch.device("cpu"), size)
torch._C._cuda_getCurrentRawStream = lambda ordinal: cupy.cuda.get_current_stream().ptr
torch.Tensor.record_stream = _record_stream
