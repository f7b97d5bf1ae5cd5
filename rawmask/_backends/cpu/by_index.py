"""Between a tile of positions and a table with an entry for each index of one of their axes."""

from numba import float64

from rawmask._backends.cpu.intrinsics import add_in_any_order, fill
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import advanced, local_array, pointer, quotient
from rawmask._backends.jit.kinds import Pointer
from rawmask._backends.jit.operands import index_of
from rawmask._problem.record import INDEX_FIELDS, TOTAL, CallRecord

FOLDED, _STRIP_ROOM = 128, 256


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
def _add_in_turn(call: CallRecord, sums: Pointer, index: int, count: int, terms: Pointer) -> None:
    """Each term has the next index, so the vectors run across the indices."""
    done = 0
    while done < count:
        run = min(count - done, call.indices - index)
        for i in range(run):
            sums[index + i] += terms[done + i]
        index, done = 0, done + run


@inline
def _add_along_last_axis(
    call: CallRecord, sums: Pointer, index: int, count: int, terms: Pointer
) -> None:
    """A few indices would not fill the vectors. So the tile is first folded into a short strip."""
    if call.indices >= FOLDED:
        _add_in_turn(call, sums, index, count, terms)
        return
    strip, period = local_array(float64, _STRIP_ROOM), call.indices
    while period < FOLDED:
        period *= 2
    period = min(period, count)
    fill(strip, period, 0.0)
    for done in range(0, count, period):
        for i in range(min(period, count - done)):
            strip[i] += terms[done + i]
    _add_in_turn(call, sums, index, period, strip)


@inline
def add_by_index(call: CallRecord, sums: Pointer, start: int, count: int, terms: Pointer) -> None:
    index, done, run = index_of(call, start), 0, _left_in_run(call, start)
    if call.index_run == 1:
        _add_along_last_axis(call, sums, index, count, terms)
        return
    while done < count:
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
        if call.index_run == 1 and done < call.indices:
            run = min(count, call.indices) - done
            run = min(run, call.indices - index)
            for i in range(run):
                out[done + i] = values[index + i]
            index, done = 0, done + run
            continue
        if call.index_run == 1:  # it repeats from here on
            run = min(done, count - done)
            for i in range(run):
                out[done + i] = out[i]
            done += run
            continue
        fill(advanced(out, done), min(run, count - done), values[index])
        index, done, run = index + 1 if index + 1 < call.indices else 0, done + run, call.index_run
