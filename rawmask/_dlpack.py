"""Zero-copy import of any array with DLPack, bfloat16 included."""

import ctypes
from typing import Any

import numpy as np

from rawmask._device import Array, get_device
from rawmask._dtypes import bfloat16
from rawmask._errors import BackendError

_HOST_MEMORY = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged
_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
# Where a capsule keeps `dtype.code`: 20 bytes into its DLTensor.
_TYPE_CODE_OFFSET = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Bfloat16AsBits:
    """Offers a tensor with bfloat16 relabelled as uint16, which NumPy does accept."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.relabelled = False

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self.tensor.__dlpack__(**request)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(
            _capsule_pointer(capsule, name) + _TYPE_CODE_OFFSET[name]
        )
        if code.value == _BFLOAT:
            code.value, self.relabelled = _UNSIGNED, True
        return capsule


def from_dlpack(tensor: Any, name: str) -> Array:
    if getattr(tensor, "requires_grad", False):
        raise TypeError(
            f"{name} is a tensor that requires a gradient, which would be lost here. "
            "Use the losses in rawmask.torch, or pass tensor.detach()."
        )
    memory = int(tensor.__dlpack_device__()[0])
    if memory in _CUDA_MEMORY:
        return get_device().xp.from_dlpack(tensor)
    if memory not in _HOST_MEMORY:
        raise BackendError(
            f"{name} lives on a device of DLPack type {memory}; expected the host or a CUDA GPU."
        )
    offer: Any = _Bfloat16AsBits(tensor)
    array = np.from_dlpack(offer)
    return array.view(bfloat16()) if offer.relabelled else array
