"""Other libraries' arrays, without a copy: through DLPack, or the CUDA array interface."""

import ctypes
import sys
import weakref
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from rawmask._arrays.device import LEGACY_STREAM, PER_THREAD_STREAM, DeviceArray, get_device
from rawmask._arrays.dtypes import named_dtype
from rawmask._arrays.errors import BackendError

_HOST_MEMORY = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_MEMORY = (2, 13)  # kDLCUDA, kDLCUDAManaged
_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
# Where a capsule keeps `dtype.code`: 20 bytes into its DLTensor.
_TYPE_CODE_OFFSET = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}
_FLAGS_OFFSET, _READ_ONLY = 24, 1  # of a versioned capsule
_UNORDERED = -1  # as DLPack's stream

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Offer:
    """Passes a tensor's capsule on, and notes what NumPy or CuPy would refuse or forget."""

    def __init__(self, tensor: Any, hides_bfloat16: bool) -> None:
        self.tensor, self.hides_bfloat16 = tensor, hides_bfloat16
        self.is_bfloat16 = self.is_read_only = False

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, **request: Any) -> Any:
        if request.get("stream") and get_device().is_capturing():
            request["stream"] = _UNORDERED  # a graph cannot wait for work outside it
        elif request.get("stream") == PER_THREAD_STREAM:  # which PyTorch refuses
            request["stream"] = LEGACY_STREAM  # for which the per-thread stream waits
        capsule = self.tensor.__dlpack__(**request)
        name = _capsule_name(capsule)
        start = _capsule_pointer(capsule, name)
        # As for NumPy, a capsule that is too old to say is read-only.
        flags = ctypes.c_uint8.from_address(start + _FLAGS_OFFSET)
        self.is_read_only = name == b"dltensor" or bool(flags.value & _READ_ONLY)
        code = ctypes.c_uint8.from_address(start + _TYPE_CODE_OFFSET[name])
        if self.hides_bfloat16 and code.value == _BFLOAT:
            code.value, self.is_bfloat16 = _UNSIGNED, True
        return capsule


class Loan:
    """Another library's GPU array, which that library would reuse as soon as it is dropped.

    Kernels may still be waiting to read it then. So when the last view of it goes, the array is
    kept until they have run, unless `give_back` has made the library's own stream wait for them.
    """

    def __init__(self, value: Any, imported: DeviceArray, is_read_only: bool) -> None:
        self.value, self.imported, self.is_read_only = value, imported, is_read_only
        with imported.device:
            stream = get_device().cuda.get_current_stream()
        self._hold = weakref.finalize(self, get_device().hold, imported, stream)
        self._hold.atexit = False
        _loans.add(weakref.ref(self, _loans.discard))

    def view(self) -> DeviceArray:
        device, array = get_device(), self.imported
        pointer = device.pointer(array.data.ptr, array.nbytes, self, array.device.id)
        return device.xp.ndarray(array.shape, array.dtype, pointer, array.strides)

    @property
    def lender(self) -> object:
        """A library, a stream's handle, or None if there is nothing that could wait."""
        return library_of(self.value) or _stream_of(self.value)


_loans: set["weakref.ref[Loan]"] = set()  # for as long as a view of each lives


def give_back(done: Collection[Loan] = ()) -> None:
    """Order the lenders' later work, which may read or overwrite their arrays, after ours.

    Every public function ends with this. No later call will use the loans that are `done`.
    """
    if not _loans:
        return
    device, live = get_device(), filter(None, [x() for x in list(_loans)])
    for (lender, index), loan in {(x.lender, x.imported.device.id): x for x in live}.items():
        with loan.imported.device:
            if not lender or device.is_capturing():  # that would draw its stream into the graph
                continue
            if isinstance(lender, int):
                device.stream(lender).wait_event(device.cuda.get_current_stream().record())
            else:
                cast(Any, lender).from_dlpack(loan.imported)  # which is how DLPack asks for that
        for finished in done:
            if (finished.lender, finished.imported.device.id) == (lender, index):
                finished._hold.detach()


def library_of(value: Any) -> Any:
    packages = (sys.modules.get(x.__module__.partition(".")[0]) for x in type(value).__mro__)
    return next((x for x in packages if hasattr(x, "from_dlpack")), None)


def _stream_of(value: Any) -> int | None:
    return None if hasattr(value, "__dlpack__") else value.__cuda_array_interface__.get("stream")


def is_foreign(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def refuse_tracer(value: Any, name: str) -> None:
    if isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(
            f"{name} is a JAX tracer, which has no data yet. Under jax.jit, jax.grad or jax.vmap, "
            "call rawmask through the custom_vjp recipe in docs/jax.md."
        )


def borrow(value: Any, name: str) -> np.ndarray | Loan:
    if not hasattr(value, "__dlpack__"):
        return _from_cuda_array_interface(value)
    if getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} is a tensor that requires a gradient, which would be lost here. "
            "Use the losses in rawmask.torch, or pass tensor.detach()."
        )
    if hasattr(value, "is_neg") and (value.is_neg() or value._is_zerotensor()):
        if name == "grad_out":
            raise ValueError("grad_out is a lazily computed view; expected a tensor of its own.")
        value = value.clone()  # DLPack would give its memory, not its values
    memory, index = map(int, value.__dlpack_device__())
    offer: Any = _Offer(value, hides_bfloat16=memory in _HOST_MEMORY)
    if memory in _HOST_MEMORY:
        try:
            array = np.from_dlpack(offer)
        except (BufferError, RuntimeError) as error:  # it is sparse, say, or float8
            raise TypeError(
                f"{name} cannot be read as a dense array of a usual dtype: {error}"
            ) from None
        return array.view(named_dtype("bfloat16")) if offer.is_bfloat16 else array
    if memory not in _CUDA_MEMORY:
        raise BackendError(
            f"{name} lives on a device of DLPack type {memory}; expected the host or a CUDA GPU."
        )
    device = get_device()
    device.release_finished()
    with device.cuda.Device(index):
        return Loan(value, device.xp.from_dlpack(offer), offer.is_read_only)


def _from_cuda_array_interface(value: Any) -> Loan:
    """CuPy would make the host wait for the array's stream. Here only CuPy's stream does."""
    device, interface = get_device(), value.__cuda_array_interface__
    device.release_finished()
    unordered = SimpleNamespace(__cuda_array_interface__=interface | {"stream": None}, owner=value)
    array = device.xp.asarray(unordered)
    with array.device:
        if (stream := _stream_of(value)) and not device.is_capturing():
            device.cuda.get_current_stream().wait_event(device.stream(stream).record())
    return Loan(value, array, is_read_only=interface["data"][1])
