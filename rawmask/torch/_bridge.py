"""Running rawmask on tensors: their memory, PyTorch's stream and PyTorch's allocator."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rawmask._arrays import as_array
from rawmask._device import Array, get_device


def arrays_of(**tensors: torch.Tensor | None) -> dict[str, Array]:
    """Views of the tensors that are given."""
    return {
        name: as_array(x.detach().resolve_neg(), name)
        for name, x in tensors.items()
        if x is not None
    }


def tensor_of(array: Array) -> torch.Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


@contextlib.contextmanager
def beside(tensor: torch.Tensor) -> Iterator[None]:
    """Within this, CuPy works on the tensor's GPU as PyTorch would."""
    if not tensor.is_cuda:
        yield
        return
    cuda, index = get_device().xp.cuda, tensor.device.index

    def allocate(size: int) -> Any:
        owner = torch.empty(size, dtype=torch.uint8, device=tensor.device)
        return cuda.MemoryPointer(cuda.UnownedMemory(owner.data_ptr(), size, owner, index), 0)

    handle = torch.cuda.current_stream(tensor.device).cuda_stream
    with torch.cuda.device(index), cuda.Device(index), cuda.using_allocator(allocate):
        with cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle))):
            yield
