"""The softmax loop for long rows: one row at a time, with vectors along the classes.

A row is read from memory once, while the exponentials of the row before it are computed. Its
maximum, sum and gradient then find it in the cache.
"""

from numba import float64, int32, int64, uint64

from rawmask._backends.cpu.by_index import totals_of
from rawmask._backends.cpu.row_passes import (
    Visit,
    find_class,
    row_maximum,
    scan,
    write_gradient,
)
from rawmask._backends.cpu.row_tiles import allowed_classes
from rawmask._backends.cpu.scratch import scratch
from rawmask._backends.cpu.tiles import copy_strided
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import address_of, local_array, pointer
from rawmask._backends.jit.kinds import Storage, Traits
from rawmask._backends.jit.logits import logit_of, transform_of
from rawmask._backends.jit.operands import allows, index_of, locate, real_or, row_weight
from rawmask._backends.jit.softmax import (
    evaluate_row,
    fill_stats,
    nothing_saved,
    row_gradient,
    save_row,
    saved_row,
    write_stats,
)
from rawmask._backends.jit.summary import gradient_scale, partial_at
from rawmask._problem.record import CallRecord


@inline
def next_kept(call: CallRecord, row: int, end: int) -> int:
    """The next row that will be read; this one, if there is none."""
    for later in range(row + 1, end):
        if pointer(call.labels, int32)[later] >= 0:
            return later
    return row


@inline
def clear_gradient(call: CallRecord, row: int) -> None:
    zero, out = local_array(uint64, 1), call.gradient
    zero[0] = 0
    copy_strided(locate(out, row), out.step, address_of(zero), 0, call.classes, out.itemsize)


@inline
def rows(call: CallRecord, first: int, last: int, formula: Traits, storage: Storage) -> None:
    real, scale = storage.real, gradient_scale(call)
    terms, end = scratch(call, real, 0), min(last * call.chunk, call.positions)
    for chunk in range(first, last):
        partial = partial_at(call, chunk)
        partial.total, partial.invalid = 0.0, 0
        for row in range(chunk * call.chunk, min((chunk + 1) * call.chunk, end)):
            label = int64(pointer(call.labels, int32)[row])
            if label < 0:
                if call.values:
                    pointer(call.values, real)[row] = 0
                if formula.has_entropy and call.values:
                    fill_stats(call, row, real(0))
                if call.saved_rows and not call.is_backward:
                    save_row(call, row, nothing_saved(real))
                if call.gradient.address and not call.is_cleared:
                    clear_gradient(call, row)
                continue

            weight, classes = row_weight(call, row, float64), allowed_classes(call, row, formula)
            # A backward pass finds long rows saved.
            is_saved, stored_maximum = call.is_backward and call.saved_rows, real(0)
            if formula.is_soft or not is_saved:
                stored_maximum = row_maximum(call, row, formula, storage)
            if formula.is_soft:
                label = find_class(call, row, stored_maximum, formula, storage)
            visit = Visit(row, label, classes, terms, locate(call.input, next_kept(call, row, end)))
            if is_saved:
                saved = saved_row(call, row, real)
            else:
                maximum, _ = logit_of(stored_maximum, transform_of(call, real), formula)
                found, is_bad = scan(call, visit, maximum, formula, storage)
                loss, saved = evaluate_row(call, formula, found, classes)
                partial.total += weight * loss
                if formula.by_index:
                    totals_of(call, chunk)[index_of(call, row)] += weight * loss
                if formula.masks_classes and formula.has_labels:
                    is_bad |= not allows(call.class_mask, locate(call.class_mask, row), label)
                if (is_bad or not classes) and not partial.invalid:
                    partial.invalid = 1 + row
                if call.values:
                    pointer(call.values, real)[row] = weight * loss
                if formula.has_entropy and call.values:
                    is_first = found.label_logit == maximum and label == find_class(
                        call, row, stored_maximum, formula, storage
                    )
                    write_stats(call, row, found, is_first, formula)
                if call.saved_rows:
                    save_row(call, row, saved)
            if call.gradient.address:
                grad_factor = real(weight * scale * real_or(call.upstream, row, 1.0))
                grad = row_gradient(call, row, saved, grad_factor, formula)
                write_gradient(call, visit, grad, formula, storage)
