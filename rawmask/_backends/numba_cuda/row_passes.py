"""A group's two passes over the classes of one row: the statistics, and the gradient.

Numba widens all integer arithmetic to 64 bits. The `int32` casts keep indices in one register.
"""

from typing import NamedTuple

from numba import cuda, float32, int32, int64, uint32

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import INFINITY
from rawmask._backends.jit.intrinsics import advanced, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.operands import allows, load_real, locate
from rawmask._backends.jit.softmax import RowGradient, adjusted_target, target_adjustment
from rawmask._backends.numba_cuda.intrinsics import keep_rolled, load_words, row_caches, store_words
from rawmask._backends.numba_cuda.partition import Partition, partition, single
from rawmask._backends.numba_cuda.reduce import any_in_warp
from rawmask._backends.numba_cuda.softmax import (
    Running,
    add_many,
    add_one,
    gradient_at,
    merge_group,
    nothing_seen,
)
from rawmask._backends.numba_cuda.storage import (
    MAX_WIDTH,
    load,
    load_vector,
    store,
    store_vector,
    unpack,
)
from rawmask._problem.record import FLOAT32, CallRecord, Operand

BATCH = 16  # elements that a thread has in flight; more would not fit 64 registers


class RowView(NamedTuple):
    logits: int
    weights: int  # the address of the soft targets or the class weights
    cache: int  # where the row's first classes are kept, from the start of shared memory
    label: int
    begin: int
    end: int
    cached: int
    flags: int  # the address of the class mask
    classes: int  # that it allows


@inline
def lane_of(call: CallRecord) -> int:
    return int32(cuda.threadIdx.x & int32(call.group - 1))


@inline
def piece_of(call: CallRecord, item: int) -> tuple[int, int, int]:
    """The row, and its classes `begin` to `end`, that `item` stands for."""
    row = item if call.pieces == 1 else int64(uint32(item) // uint32(call.pieces))  # few are split
    begin = (item - row * call.pieces) * call.piece_length
    return row, int32(begin), int32(min(begin + call.piece_length, call.classes))


@inline
def view_row(
    call: CallRecord,
    row: int,
    label: int,
    begin: int,
    end: int,
    cache: int,
    classes: int,
    formula: Traits,
    storage: Storage,
) -> RowView:
    """`cache` is negative for none."""
    logits = locate(call.input, row)
    weights = locate(call.target, row) if formula.is_soft else call.class_weight.address
    shift = logits & 15  # the copy has the alignment that the row has
    cached = int32(int32(call.group_cache_bytes - shift) // storage.size if cache >= 0 else 0)
    label = int32(-1 if formula.is_soft else label)
    flags = locate(call.class_mask, row) if formula.masks_classes else 0
    return RowView(
        logits, weights, int32(cache + shift), label, begin, end, cached, flags, int32(classes)
    )


@inline
def _cache(view: RowView) -> int:
    return row_caches() + uint32(view.cache)


@inline
def _weight(call: CallRecord, view: RowView, j: int, formula: Traits, storage: Storage) -> Real:
    operand = call.target if formula.is_soft else call.class_weight
    if not formula.weighs_classes or not operand.address:
        return storage.real(1)
    return load_real(operand, view.weights + j * operand.step, storage.real)


@inline
def _class_at(
    call: CallRecord, view: RowView, j: int, stored: Real, formula: Traits, storage: Storage
) -> tuple[Real, Real, bool]:
    """Its stored number and its weight under the class mask, and whether that allows it."""
    real, weight = storage.real, _weight(call, view, j, formula, storage)
    if formula.masks_classes and not allows(call.class_mask, view.flags, j):
        is_bad = formula.is_soft and weight > real(0)  # as a negative soft target is
        return real(-INFINITY), real(-1 if is_bad else 0), False
    if formula.adjusts_target:
        factor, offset = target_adjustment(call, j, view.classes, real)
        weight = adjusted_target(weight, factor, offset)
    return stored, weight, True


@inline
def _allows_vectors(call: CallRecord, operand: Operand, formula: Traits, storage: Storage) -> bool:
    """Weights of a rare type make the whole row go singly, which keeps the vector loops short."""
    if formula.masks_classes or formula.adjusts_target:
        return False
    weights = call.target if formula.is_soft else call.class_weight
    is_rare = weights.address != 0 and weights.kind != storage.kind and weights.kind != FLOAT32
    return operand.step == storage.size and not (formula.weighs_classes and is_rare)


@inline
def _weight_vector(
    call: CallRecord, view: RowView, j: int, out: Pointer, formula: Traits, storage: Storage
) -> None:
    operand = call.target if formula.is_soft else call.class_weight
    address = view.weights + j * operand.step
    if not formula.weighs_classes or not operand.address:
        for i in range(storage.vector.width):
            out[i] = 1
    elif operand.kind != storage.kind:
        for i in range(storage.vector.width):
            out[i], address = pointer(address, float32)[0], address + operand.step
    elif operand.step != storage.size or address & 15:
        for i in range(storage.vector.width):
            out[i], address = load(address, storage), address + operand.step
    else:
        load_vector(address, out, storage.vector)


@inline
def scan(call: CallRecord, view: RowView, formula: Traits, storage: Storage) -> Running:
    """Every thread of the group gets the statistics of the view's classes."""
    vector, group = storage.vector, int32(call.group)
    if formula.picks_label:
        zero = picked = storage.real(0)
        if lane_of(call) == 0 and view.label >= 0:
            picked = load(view.logits + view.label * call.input.step, storage)
        return Running(zero, picked, zero, zero, zero, zero, zero, zero)
    if not any_in_warp(view.begin < view.end):  # masked rows have nothing to merge
        return nothing_seen(storage)
    in_vectors = _allows_vectors(call, call.input, formula, storage)
    parts = partition(view.logits, in_vectors, view.begin, view.end, view.label, storage)
    seen, i = nothing_seen(storage), lane_of(call)
    while i < parts.singles:
        keep_rolled()
        j = single(parts, i, vector.width)
        element = pointer(view.logits + j * call.input.step, storage.element)[0]
        if j < view.cached:
            pointer(_cache(view), storage.element)[j] = element
        stored, weight, _ = _class_at(call, view, j, storage.widen(element), formula, storage)
        seen = add_one(call, seen, stored, weight, int32(j - view.label), formula)
        i = int32(i + group)

    batch = 1 if formula.weighs_classes or storage.size == 8 else BATCH // vector.width
    words, x = local_array(vector.word, BATCH), local_array(storage.real, MAX_WIDTH)
    weights, first = local_array(storage.real, MAX_WIDTH), lane_of(call)
    while first < parts.vectors:
        keep_rolled()
        for k in range(batch):
            v = int32(first + k * group)
            for word in range(vector.words):
                words[k * vector.words + word] = 0
            if v < parts.vectors and v != parts.label_vector:
                j = int32(parts.body + v * vector.width)
                load_words(view.logits + j * storage.size, words, k * vector.words, vector)
        for k in range(batch):
            v = int32(first + k * group)
            if v < parts.vectors and v != parts.label_vector:
                j = int32(parts.body + v * vector.width)
                if int32(j + vector.width) <= view.cached:
                    store_words(_cache(view) + j * storage.size, words, k * vector.words, vector)
                unpack(advanced(words, k * vector.words), x, vector)
                _weight_vector(call, view, j, weights, formula, storage)
                seen = add_many(call, seen, x, weights, vector.width, j < view.label, formula)
        first = int32(first + batch * group)
    return merge_group(seen, group, formula)


@inline
def _write_vectors(
    call: CallRecord,
    view: RowView,
    parts: Partition,
    gradient: int,
    grad: RowGradient,
    is_aligned: bool,
    formula: Traits,
    storage: Storage,
) -> None:
    vector, v = storage.vector, lane_of(call)
    x, weights = local_array(storage.real, MAX_WIDTH), local_array(storage.real, MAX_WIDTH)
    while v < parts.vectors:
        keep_rolled()
        if v != parts.label_vector:
            j = int32(parts.body + v * vector.width)
            is_cached = int32(j + vector.width) <= view.cached
            row, step = (
                (_cache(view), storage.size) if is_cached else (view.logits, call.input.step)
            )
            if is_aligned:
                load_vector(row + j * storage.size, x, vector)
            else:
                for i in range(vector.width):
                    x[i] = load(row + (j + i) * step, storage)
            _weight_vector(call, view, j, weights, formula, storage)
            for i in range(vector.width):
                x[i] = gradient_at(call, grad, x[i], weights[i], False, formula)
            store_vector(gradient + j * storage.size, x, 0, vector)
        v = int32(v + call.group)


@inline
def write_gradient(
    call: CallRecord,
    view: RowView,
    gradient: int,
    grad: RowGradient,
    formula: Traits,
    storage: Storage,
) -> None:
    """The vectors follow the gradient's alignment, which a sliced input need not share."""
    in_vectors = _allows_vectors(call, call.gradient, formula, storage)
    parts = partition(gradient, in_vectors, view.begin, view.end, view.label, storage)
    i = lane_of(call)
    while i < parts.singles:
        keep_rolled()
        j = single(parts, i, storage.vector.width)
        address = (
            _cache(view) + j * storage.size
            if j < view.cached
            else view.logits + j * call.input.step
        )
        x, weight, is_allowed = _class_at(call, view, j, load(address, storage), formula, storage)
        value = gradient_at(call, grad, x, weight, j == view.label, formula)
        store(gradient + j * call.gradient.step, value if is_allowed else storage.real(0), storage)
        i = int32(i + call.group)
    if call.input.step == storage.size and not (view.logits - gradient) & 15:
        _write_vectors(call, view, parts, gradient, grad, True, formula, storage)
    else:
        _write_vectors(call, view, parts, gradient, grad, False, formula, storage)


@inline
def fill_gradient(
    call: CallRecord, view: RowView, gradient: int, value: Real, storage: Storage
) -> None:
    """For a row that is masked, or bad. Its logits are not read."""
    vector, in_vectors = storage.vector, call.gradient.step == storage.size
    parts = partition(gradient, in_vectors, view.begin, view.end, int32(-1), storage)
    values, i, v = local_array(storage.real, MAX_WIDTH), lane_of(call), lane_of(call)
    for k in range(vector.width):
        values[k] = value
    while i < parts.singles:
        keep_rolled()
        store(gradient + single(parts, i, vector.width) * call.gradient.step, value, storage)
        i = int32(i + call.group)
    while v < parts.vectors:
        keep_rolled()
        store_vector(gradient + parts.body * storage.size + 16 * v, values, 0, vector)
        v = int32(v + call.group)
