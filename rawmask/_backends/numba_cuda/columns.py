"""The softmax loop for images (NCHW), with plain labels.

A thread owns a few adjacent pixels and walks over the classes, so a warp's accesses are
contiguous without a transpose.
"""

from typing import Any

from numba import cuda, int32

from rawmask._backends.numba_cuda.intrinsics import keep_rolled, local_like
from rawmask._backends.numba_cuda.reduce import finish
from rawmask._backends.numba_cuda.softmax import (
    add_one,
    conclude_row,
    gradient_at,
    nothing_seen,
    replayed_slope,
    with_gain,
)
from rawmask._backends.numba_cuda.storage import load_vector, store_vector
from rawmask._jit import Pointer, Record, inline
from rawmask._jit.intrinsics import local_array, pointer
from rawmask._jit.operands import locate
from rawmask._jit.softmax import Slope
from rawmask._record import MASKED

MAX_PIXELS = 4


@inline
def _conclude(
    i: int,
    total: float,
    call: Record,
    first: int,
    labels: Pointer,
    seen: Pointer,
    slopes: Pointer,
    formula: Any,
    storage: Any,
    gradient: bool,
) -> float:
    """Find pixel i's slope, and add its loss to `total`."""
    if gradient and call.replay:
        slopes[i] = replayed_slope(call, first + i, labels[i], storage.real)
    else:
        slopes[i], loss = conclude_row(call, first + i, labels[i], seen[i], True, formula)
        total += loss
    if gradient and labels[i] >= 0:
        slopes[i] = with_gain(call, first + i, slopes[i])
    return total


@inline
def columns(call: Record, formula: Any, storage: Any, gradient: bool) -> None:
    real, pixels, zero, one = storage.real, storage.pixels, storage.real(0), storage.real(1)
    replay = gradient and call.replay != 0
    labels, x = local_array(int32, MAX_PIXELS), local_array(real, MAX_PIXELS)
    seen = local_like(nothing_seen(storage), MAX_PIXELS)
    slopes = local_like(Slope(zero, zero, zero, zero), MAX_PIXELS)
    total, first = 0.0, (cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * pixels.width

    while first < call.positions:
        logits, any_kept = locate(call.input, first), False
        for i in range(pixels.width):
            labels[i] = pointer(call.labels, int32)[first + i]
            seen[i] = nothing_seen(storage)
            x[i] = zero
            any_kept |= labels[i] >= 0

        for j in range(int32(call.classes if any_kept and not replay else 0)):
            keep_rolled()
            load_vector(logits + j * call.input.step, x, pixels)
            for i in range(pixels.width):
                seen[i] = add_one(seen[i], x[i], one, j == labels[i], formula)

        # Written out, because Numba has no pragma to unroll a body this long.
        pixel = call, first, labels, seen, slopes, formula, storage, gradient
        total = _conclude(1, _conclude(0, total, *pixel), *pixel)
        if pixels.width > 2:
            total = _conclude(3, _conclude(2, total, *pixel), *pixel)

        # `logits` again, to free its registers in between.
        logits, out = locate(call.input, first), locate(call.gradient, first)
        for j in range(int32(call.classes if gradient else 0)):
            keep_rolled()
            if any_kept:
                load_vector(logits + j * call.input.step, x, pixels)
            for i in range(pixels.width):
                value = gradient_at(slopes[i], x[i], one, j == labels[i], formula)
                x[i] = zero if labels[i] == MASKED else value
            store_vector(out + j * call.gradient.step, x, 0, pixels)
        first += cuda.gridDim.x * cuda.blockDim.x * pixels.width
    if not replay:
        finish(call, total)
