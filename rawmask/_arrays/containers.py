"""What NumPy's masked arrays, netCDF4, pandas, Arrow and xarray know beyond their numbers.

They are recognised by their attributes, so none of those libraries is imported.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rawmask._arrays.errors import ShapeError, warn

if TYPE_CHECKING:
    from pandas import Index
    from xarray import DataArray

Split = tuple[np.ndarray, np.ndarray | None]  # the numbers, and True where one is missing
_PLAIN = (int, float, np.generic)
_BY_CLASS = ("class_weight", "class_mask", "pos_weight", "linear_bias", "teacher_bias")


def is_arrow(value: object) -> bool:
    return hasattr(value, "__arrow_c_array__") or hasattr(value, "__arrow_c_stream__")


def split_missing(value: Any) -> Split:
    """The second result is None if this kind of container marks nothing as missing."""
    if isinstance(value, list | tuple):
        if all(issubclass(x, _PLAIN) or x is np.ndarray for x in set(map(type, value))):
            return np.asarray(value), None
        return _stacked([split_missing(x) for x in value])
    if hasattr(getattr(value, "dtype", None), "numpy_dtype"):  # one of pandas' nullable dtypes
        dtype, missing = value.dtype.numpy_dtype, np.asarray(value.isna())
        return value.to_numpy(dtype, na_value=np.zeros((), dtype).item()), missing
    if is_arrow(value) and hasattr(value, "is_null"):
        missing = np.asarray(value.is_null())
        if not missing.any():
            return np.asarray(value), missing
        present = np.asarray(value.filter(~missing))
        numbers = np.zeros(len(missing), present.dtype)
        numbers[~missing] = present
        return numbers, missing
    if columns := _columns(value):
        numbers, marks = _stacked([split_missing(x) for x in columns])
        return numbers.T, None if marks is None else marks.T
    if isinstance(getattr(value, "_meta", None), np.ma.MaskedArray):  # Dask would drop the mask
        value = value.compute()
    array = np.asanyarray(value)
    is_masked = isinstance(array, np.ma.MaskedArray)
    return np.asarray(array), np.ma.getmaskarray(array) if is_masked else None


def _columns(table: Any) -> list[object]:
    """Of a table that can have missing values."""
    if hasattr(table, "iloc") and table.ndim == 2:
        is_nullable = any(hasattr(x, "numpy_dtype") for x in table.dtypes)
        return [column for _, column in table.items()] if is_nullable else []
    iterate = getattr(table, "itercolumns", None) or getattr(table, "iter_columns", None)
    return list(iterate()) if iterate and is_arrow(table) else []


def _stacked(parts: list[Split]) -> Split:
    if all(marks is None for _, marks in parts):
        return np.asarray([x for x, _ in parts]), None
    # `numpy.ma.masked` is a float, which must not turn the labels around it into floats.
    numbers = [x if m is None or x.ndim or not m else np.False_ for x, m in parts]
    marks = [np.zeros(x.shape, bool) if m is None else m for x, m in parts]
    return np.asarray(numbers), np.asarray(marks)


def check_labelled_axes(values: Mapping[str, Any]) -> None:
    """rawmask pairs elements by position, so labels in different orders would mean wrong pairs."""
    named = {name: x for name, x in values.items() if type(getattr(x, "dims", None)) is tuple}
    for pair in itertools.combinations(named.items(), 2):
        _check_xarrays(*pair[0], *pair[1])
    indexed = {
        name: {"columns": x.index}
        if x.ndim == 1 and name in _BY_CLASS
        else dict(zip(("index", "columns"), x.axes, strict=False))
        for name, x in values.items()
        if hasattr(x, "iloc")
    }
    for (first, ours), (name, theirs) in itertools.combinations(indexed.items(), 2):
        for axis in sorted(ours.keys() & theirs.keys()):
            if _is_reordered(ours[axis], theirs[axis]):
                keyword = "index" if values[name].ndim == 1 else axis
                warn(
                    f"{name} has the labels of {first}'s {axis} in another order, but rawmask "
                    f"pairs them by position. Pass {name}.reindex({keyword}={first}.{axis})."
                )


def _check_xarrays(first: str, ours: DataArray, name: str, theirs: DataArray) -> None:
    shared = [dim for dim in ours.dims if dim in theirs.dims]
    places = [[x.dims.index(dim) for dim in shared] for x in (ours, theirs)]
    if places[1] != (places[0] if ours.ndim == theirs.ndim else sorted(places[1])):
        order = ", ".join(map(repr, shared)) if len(shared) == theirs.ndim else ""
        fix = f"{name}.transpose({order})" if order else "transpose"
        raise ShapeError(
            f"{first} has the dimensions {ours.dims} but {name} has {theirs.dims}. Nothing is "
            f"aligned by name: put them in one order, with {fix}."
        )
    indexes = [getattr(x, "indexes", {}) for x in (ours, theirs)]
    for dim in (x for x in shared if x in indexes[0] and x in indexes[1]):
        a, b = (x[dim] for x in indexes)
        # A coordinate that was stored in float32 has other values, but still has a direction.
        if _is_reordered(a, b) or _direction(a) * _direction(b) < 0:
            raise ShapeError(
                f"{first} and {name} have the coordinate {dim!r} in different orders. Nothing is "
                f"aligned silently: pass {name}.reindex_like({first}), or .sortby({dim!r}) both."
            )


def _is_reordered(a: Index, b: Index) -> bool:
    if (len(a), a.nlevels) != (len(b), b.nlevels) or a.equals(b):
        return False
    if a.nlevels > 1 and a.names != b.names and set(a.names) == set(b.names):
        return True  # the same axes were stacked in another order
    return a.isin(b).all() and b.isin(a).all()


def _direction(index: Index) -> int:
    is_numeric = index.dtype.kind in "fiuMm"
    return index.is_monotonic_increasing - index.is_monotonic_decreasing if is_numeric else 0
