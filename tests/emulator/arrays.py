"""Device arrays and their namespace: NumPy, less all that would make a real GPU's host wait.

This tests rawmask's calls, not CuPy. Only what CuPy does without the host is listed here.
"""

import functools
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.emulator.memory import Allocation

_VIEWS = ("reshape", "transpose", "swapaxes", "view", "ravel", "squeeze")
_METHODS = ("astype", "copy", "sum", "mean", "max", "min", "clip", "any", "all", "argmax")
_FUNCTIONS = (
    *("zeros", "ones", "full", "arange", "zeros_like", "ones_like", "ascontiguousarray"),
    *("where", "stack", "concatenate", "cumsum", "moveaxis", "broadcast_to"),
)
_UFUNCS = (
    *("add", "multiply", "matmul", "maximum", "minimum"),
    *("exp", "log", "tanh", "sqrt", "isfinite"),
)
_NO_BFLOAT16 = ("where", "at")  # CuPy has no loop for it in these


class HostAccess(AssertionError):
    """Something that would involve the host, or that CuPy would refuse."""


def _refuse(what):
    def refuse(*_, **__):
        raise HostAccess(f"{what} would make the host wait for the GPU")

    return refuse


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, host, allocation, base=None):
        self.host, self.allocation, self.base = host, allocation, base

    shape, dtype, ndim, size, strides, nbytes, itemsize, flags = (
        property(lambda self, name=name: getattr(self.host, name))
        for name in ("shape", "dtype", "ndim", "size", "strides", "nbytes", "itemsize", "flags")
    )
    __array__ = __float__ = __int__ = __index__ = __bool__ = _refuse("reading a device array")
    item = tolist = get = nonzero = __iter__ = _refuse("reading a device array")

    def __len__(self):
        return len(self.host)

    def __repr__(self):
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self):
        return upload, (np.array(self.host),)

    def __getattr__(self, name):
        if name == "T":
            return self.transpose()
        if name not in _VIEWS + _METHODS:
            raise AttributeError(name)
        return functools.partial(_call, getattr(np.ndarray, name), self)

    def __getitem__(self, index):
        index = _checked_index(index)
        if not any(part is Ellipsis for part in index):
            index = (*index, ...)  # as in CuPy, one element is a view too
        return _call(np.ndarray.__getitem__, self, index)

    def __setitem__(self, index, value):
        index = _unwrap(_checked_index(index), [])
        self.host[index] = _unwrap(value, [], must_be_written=True)
        if not self.allocation.initialised:
            self.allocation.shadow_of(self.host)["written_at"][(*index, slice(None))] = 1

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        if method == "at":
            _checked_index(inputs[1])
        elif any(isinstance(x, list | tuple | range) for x in inputs):
            raise HostAccess("CuPy's ufuncs take arrays and scalars, but no sequences")
        result = _call(getattr(ufunc, method), *inputs, **options)
        if out is None:
            return result
        if not np.can_cast(result.dtype, out[0].dtype, "same_kind"):
            raise TypeError(f"cannot cast {result.dtype} to {out[0].dtype}")
        out[0][...] = result
        return out[0]

    def check_written(self):
        allocation = self.allocation
        if not allocation.initialised and not allocation.shadow_of(self.host)["written_at"].all():
            raise HostAccess("read of unwritten device memory")


def empty(shape, dtype=float, initialised=False):
    shape, dtype = np.broadcast_shapes(shape), np.dtype(dtype)
    allocation = Allocation(int(np.prod(shape)) * dtype.itemsize, initialised)
    return DeviceArray(allocation.bytes.view(dtype).reshape(shape), allocation)


def upload(host):
    host = np.asarray(host)
    array = empty(
        host.shape, host.dtype if host.dtype.isnative else host.dtype.newbyteorder(), True
    )
    array.host[...] = host
    return array


def _checked_index(index):
    index = index if type(index) is tuple else (index,)
    for part in index:
        if isinstance(part, list):
            raise HostAccess("indexing with a list would copy it to the GPU")
        if isinstance(part, DeviceArray) and part.dtype == bool:
            raise HostAccess("boolean indexing would make the host wait for the GPU")
    return index


def _unwrap(value, found, must_be_written=False):
    if isinstance(value, np.ndarray):
        raise HostAccess("a host array cannot be an operand on the GPU")
    if isinstance(value, list | tuple):
        return type(value)(_unwrap(part, found, must_be_written) for part in value)
    if not isinstance(value, DeviceArray):
        return value
    if must_be_written:
        value.check_written()
    found.append(value)
    return value.host


def _call(function, *arguments, **options):
    _check_arrays_only(function.__name__, arguments)
    operands = []
    arguments = _unwrap(arguments, operands)
    options = {name: _unwrap(value, operands) for name, value in options.items()}
    if function.__name__ in _NO_BFLOAT16 and any(x.dtype == ml_dtypes.bfloat16 for x in operands):
        raise HostAccess(f"CuPy's {function.__name__} does not take bfloat16")
    with np.errstate(all="ignore"):  # a GPU gives no warnings
        result = function(*arguments, **options)
    if result is None:
        return None
    result = np.asarray(result)
    for operand in operands:
        if result is operand.host:
            return operand
        if operand.allocation.holds(result):
            base = operand if operand.base is None else operand.base
            return DeviceArray(result, operand.allocation, base)
    if function.__name__ == "__getitem__":  # a gather reads only the elements that it picks
        shadow = operands[0].allocation.shadow_of(operands[0].host)["written_at"]
        if (
            not operands[0].allocation.initialised
            and not shadow[(*arguments[1], slice(None))].all()
        ):
            raise HostAccess("read of unwritten device memory")
        operands = operands[1:]
    for operand in operands:
        operand.check_written()
    if function.__name__ == "__call__" and function.__self__ is np.matmul:
        result = _as_cublas_rounds(result, operands)
    return upload(result)


def _check_arrays_only(name, arguments):
    """Where NumPy would convert a scalar or a list, CuPy fails."""
    arrays = {"where": arguments[:1], "stack": arguments[0], "concatenate": arguments[0]}
    if not all(isinstance(x, DeviceArray) for x in arrays.get(name, ())):
        raise HostAccess(f"CuPy's {name} needs device arrays")


def _as_cublas_rounds(product, operands):
    """NumPy returns a product of bfloat16 matrices in float32; CuPy in bfloat16."""
    is_bfloat16 = all(x.dtype == ml_dtypes.bfloat16 for x in operands)
    return product.astype(ml_dtypes.bfloat16) if is_bfloat16 else product


def _asarray(value, dtype=None):
    if not isinstance(value, DeviceArray):
        raise HostAccess(f"asarray would copy a {type(value).__name__} to the GPU")
    return value if dtype is None else value.astype(dtype, copy=False)


xp = SimpleNamespace(
    empty=empty,
    asarray=_asarray,
    **{name: getattr(np, name) for name in _UFUNCS},  # they come back through __array_ufunc__
    **{name: functools.partial(_call, getattr(np, name)) for name in _FUNCTIONS},
)
