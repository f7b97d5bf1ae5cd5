"""Dice with a sigmoid, on the tiles of the pointwise loop. Its passes are those of `dice.py`."""

from numba import float64, uint8

from rawmask._backends.cpu.by_index import add_by_index, field_of, spread_by_index
from rawmask._backends.cpu.dice import chunk_range
from rawmask._backends.cpu.intrinsics import fill
from rawmask._backends.cpu.pointwise import fetch_part, first_outside_domain
from rawmask._backends.cpu.scratch import scratch
from rawmask._backends.cpu.selection import select
from rawmask._backends.cpu.tiles import PART, SPARE, TILE, gather, read_reals
from rawmask._backends.cpu.transposition import PITCH
from rawmask._backends.jit import inline, interleaved
from rawmask._backends.jit.dice import sigmoid_gradient, sigmoid_terms
from rawmask._backends.jit.intrinsics import advanced, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Storage, Traits
from rawmask._backends.jit.summary import partial_at
from rawmask._problem.record import DICE_FIELDS, KEPT, CallRecord

# A tile's arrays lie in one buffer, so that LLVM knows them to be apart. The first five hold the
# terms of the DICE_FIELDS, or their gradients.
TP, FP, FN, COST, WEIGHT, X, Y = range(0, 7 * PITCH, PITCH)


@interleaved
def _terms(count: int, tile: Pointer) -> None:
    for i in range(min(count, PART)):
        weight, (tp, fp, fn, cost) = tile[WEIGHT + i], sigmoid_terms(tile[X + i], tile[Y + i])
        tile[TP + i], tile[FP + i] = weight * tp, weight * fp
        tile[FN + i], tile[COST + i] = weight * fn, weight * cost


@interleaved
def _gradients(count: int, tile: Pointer, out: Pointer, storage: Storage) -> None:
    for i in range(min(count, PART)):
        x, y, weight = tile[X + i], tile[Y + i], tile[WEIGHT + i]
        grad = sigmoid_gradient(x, y, tile[TP + i], tile[FP + i], tile[FN + i], tile[COST + i])
        out[i] = storage.narrow(weight * grad if weight else weight)


@inline
def sigmoid_dice(
    call: CallRecord, first: int, last: int, formula: Traits, storage: Storage
) -> None:
    real, element, zero = storage.real, storage.element, storage.real(0)
    states = local_array(uint8, TILE)
    weights = local_array(float64, TILE)
    tile = scratch(call, real, 0)
    spare_inputs, spare_targets = local_array(element, TILE), local_array(float64, SPARE)
    fill(weights, TILE, 1.0)
    for chunk in range(first, last):
        partial, (sample, begin, end) = partial_at(call, chunk), chunk_range(call, chunk)
        partial.total, partial.invalid = 0.0, 0
        for start in range(begin, end, TILE):
            count = min(TILE, end - start)
            select(call, start, count, states, weights)
            inputs = pointer(gather(call.input, 0, start, count, spare_inputs), element)
            targets = read_reals(call.target, 0, start, count, spare_targets, storage)
            for i in range(count):  # a masked element becomes zeros, with a weight of 0
                x = storage.widen(inputs[i])
                y = targets[i]
                weight = real(weights[i])
                is_kept = states[i] == KEPT
                tile[X + i], tile[Y + i] = x if is_kept else zero, y if is_kept else zero
                tile[WEIGHT + i] = weight if is_kept else zero

            if call.is_backward:
                for field in range(DICE_FIELDS - 1):
                    of = advanced(
                        pointer(call.table_gradient, real),
                        (sample * DICE_FIELDS + field) * call.indices,
                    )
                    spread_by_index(call, of, start, count, advanced(tile, field * PITCH))
            for part in range(0, count, PART):
                fetch_part(call, start + TILE + part)
                if call.is_backward:
                    out = pointer(call.gradient.address + (start + part) * storage.size, element)
                    _gradients(count - part, advanced(tile, part), out, storage)
                else:
                    _terms(count - part, advanced(tile, part))
            if call.is_backward:
                continue
            for field in range(DICE_FIELDS):
                sums = field_of(call, chunk, DICE_FIELDS, field)
                add_by_index(call, sums, start, count, advanced(tile, field * PITCH))
            bad = first_outside_domain(formula, storage, count, (states, inputs, targets, targets))
            if bad < TILE and not partial.invalid:
                partial.invalid = 1 + start + bad
