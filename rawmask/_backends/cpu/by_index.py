"""Between a tile of positions and a table with an entry for each index of one of their axes."""

from numba import float64

from rawmask._backends.cpu.intrinsics import add_in_any_order, fill
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import advanced, pointer, quotient
from rawmask._backends.jit.kinds import Pointer
from rawmask._backends.jit.operands import index_of
from rawmask._problem.record import INDEX_FIELDS, TOTAL, CallRecord


@inline
def field_of(call: CallRecord, chunk: int, fields: int, field: int) -> Pointer:
    """Each chunk has a table of its own, so the threads share nothing."""
    return advanced(pointer(call.piece_results, float64), (chunk * fields + field) * call.indices)


@inline
def _left_in_run(call: CallRecord, position: int) -> int:
    return (quotient(position, call.index_run) + 1) * call.index_run - position


@inline
def has_one_index(call: CallRecord, start: int, count: int) -> bool:
    return _left_in_run(call, start) >= count


@inline
def add_by_index(call: CallRecord, sums: Pointer, start: int, count: int, terms: Pointer) -> None:
    index, done, run = index_of(call, start), 0, _left_in_run(call, start)
    while done < count:
        if call.index_run == 1:  # the last axis: the vectors run across the indices
            run = min(count - done, call.indices - index)
            for i in range(run):
                sums[index + i] += terms[done + i]
            index, done = 0, done + run
            continue
        total = 0.0
        for i in range(done, min(done + run, count)):
            total = add_in_any_order(total, float64(terms[i]))
        sums[index] += total
        index, done, run = index + 1 if index + 1 < call.indices else 0, done + run, call.index_run


@inline
def add_tile(
    call: CallRecord, sums: Pointer, start: int, count: int, terms: Pointer, total: float
) -> None:
    """`total` is the sum of the terms."""
    if has_one_index(call, start, count):
        sums[index_of(call, start)] += total
    else:
        add_by_index(call, sums, start, count, terms)


@inline
def totals_of(call: CallRecord, chunk: int) -> Pointer:
    return field_of(call, chunk, INDEX_FIELDS, TOTAL)


@inline
def spread_by_index(
    call: CallRecord, values: Pointer, start: int, count: int, out: Pointer
) -> None:
    """Give each position its index's value."""
    index, done, run = index_of(call, start), 0, _left_in_run(call, start)
    while done < count:
        if call.index_run == 1:
            run = min(count - done, call.indices - index)
            for i in range(run):
                out[done + i] = values[index + i]
            index, done = 0, done + run
            continue
        fill(advanced(out, done), min(run, count - done), values[index])
        index, done, run = index + 1 if index + 1 < call.indices else 0, done + run, call.index_run
