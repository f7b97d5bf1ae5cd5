"""The counting pass, and the short sum over the chunks that follows each pass."""

from numba import float64, int32, uint8

from rawmask._backends.cpu.by_index import add_tile, field_of, has_one_index
from rawmask._backends.cpu.intrinsics import add_in_any_order, fill
from rawmask._backends.cpu.selection import select
from rawmask._backends.cpu.tiles import TILE, fetch_ahead, read_float64
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import SUMMARY, local_array, pointer, record_at
from rawmask._backends.jit.kinds import Pointer, Storage, Traits
from rawmask._backends.jit.operands import allows, class_weight_of, locate, quotient
from rawmask._backends.jit.summary import close_sequence, partial_at, write_summary
from rawmask._problem.record import (
    BAD,
    BAD_DATA,
    COUNT,
    DROPPED,
    INDEX_FIELDS,
    KEPT,
    MASKED,
    WEIGHT,
    CallRecord,
    Partial,
)


@inline
def _resolve_rows(
    call: CallRecord, start: int, count: int, states: Pointer, weights: Pointer, labels: Pointer
) -> None:
    """Leave one int32 for each row, so that the softmax loops need not know about masks."""
    numbers = local_array(float64, TILE)
    if call.has_labels:
        read_float64(call.target, start, count, numbers)
    else:
        fill(numbers, count, 0.0)
    classes = float64(call.classes)
    for i in range(count):
        in_range = (numbers[i] >= 0) & (numbers[i] < classes)
        label = int32(numbers[i] if in_range else 0.0)
        state = BAD_DATA if (states[i] == KEPT) & (label != numbers[i]) else states[i]
        states[i] = state
        labels[i] = label if state == KEPT else MASKED if state == DROPPED else BAD
    for i in range(count if call.class_weight.address else 0):
        weights[i] *= class_weight_of(call, max(labels[i], 0), float64)


@inline
def _check_labels(
    call: CallRecord, start: int, count: int, states: Pointer, labels: Pointer
) -> None:
    mask = call.class_mask
    for i in range(count):
        if labels[i] >= 0 and not allows(mask, locate(mask, start + i), labels[i]):
            labels[i], states[i] = BAD, BAD_DATA


@inline
def _note_first_bad(partial: Partial, start: int, count: int, states: Pointer) -> None:
    seen = uint8(0)
    for i in range(count):
        seen = uint8(seen | states[i])
    if seen & BAD_DATA:
        for i in range(count):
            if states[i] == BAD_DATA and not partial.invalid:
                partial.invalid = 1 + start + i


@inline
def _kept_weight(states: Pointer, weights: Pointer, begin: int, end: int) -> float:
    total = 0.0
    for i in range(begin, end):
        weight = weights[i]
        total = add_in_any_order(total, weight if states[i] == KEPT else 0.0)
    return total


@inline
def count_tile(
    call: CallRecord,
    chunk: int,
    tile: tuple[int, int, int],
    states: Pointer,
    weights: Pointer,
    formula: Traits,
) -> None:
    """`tile` is its start, its length, and how many it keeps."""
    (start, count, kept), partial = tile, partial_at(call, chunk)
    is_weighted = call.sample_weight.address or call.class_weight.address
    weight = _kept_weight(states, weights, 0, count) if is_weighted else kept
    _note_first_bad(partial, start, count, states)
    partial.weight, partial.count = partial.weight + weight, partial.count + kept
    if not formula.by_index:
        return
    add_tile(call, field_of(call, chunk, INDEX_FIELDS, COUNT), start, count, states, kept)
    if is_weighted:  # otherwise the weights are the counts
        for i in range(0 if has_one_index(call, start, count) else count):
            weights[i] = weights[i] if states[i] == KEPT else 0.0
        add_tile(call, field_of(call, chunk, INDEX_FIELDS, WEIGHT), start, count, weights, weight)


@inline
def count_rows(
    call: CallRecord, chunk: int, start: int, count: int, labels: Pointer, formula: Traits
) -> None:
    """For a loop that counts by itself: one tile's part of the pass, which also fills `labels`."""
    states, weights, target = local_array(uint8, TILE), local_array(float64, TILE), call.target
    if call.sample_weight.address or call.class_weight.address:
        fill(weights, count, 1.0)
    kept = select(call, start, count, states, weights)
    fetch_ahead(locate(target, start + count), count * target.itemsize)
    _resolve_rows(call, start, count, states, weights, labels)
    count_tile(call, chunk, (start, count, kept), states, weights, formula)


@inline
def count_chunks(
    call: CallRecord, first: int, last: int, formula: Traits, storage: Storage
) -> None:
    """With `sequence_mean`, a chunk holds whole sequences."""
    states, weights = local_array(uint8, TILE), local_array(float64, TILE)
    is_weighted = call.sample_weight.address or call.class_weight.address or call.sequence_scales
    for chunk in range(first, last):
        partial, sequence_weight = partial_at(call, chunk), 0.0
        partial.weight, partial.count, partial.invalid = 0.0, 0, 0
        end = min((chunk + 1) * call.counting_chunk, call.positions)
        for start in range(chunk * call.counting_chunk, end, TILE):
            count = min(TILE, end - start)
            if is_weighted:
                fill(weights, count, 1.0)
            kept = select(call, start, count, states, weights)
            if formula.has_rows:
                labels = pointer(call.labels + 4 * start, int32)
                _resolve_rows(call, start, count, states, weights, labels)
                if formula.masks_labels:
                    _check_labels(call, start, count, states, labels)
            if not formula.has_sequences:
                count_tile(call, chunk, (start, count, kept), states, weights, formula)
                continue
            _note_first_bad(partial, start, count, states)
            partial.count += kept
            done = 0
            while done < count:
                sequence = quotient(start + done, call.sequence_length)
                boundary = (sequence + 1) * call.sequence_length - start
                sequence_weight += _kept_weight(states, weights, done, min(boundary, count))
                if boundary <= count:
                    partial.weight += close_sequence(call, sequence, sequence_weight)
                    sequence_weight = 0.0
                done = boundary


@inline
def add_chunks(
    call: CallRecord, has_losses: int, chunks: int, formula: Traits, storage: Storage
) -> int:
    """Write the summary, after the counting pass or after the loop. Returns its `invalid`."""
    summary = record_at(call.summary, SUMMARY)
    total, weight, count, invalid = 0.0, 0.0, 0, 0
    for chunk in range(chunks):
        partial = partial_at(call, chunk)
        total, weight, count = total + partial.total, weight + partial.weight, count + partial.count
        invalid = invalid or partial.invalid
    if has_losses and not call.counts_in_loop:
        weight, count = summary.weight, summary.count
        if summary.invalid and not 0 < invalid < summary.invalid:
            invalid = summary.invalid
    write_summary(call, total if has_losses else 0.0, weight, count, invalid)
    return invalid
