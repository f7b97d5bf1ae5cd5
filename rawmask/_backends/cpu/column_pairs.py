"""The passes over one tile of the columns loop, for the losses on two rows."""

from collections.abc import Callable

from rawmask._backends.cpu.column_tiles import (
    BELOW_MAX_SUM,
    CLASSES_PER_SUM,
    DERIVATIVES,
    LABEL_LOGIT,
    LABEL_WEIGHT,
    LOSS,
    MAXIMUM,
    MOMENTS,
    OTHER_WEIGHT,
    OTHERS,
    PER_TERM,
    STRIP,
    Tile,
    gradient_line,
    input_line,
    later_class,
    next_share,
    store_line,
    target_line,
)
from rawmask._backends.cpu.intrinsics import choose, fill
from rawmask._backends.cpu.tiles import PART, TILE, fetch_ahead
from rawmask._backends.jit import inline, interleaved
from rawmask._backends.jit import pairs as formulas
from rawmask._backends.jit.elementary import INFINITY, ZERO
from rawmask._backends.jit.intrinsics import advanced, local_array
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.logits import logit_of, teachers_transform, transform_of
from rawmask._backends.jit.operands import parameters_of
from rawmask._backends.jit.pairs import Moments, PairGradient
from rawmask._problem.catalogue import CAPPED
from rawmask._problem.record import CallRecord

Y = MOMENTS  # from a class's line in the block to the second row's
_SUMS = 3 * STRIP
# The state's fields hold a slot's Moments, and then its PairGradient. PER_TERM is its grad factor.
TOP_X, TOP_Y, A, B, C, LOG_RATIO = (
    MAXIMUM,
    LABEL_LOGIT,
    OTHERS,
    LABEL_WEIGHT,
    OTHER_WEIGHT,
    BELOW_MAX_SUM,
)


@inline
def pair_at(state: Pointer, i: int) -> PairGradient:
    x = advanced(state, i)
    return PairGradient(x[TOP_X], x[TOP_Y], x[A], x[B], x[C], x[LOG_RATIO])


@inline
def _load(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """Fill the block with both rows, and find their maxima."""
    _, count, _, _, block, state, _, flags = tile
    own, teachers = transform_of(call, storage.real), teachers_transform(call, storage.real)
    for field in (TOP_X, TOP_Y):
        fill(advanced(state, field), count, -INFINITY)
    for j in range(call.classes):
        xs, ys = input_line(call, j, tile, storage), target_line(call, j, tile, storage)
        ahead, also = (
            later_class(call, call.input, j, tile),
            later_class(call, call.target, j, tile),
        )
        line, size = j * call.tile_width, call.target.itemsize
        for part in range(0, count, PART):
            fetch_ahead(ahead + part * storage.size, PART * storage.size if ahead else 0)
            fetch_ahead(also + part * size, PART * size if also else 0)
            for i in range(part, min(part + PART, count)):
                x, derivative = logit_of(storage.widen(xs[i]), own, formula)
                y, _ = logit_of(ys[i], teachers, formula.teacher)
                if formula.masks_classes:
                    is_allowed = flags[line + i] != 0
                    x, y = choose(is_allowed, x, -INFINITY), choose(is_allowed, y, -INFINITY)
                block[line + i], block[Y + line + i] = x + ZERO, y + ZERO  # which is no memcpy
                if formula.transform == CAPPED:
                    block[DERIVATIVES + line + i] = derivative
                if not formula.is_cosine:
                    state[TOP_X + i] = x if x > state[TOP_X + i] else state[TOP_X + i]
                    state[TOP_Y + i] = y if y > state[TOP_Y + i] else state[TOP_Y + i]


@interleaved
def _add_terms(x: Pointer, state: Pointer, sums: Pointer, beta: Real, formula: Traits) -> None:
    for i in range(STRIP):
        a, b, c = formulas.terms(x[i], x[Y + i], state[TOP_X + i], state[TOP_Y + i], formula)
        sums[i] += a
        sums[STRIP + i] += b
        sums[2 * STRIP + i] += c


@interleaved
def _add_mixture(x: Pointer, state: Pointer, sums: Pointer, beta: Real, formula: Traits) -> None:
    for i in range(STRIP):
        student, teacher, _ = formulas.from_mixture(x[i], x[Y + i], pair_at(state, i), beta)
        sums[i] += student
        sums[STRIP + i] += teacher


@inline
def _sum_strip(
    call: CallRecord, tile: Tile, i: int, add: Callable[..., None], totals: Pointer, formula: Traits
) -> None:
    """Three sums over the classes, for the slots from `i` on. Those past the tile go unused."""
    real, sizes = type(totals[0]), (call.input.itemsize, call.target.itemsize)
    sums, beta = local_array(real, _SUMS), parameters_of(call, real)[1]
    fill(totals, _SUMS, 0)
    for first in range(0, call.classes, CLASSES_PER_SUM):
        fill(sums, _SUMS, 0)
        for j in range(first, min(first + CLASSES_PER_SUM, call.classes)):
            fetch_ahead(next_share(call, call.input, j, tile) + i * sizes[0], STRIP * sizes[0])
            fetch_ahead(next_share(call, call.target, j, tile) + i * sizes[1], STRIP * sizes[1])
            x = advanced(tile.block, j * call.tile_width + i)
            add(x, advanced(tile.state, i), sums, beta, formula)
        for k in range(_SUMS):
            totals[k] += sums[k]


@interleaved
def _conclude(state: Pointer, sums: Pointer, eps: Real, formula: Traits) -> None:
    for i in range(STRIP):
        x = advanced(state, i)
        found = Moments(x[TOP_X], x[TOP_Y], sums[i], sums[STRIP + i], sums[2 * STRIP + i])
        x[LOSS], (_, _, x[A], x[B], x[C], x[LOG_RATIO]) = formulas.conclude(found, eps, formula)
        x[PER_TERM] = 1


@inline
def compute(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    """Each slot's loss and PairGradient."""
    _load(call, tile, formula, storage)
    real = storage.real
    (eps, beta), sums = parameters_of(call, real)[:2], local_array(real, _SUMS)
    for i in range(0, tile.length, STRIP):
        state = advanced(tile.state, i)
        _sum_strip(call, tile, i, _add_terms, sums, formula)
        _conclude(state, sums, eps, formula)
        if formula.is_mixture:
            _sum_strip(call, tile, i, _add_mixture, sums, formula)
            for k in range(STRIP):
                found = formulas.with_mixture(pair_at(state, k), sums[k], sums[STRIP + k], beta)
                state[LOSS + k], state[C + k] = found[0], found[1].centre


@interleaved
def _gradients(
    call: CallRecord, tile: Tile, line: int, out: Pointer, formula: Traits, storage: Storage
) -> None:
    _, count, _, _, block, state, labels, flags = tile
    beta, x = parameters_of(call, storage.real)[1], advanced(block, line)
    scale = transform_of(call, storage.real)[0] if formula.transforms else storage.real(1)
    for i in range(min(count, TILE)):
        grad = formulas.gradient_at(x[i], x[Y + i], pair_at(state, i), beta, formula)
        grad = (
            grad
            * state[PER_TERM + i]
            * (x[DERIVATIVES + i] if formula.transform == CAPPED else scale)
        )
        if formula.masks_classes:
            grad = choose(flags[line + i] != 0, grad, 0)
        out[i] = storage.narrow(choose(labels[i] >= 0, grad, 0))


@inline
def write_gradient(call: CallRecord, tile: Tile, formula: Traits, storage: Storage) -> None:
    for j in range(call.classes):
        out = gradient_line(call, j, tile, storage)
        _gradients(call, tile, j * call.tile_width, out, formula, storage)
        store_line(call, j, tile, out)
