"""Running rawmask on tensors: their memory, PyTorch's stream, allocator and matrix products.

Tensors are viewed by their address. DLPack would cost more than a small loss does, and
`Tensor.numpy` would forbid resizing their storage ever after.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rawmask._arrays.device import Array, get_device
from rawmask._arrays.dtypes import DType, named_dtype
from rawmask._arrays.errors import BackendError

_NOTHING_TO_DO = contextlib.nullcontext()
_storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by address


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    return named_dtype(str(dtype).removeprefix("torch."))


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def gpu_of(tensor: Tensor) -> int | None:
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda:
        raise BackendError(f"a tensor is on {tensor.device}; expected the CPU or a CUDA GPU.")
    return tensor.device.index


def no_address(tensor: Tensor) -> int:
    if tensor.numel():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed.")
    return 0


def is_lazy(tensor: Tensor) -> bool:
    """Are its values not those in its memory? Autograd makes such zeros."""
    return tensor.is_neg() or tensor._is_zerotensor()


def array_of(tensor: Tensor) -> Array:
    """A view, which keeps the tensor's memory alive."""
    tensor, gpu = tensor.clone() if is_lazy(tensor) else tensor, gpu_of(tensor)
    dtype, shape, address = (
        numpy_dtype(tensor.dtype),
        tuple(tensor.shape),
        tensor.data_ptr() or no_address(tensor),
    )
    strides = tuple([dtype.itemsize * stride for stride in tensor.stride()])
    if gpu is not None:
        offset = tensor.storage_offset() * dtype.itemsize if address else 0
        return get_device().xp.ndarray(shape, dtype, _pointer(tensor, gpu) + offset, strides)
    if not address:
        return np.empty(shape, dtype)
    interface = {
        "data": (address, False),
        "shape": shape,
        "strides": strides,
        "typestr": f"V{dtype.itemsize}",
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))
    return array.view(dtype)


def arrays_of(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    return {name: array_of(x) for name, x in tensors.items()}


def _pointer(tensor: Tensor, gpu: int) -> Any:
    storage = tensor.untyped_storage()
    _storages[storage.data_ptr()] = storage
    return get_device().pointer(storage.data_ptr(), storage.nbytes(), storage, gpu)


def tensor_of(array: Array, neighbour: Tensor) -> Tensor:
    """A view. On a GPU the memory is PyTorch's anyway, and the tensor has the storage itself.

    CUDA graphs and `record_stream` would not know a storage that only wraps that memory.
    """
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    tensor = neighbour.new_empty(0, dtype=torch_dtype(array.dtype))
    if not array.size:
        return tensor.view(array.shape)
    start, size = array.data.mem.ptr, array.itemsize
    strides = [stride // size for stride in array.strides]
    return tensor.set_(_storages[start], (array.data.ptr - start) // size, array.shape, strides)


def beside(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """Within this, CuPy works on the tensor's GPU as PyTorch would."""
    gpu = gpu_of(tensor)
    return _NOTHING_TO_DO if gpu is None else _as_pytorch(tensor, gpu)


@contextlib.contextmanager
def _as_pytorch(tensor: Tensor, gpu: int) -> Iterator[None]:
    def allocate(size: int) -> Any:
        return _pointer(tensor.new_empty(size, dtype=torch.uint8), gpu)

    device, stream = get_device(), torch.cuda.current_stream(gpu).cuda_stream
    with (
        device.cuda.Device(gpu),
        device.cuda.using_allocator(allocate),
        device.using_stream(stream),
    ):
        yield


def multiply(neighbour: Tensor, left: Array, right: Array, out: Array, accumulate: bool) -> None:
    """PyTorch's product honours its TF32 setting, and a graph can capture it."""
    a, b, c = (tensor_of(x, neighbour) for x in (left, right, out))
    widening = {} if c.dtype == a.dtype else {"out_dtype": c.dtype}
    if accumulate:
        torch.addmm(c, a, b, **widening, out=c)
    else:
        torch.mm(a, b, **widening, out=c)
