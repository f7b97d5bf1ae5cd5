"""The one place where a stored number becomes a logit, for both Numba targets."""

from rawmask._backends.jit import inline
from rawmask._backends.jit.elementary import INFINITY, ONE, TWO, ZERO, exp_nonpositive
from rawmask._backends.jit.intrinsics import is_float32
from rawmask._backends.jit.kinds import Real, RealType, Traits
from rawmask._problem.catalogue import SCALED
from rawmask._problem.record import CallRecord

Transform = tuple[Real, Real]  # `inner` and `outer`


@inline
def transform_of(call: CallRecord, real: RealType) -> Transform:
    if is_float32(real):
        return real(call.transform32[0]), real(call.transform32[1])
    return real(call.transform[0]), real(call.transform[1])


@inline
def teachers_transform(call: CallRecord, real: RealType) -> Transform:
    if is_float32(real):
        return real(call.transform32[2]), real(call.transform32[3])
    return real(call.transform[2]), real(call.transform[3])


@inline
def tanh_and_derivative(y: Real) -> tuple[Real, Real]:
    """With its derivative, which `1 - tanh**2` would lose where the tangent saturates."""
    real, small = type(y), exp_nonpositive(-TWO * abs(y))
    share, square = ONE / (ONE + small), y * y
    far = (ONE - small) * share  # near 0 this cancels, and the Taylor series takes over
    series = real(-17 / 315) + square * real(62 / 2835)
    series = ONE + square * (real(-1 / 3) + square * (real(2 / 15) + square * series))
    is_near = abs(y) < real(0.25 if is_float32(real) else 0.03)
    return y * series if is_near else -far if y < ZERO else far, TWO * TWO * small * share * share


@inline
def logit_of(stored: Real, transform: Transform, formula: Traits) -> tuple[Real, Real]:
    """Its value, and its derivative: d value / d stored. A stored -inf stays -inf."""
    if not formula.transforms:
        return stored, type(stored)(1)
    inner, outer = transform
    if formula.transform == SCALED:
        return inner * stored, inner
    tangent, derivative = tanh_and_derivative(inner * stored)
    return stored if stored == -INFINITY else outer * tangent, outer * inner * derivative
