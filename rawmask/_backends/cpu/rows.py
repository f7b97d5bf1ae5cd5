"""The softmax loop for long rows: one row at a time, with vectors along the classes.

A row is read from memory once, while the exponentials of the row before it are computed. Its
maximum, sum and gradient then find it in the cache.
"""

from typing import Any

from numba import float64, int32, int64, uint64

from rawmask._backends.cpu.row_passes import (
    TERMS_AND_SPARE,
    Visit,
    find_class,
    row_maximum,
    scan,
    write_gradient,
)
from rawmask._backends.cpu.tiles import copy_strided
from rawmask._backends.jit import Record, inline
from rawmask._backends.jit.intrinsics import address_of, local_array, pointer
from rawmask._backends.jit.logits import logit_of, transform_of
from rawmask._backends.jit.operands import locate, real_or, row_weight
from rawmask._backends.jit.softmax import evaluate_row, no_slope, save_slope, saved_slope, scaled
from rawmask._backends.jit.summary import gradient_scale, partial_at


@inline
def _next_kept(call: Record, row: int, end: int) -> int:
    """The address of the next row that will be read; this one's, if there is none."""
    for later in range(row + 1, end):
        if pointer(call.labels, int32)[later] >= 0:
            return locate(call.input, later)
    return locate(call.input, row)


@inline
def _clear_gradient(call: Record, row: int) -> None:
    zero, out = local_array(uint64, 1), call.gradient
    zero[0] = 0
    copy_strided(locate(out, row), out.step, address_of(zero), 0, call.classes, out.itemsize)


@inline
def rows(call: Record, first: int, last: int, formula: Any, storage: Any) -> None:
    real, scale = storage.real, gradient_scale(call)
    terms, end = local_array(real, TERMS_AND_SPARE), min(last * call.chunk, call.positions)
    for chunk in range(first, last):
        partial = partial_at(call, chunk)
        partial.total, partial.invalid = 0.0, 0
        for row in range(chunk * call.chunk, min((chunk + 1) * call.chunk, end)):
            label = int64(pointer(call.labels, int32)[row])
            if label < 0:
                if call.values:
                    pointer(call.values, real)[row] = 0
                if call.slopes and not call.is_backward:
                    save_slope(call, row, no_slope(real))
                if call.gradient.address and not call.is_cleared:
                    _clear_gradient(call, row)
                continue

            logits, weight = locate(call.input, row), row_weight(call, row, float64)
            # A backward pass finds the slopes of long rows saved.
            has_saved_slope, stored_maximum = call.is_backward and call.slopes, real(0)
            if formula.is_soft or not has_saved_slope:
                stored_maximum = row_maximum(call, logits, storage)
            if formula.is_soft:
                label = find_class(call, logits, stored_maximum, storage)
            visit = Visit(row, label, terms, _next_kept(call, row, end))
            if has_saved_slope:
                slope = saved_slope(call, row, real)
            else:
                maximum, _ = logit_of(stored_maximum, transform_of(call, real), formula)
                found, is_bad = scan(call, visit, maximum, formula, storage)
                loss, slope = evaluate_row(call, formula, found)
                partial.total += weight * loss
                if is_bad and not partial.invalid:
                    partial.invalid = 1 + row
                if call.values:
                    pointer(call.values, real)[row] = weight * loss
                if call.slopes:
                    save_slope(call, row, slope)
            if call.gradient.address:
                gain = real(weight * scale * real_or(call.upstream, row, 1.0))
                write_gradient(call, visit, scaled(slope, gain), formula, storage)
