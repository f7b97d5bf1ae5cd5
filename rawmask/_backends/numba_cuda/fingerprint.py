"""The tape copies no array, so a caller could refill one between a loss and its backward pass.

One warp samples the inputs in both passes. If the samples differ, the gradient becomes NaN.
"""

from numba import cuda, int64, uint64

from rawmask._backends.gpu.plan import WARP
from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import NAN
from rawmask._backends.jit.intrinsics import pointer, quotient
from rawmask._backends.jit.kinds import Storage
from rawmask._backends.jit.operands import load_bits, locate
from rawmask._backends.numba_cuda.intrinsics import keep_rolled, operand_at
from rawmask._backends.numba_cuda.reduce import any_in_warp
from rawmask._backends.numba_cuda.storage import store
from rawmask._problem.record import FINGERPRINT_STRIDE, FINGERPRINTED, CallRecord, Operand


@inline
def _address(call: CallRecord, operand: Operand, element: int) -> int:
    row = quotient(element, max(call.classes, 1))
    return locate(operand, row) + (element - row * max(call.classes, 1)) * operand.step


@inline
def fingerprint_word(call: CallRecord) -> int:
    """A sum, so that it holds when a symmetric loss swaps its input and its target."""
    elements, word, i = call.positions * max(call.classes, 1), uint64(0), 0
    while i < FINGERPRINTED and elements:
        keep_rolled()
        operand, far = operand_at(call, i), int64(cuda.threadIdx.x) * FINGERPRINT_STRIDE
        if operand.address:
            element = far - quotient(far, elements) * elements
            bits = load_bits(operand, _address(call, operand, element))
            word += bits * (bits + bits + uint64(1))
        i += 1
    return word


@inline
def compare_fingerprint(call: CallRecord, storage: Storage) -> None:
    """For the first warp of the block that finishes a backward pass last."""
    i = int64(cuda.threadIdx.x)
    differs = any_in_warp(fingerprint_word(call) != pointer(call.fingerprint, uint64)[i])
    while differs and i < call.positions * max(call.classes, 1):
        keep_rolled()
        store(_address(call, call.gradient, i), storage.real(NAN), storage)
        if call.second_gradient:
            pointer(call.second_gradient, storage.real)[i] = NAN
        i += WARP
