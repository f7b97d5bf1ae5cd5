"""Running rawmask on tensors: their memory, PyTorch's stream, allocator and matrix products.

Tensors are viewed by their address. DLPack would cost more than a small loss does, and
`Tensor.numpy` would forbid resizing their storage ever after.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rawmask._arrays.device import Array, DeviceArray, get_device
from rawmask._arrays.dtypes import DType, named_dtype
from rawmask._arrays.errors import BackendError, about
from rawmask._problem.layout import Shape
from rawmask._problem.library import Library, Spec
from rawmask._problem.record import MAX_AXES

if TYPE_CHECKING:
    from cupy.cuda import MemoryPointer

FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_NOTHING_TO_DO = contextlib.nullcontext()
_storages = weakref.WeakValueDictionary[int, torch.UntypedStorage]()  # by address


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


def is_lazy(tensor: Tensor) -> bool:
    """Are its values not those in its memory? Autograd makes such zeros."""
    return tensor.is_neg() or tensor._is_zerotensor()


def array_of(tensor: Tensor) -> Array:
    """A view, which keeps the tensor's memory alive."""
    tensor, gpu = tensor.clone() if is_lazy(tensor) else tensor, gpu_of(tensor)
    dtype, shape, address = numpy_dtype(tensor.dtype), tuple(tensor.shape), _address_of(tensor)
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


def arrays_of(tensors: Mapping[str, Tensor]) -> dict[str, DeviceArray]:
    return {name: array_of(x) for name, x in tensors.items()}


def _pointer(tensor: Tensor, gpu: int) -> "MemoryPointer":
    storage = tensor.untyped_storage()
    _storages[storage.data_ptr()] = storage
    return get_device().pointer(storage.data_ptr(), storage.nbytes(), storage, gpu)


def tensor_of(array: DeviceArray, like: Tensor) -> Tensor:
    """A view. On a GPU the memory is PyTorch's anyway, and the tensor has the storage itself.

    CUDA graphs and `record_stream` would not know a storage that only wraps that memory.
    """
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    tensor = like.new_empty(0, dtype=torch_dtype(array.dtype))
    if not array.size:
        return tensor.view(array.shape)
    start, size = array.data.mem.ptr, array.itemsize
    strides = [stride // size for stride in array.strides]
    return tensor.set_(_storages[start], (array.data.ptr - start) // size, array.shape, strides)


def device_of(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    """Within this, CuPy works on the tensor's GPU as PyTorch would."""
    gpu = gpu_of(tensor)
    return _NOTHING_TO_DO if gpu is None else _as_pytorch(tensor, gpu)


@contextlib.contextmanager
def _as_pytorch(tensor: Tensor, gpu: int) -> Iterator[None]:
    def allocate(size: int) -> "MemoryPointer":
        return _pointer(tensor.new_empty(size, dtype=torch.uint8), gpu)

    device, stream = get_device(), torch.cuda.current_stream(gpu).cuda_stream
    with (
        device.cuda.Device(gpu),
        device.cuda.using_allocator(allocate),
        device.using_stream(stream),
    ):
        yield


def multiply(like: Tensor, left: Array, right: Array, out: Array, accumulate: bool) -> None:
    """PyTorch's product honours its TF32 setting, and a graph can capture it."""
    a, b, c = (tensor_of(x, like) for x in (left, right, out))
    widening = {} if c.dtype == a.dtype else {"out_dtype": c.dtype}
    if accumulate:
        torch.addmm(c, a, b, **widening, out=c)
    else:
        torch.mm(a, b, **widening, out=c)


@functools.cache
def library_on(device: torch.device) -> Library:
    def empty(shape: Shape, dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=torch_dtype(dtype), device=device)

    return Library(device.type == "cpu", empty, _address_of, _specs, torch.permute, array_of)


def _address_of(tensor: Tensor) -> int:
    if not (address := tensor.data_ptr()) and tensor.numel():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed.")
    return address


def _specs(tensors: dict[str, Tensor]) -> list[Spec]:
    gpu, specs = gpu_of(tensors["input"]), []
    for name, tensor in tensors.items():
        if gpu_of(tensor) != gpu:
            there = about(name, f"is on {tensor.device}.")
            raise BackendError(about("input", f"is on {tensors['input'].device} but ", there))
        is_usual = tensor.dtype in FLOATS or (tensor.dtype is torch.int64 and name != "input")
        if not is_usual or tensor.dim() > MAX_AXES or is_lazy(tensor):
            tensors[name] = tensor = loadable(name, tensor)
        specs.append(_spec(name, tensor.shape, tensor.stride(), tensor.dtype))
    return specs


@functools.lru_cache(maxsize=1024)
def _spec(name: str, shape: torch.Size, strides: Shape, dtype: torch.dtype) -> Spec:
    return name, tuple(shape), tuple(x * dtype.itemsize for x in strides), numpy_dtype(dtype)


def loadable(name: str, tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it if the kernels cannot read it as it lies."""
    if tensor.is_complex():
        raise TypeError(about(name, f"has dtype {tensor.dtype}; expected real numbers."))
    if tensor.dtype is torch.bool and name == "input":  # whose True may be any byte
        tensor = tensor.view(torch.uint8) != 0
    if tensor.dtype not in FLOATS and (name == "input" or tensor.is_floating_point()):
        tensor = tensor.double()
    if tensor.dim() > MAX_AXES and 0 not in tensor.stride():
        tensor = tensor.contiguous()
    return tensor.clone() if is_lazy(tensor) else tensor


def real_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float32 if FLOATS - {torch.float64} >= set(dtypes) else torch.float64
