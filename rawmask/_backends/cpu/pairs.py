"""The loop for two rows at once: a student's and a teacher's logits, or two vectors' cosine.

A pair is read from memory once, during the sums of the pair before it. Its passes find it in the
cache.
"""

from numba import float64, int32

from rawmask._backends.cpu.by_index import totals_of
from rawmask._backends.cpu.intrinsics import add_in_any_order, larger
from rawmask._backends.cpu.row_passes import row_maximum
from rawmask._backends.cpu.row_tiles import allowed_classes, exclude, logits_at, reals_at
from rawmask._backends.cpu.rows import clear_gradient, next_kept
from rawmask._backends.cpu.scratch import scratch
from rawmask._backends.cpu.tiles import PART, SPARE, TILE, copy_strided, fetch_ahead
from rawmask._backends.jit import inline, interleaved
from rawmask._backends.jit import pairs as formulas
from rawmask._backends.jit.elementary import INFINITY
from rawmask._backends.jit.intrinsics import address_of, advanced, local_array, pointer
from rawmask._backends.jit.kinds import Pointer, Real, Storage, Traits
from rawmask._backends.jit.logits import logit_of, teachers_transform, transform_of
from rawmask._backends.jit.operands import index_of, locate, parameters_of, real_or, row_weight
from rawmask._backends.jit.pairs import Moments, PairGradient
from rawmask._backends.jit.summary import gradient_scale, partial_at
from rawmask._problem.record import CallRecord, Operand

# A tile's arrays lie in one buffer, so that LLVM knows them to be apart.
X, Y, DERIVATIVE = range(0, 3 * (TILE + 16), TILE + 16)


@inline
def _load(
    call: CallRecord, row: int, start: int, tile: Pointer, formula: Traits, storage: Storage
) -> int:
    """Both rows' logits, and the first one's derivatives. Returns their number."""
    real, count = storage.real, min(TILE, call.classes - start)
    x = logits_at(call, row, start, count, local_array(storage.element, TILE), formula, storage)
    y = reals_at(call.target, row, start, count, local_array(float64, SPARE), storage)
    own, teachers = transform_of(call, real), teachers_transform(call, real)
    for i in range(count):
        tile[X + i], tile[DERIVATIVE + i] = logit_of(storage.widen(x[i]), own, formula)
        tile[Y + i] = logit_of(y[i], teachers, formula.teacher)[0]
    if formula.masks_classes:
        exclude(call, row, start, count, advanced(tile, Y), advanced(tile, Y), real(-INFINITY))
    return count


@inline
def _maxima(call: CallRecord, row: int, formula: Traits, storage: Storage) -> tuple[Real, Real]:
    """Every transform keeps the order, so only the largest stored numbers need one."""
    real, spare = storage.real, local_array(float64, SPARE)
    top_x, top_y = row_maximum(call, row, formula, storage), real(-INFINITY)
    for start in range(0, call.classes, TILE):
        count = min(TILE, call.classes - start)
        y = reals_at(call.target, row, start, count, spare, storage)
        if formula.masks_classes:
            allowed = local_array(real, TILE)
            exclude(call, row, start, count, y, allowed, real(-INFINITY))
            y = allowed
        for i in range(count):
            top_y = larger(top_y, y[i])
    top_x, _ = logit_of(top_x, transform_of(call, real), formula)
    return top_x, logit_of(top_y, teachers_transform(call, real), formula.teacher)[0]


@inline
def _fetch(operand: Operand, row: int, start: int, count: int) -> None:
    if operand.step == operand.itemsize:
        fetch_ahead(locate(operand, row) + start * operand.step, count * operand.step)


@interleaved
def _sums(tile: Pointer, count: int, top_x: Real, top_y: Real, formula: Traits) -> tuple[Real, ...]:
    sum_x = sum_y = cross = type(top_x)(0)
    for i in range(count):
        a, b, c = formulas.terms(tile[X + i], tile[Y + i], top_x, top_y, formula)
        sum_x, sum_y = add_in_any_order(sum_x, a), add_in_any_order(sum_y, b)
        cross = add_in_any_order(cross, c)
    return sum_x, sum_y, cross


@interleaved
def _mixture(tile: Pointer, count: int, pair: PairGradient, beta: Real) -> tuple[Real, Real]:
    student = teacher = type(beta)(0)
    for i in range(count):
        a, b, _ = formulas.from_mixture(tile[X + i], tile[Y + i], pair, beta)
        student, teacher = add_in_any_order(student, a), add_in_any_order(teacher, b)
    return student, teacher


@inline
def _evaluate(
    call: CallRecord, row: int, upcoming: int, tile: Pointer, formula: Traits, storage: Storage
) -> tuple[Real, PairGradient]:
    real = storage.real
    top_x = top_y = real(0)
    if not formula.is_cosine:
        top_x, top_y = _maxima(call, row, formula, storage)

    sum_x = sum_y = cross = 0.0
    for start in range(0, call.classes, TILE):
        count = _load(call, row, start, tile, formula, storage)
        for part in range(0, count, PART):
            _fetch(call.input, upcoming, start + part, min(PART, count))
            _fetch(call.target, upcoming, start + part, min(PART, count))
            a, b, c = _sums(advanced(tile, part), min(PART, count - part), top_x, top_y, formula)
            sum_x, sum_y, cross = sum_x + a, sum_y + b, cross + c
    eps, beta = parameters_of(call, real)[:2]
    found = Moments(top_x, top_y, real(sum_x), real(sum_y), real(cross))
    loss, pair = formulas.conclude(found, eps, formula)
    if not formula.is_mixture:
        return loss, pair

    student = teacher = 0.0
    for start in range(0, call.classes, TILE):
        a, b = _mixture(tile, _load(call, row, start, tile, formula, storage), pair, beta)
        student, teacher = student + a, teacher + b
    return formulas.with_mixture(pair, real(student), real(teacher), beta)


@interleaved
def _gradients(
    tile: Pointer,
    count: int,
    out: Pointer,
    pair: PairGradient,
    beta: Real,
    grad_factor: Real,
    formula: Traits,
    storage: Storage,
) -> None:
    for i in range(count):
        gradient = formulas.gradient_at(tile[X + i], tile[Y + i], pair, beta, formula)
        out[i] = storage.narrow(gradient * grad_factor * tile[DERIVATIVE + i])


@inline
def _write_gradient(
    call: CallRecord,
    row: int,
    pair: PairGradient,
    grad_factor: Real,
    tile: Pointer,
    formula: Traits,
    storage: Storage,
) -> None:
    size, step, spare = storage.size, call.gradient.step, local_array(storage.element, TILE)
    beta = parameters_of(call, storage.real)[1]
    for start in range(0, call.classes, TILE):
        count = _load(call, row, start, tile, formula, storage)
        address = locate(call.gradient, row) + start * step
        out = pointer(address, storage.element) if step == size else spare
        _gradients(tile, count, out, pair, beta, grad_factor, formula, storage)
        if formula.masks_classes:
            exclude(call, row, start, count, out, out, storage.element(0))
        if step != size:
            copy_strided(address, step, address_of(out), size, count, size)


@inline
def pairs(call: CallRecord, first: int, last: int, formula: Traits, storage: Storage) -> None:
    real, scale, labels = storage.real, gradient_scale(call), pointer(call.labels, int32)
    tile, end = scratch(call, real, 0), min(last * call.chunk, call.positions)
    for chunk in range(first, last):
        partial = partial_at(call, chunk)
        partial.total, partial.invalid = 0.0, 0
        for row in range(chunk * call.chunk, min((chunk + 1) * call.chunk, end)):
            is_kept, weight = labels[row] >= 0, row_weight(call, row, float64)
            term, pair = 0.0, formulas.nothing_saved(real)
            if call.is_backward and call.saved_rows:
                pair = formulas.saved_row(call, row, real)
            elif is_kept:
                if not allowed_classes(call, row, formula) and not partial.invalid:
                    partial.invalid = 1 + row
                loss, pair = _evaluate(call, row, next_kept(call, row, end), tile, formula, storage)
                term = weight * loss
            partial.total += term
            if formula.by_index:
                totals_of(call, chunk)[index_of(call, row)] += term
            if call.values:
                pointer(call.values, real)[row] = term
            if call.saved_rows and not call.is_backward:
                formulas.save_row(call, row, pair)
            if call.gradient.address and is_kept:
                grad_factor = real(weight * scale * real_or(call.upstream, row, 1.0))
                _write_gradient(call, row, pair, grad_factor, tile, formula, storage)
            elif call.gradient.address and not call.is_cleared:
                clear_gradient(call, row)
