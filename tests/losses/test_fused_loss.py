"""A formula that is traced and compiled gives what the tape gives on plain arrays."""

import inspect
import math
import pickle

import numpy as np
import pytest

import rawmask as rm
from rawmask._backends import load_backend
from rawmask._backends.cpu.compiler import compiled
from rawmask._backends.gpu.plan import Kernel
from rawmask._losses.custom import traced_formula
from rawmask._problem.catalogue import variant
from tests import backends
from tests.backends.test_processes import python
from tests.emulator import machine_code
from tests.reference import assert_agrees, compute
from tests.table import BFLOAT16, MSE, spoiled


@rm.fused_loss
def pinball(input, target, *, quantile=0.5):
    error = target - input
    return rm.where(error > 0, quantile * error, (quantile - 1) * error)


@rm.fused_loss
def squared(input, target):
    return (input - target) ** 2


def everything(x, y, *, a=1.5, b=-2, c=0.25, d=3, e=True, f=0.5):
    smooth = rm.tanh(x) * rm.sigmoid(y - x) + rm.softplus(b * x) - rm.log1p(rm.exp(x) / d)
    kinked = rm.maximum(x, y) * rm.minimum(c, x) + rm.relu(x) - rm.leaky_relu(-x) + x.clip(-1, f)
    powers = abs(x) ** a + 2**x + (1 + x * x) ** -1 + rm.sqrt(1 + x**4) / rm.log(2 + y**2)
    tests = ((x > 0) & ~(y <= 0.5) | (x == y)) * x + rm.where(e, x - (y - x), 0)
    return smooth + kinked + powers + tests + rm.stop_gradient(x) * x / (3 / (2 * d))


fused_everything = rm.fused_loss(everything)


def on_the_tape(formula, x, y, **numbers):
    tape = rm.Tape()
    variables = [tape.watch(a.astype(float)) for a in (x, y)]
    values = formula(*variables, **numbers)
    return values.value, *tape.gradient(values.sum(), variables)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_operation(backend, rng, dtype):
    x, y = rng.normal(size=(2, 300)).astype(dtype)
    y[:9], numbers = x[:9], {"a": 2.5, "f": 0.75}
    tape = rm.Tape()
    variables = [tape.watch(backend.array(a)) for a in (x, y)]
    loss = backend.call(fused_everything, *variables, reduction="none", **numbers)
    found = loss.value, *tape.gradient(loss, variables, backend.array(np.ones_like(x)))
    tolerance = 100 * np.finfo(dtype).eps
    for ours, expected in zip(found, on_the_tape(everything, x, y, **numbers), strict=True):
        np.testing.assert_allclose(backend.numpy(ours), expected, tolerance, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none", "sequence_mean"])
def test_it_is_a_pointwise_loss_like_any_other(backend, rng, dtype, reduction):
    (x, y), _ = MSE.sample(rng, (5, 64), dtype)
    mask, y[0, :5] = rng.random(x.shape) < 0.7, np.nan
    options = {"mask": mask, "ignore_value": np.nan, "reduction": reduction}
    for more in ({}, {"sample_weight": rng.choice([0, 0.5, 2], (1, 64))}):
        found = backend.run(squared, *spoiled((x, y), mask), **options, **more)
        assert_agrees(found, compute("mse_loss", x, y, **options, **more), dtype)


def test_by_axis_and_a_new_value_compiles_nothing(backend):
    x, y = np.zeros((2, 2), np.float32), np.array([[2, -2], [np.nan, -4]], np.float32)
    options = {"ignore_value": np.nan, "by_axis": 1}
    assert backend.run(pinball, x, y, **options).value.tolist() == [1, 1.5]
    from rawmask._backends.cpu.compiler import compiled

    cache = compiled if backend.on_host else load_backend(backend.name).compiler
    misses = cache.cache_info().misses
    found = backend.run(pinball, x, y, quantile=-0.25, **options)
    assert found.value.tolist() == [-0.5, 3.75] and found.grad.tolist() == [
        [0.25, 0.625],
        [0, 0.625],
    ]
    assert cache.cache_info().misses == misses


@rm.fused_loss
def guarded(x, y):
    outer = rm.where(x > 0, rm.sqrt(x) * rm.log(x) + rm.where(y > 0, rm.log(y * x), 0), x)
    return outer + rm.sqrt(rm.relu(x)) + rm.sqrt(rm.where(x > 0, x, 0)) + rm.maximum(x, 0) ** 2


def test_the_branch_that_is_not_taken_reaches_no_gradient(backend):
    x, y = np.array([[-1, 0, 1, 1], [1, 0, -1, 1]], np.float32)
    assert backend.run(guarded, x, y, reduction="sum").grad.tolist() == [1, 1, 4, 5]


def test_the_whole_range_of_exp(backend):
    poisson = rm.fused_loss(lambda x, y: rm.exp(x) - y * x)
    x = np.array([-100, -20, 0, 80, 100], np.float32)
    found = backend.run(poisson, x, np.ones_like(x), reduction="none")
    np.testing.assert_allclose(found.value, [100, 20, 1, math.exp(80), np.inf], 1e-6)
    np.testing.assert_allclose(found.grad, [-1, -1, 0, math.exp(80), np.inf], 1e-6)


@pytest.mark.parametrize(
    ("formula", "values", "gradient"),
    [
        (lambda x, y: 3, [3, 3], [0, 0]),
        (lambda x, y: y, [1, 1], [0, 0]),
        (lambda x, y: x > y, [0, 1], [0, 0]),
        (lambda x, y: x / rm.where(x > y, 2, 4) * np.float32(2), [0, 2], [0.5, 1]),
        (lambda x, y: rm.minimum(x, math.inf) + rm.where(x < -9, math.nan, -0.0), [0, 2], [1, 1]),
    ],
)
def test_small_formulas(place, formula, values, gradient):
    found = place.run(rm.fused_loss(formula), np.array([0.0, 2]), np.ones(2), reduction="none")
    assert (found.value.tolist(), found.grad.tolist()) == (values, gradient)


@pytest.mark.parametrize(
    ("message", "formula"),
    [
        ("rm.where", lambda x, y: x if x > y else y),
        ("rm.where", lambda x, y, *, p=1: x if p else y),
        ("rm.where", lambda x, y: x if x else y),
        ("rm.maximum", lambda x, y: max(x, y)),
        ("rm.exp", lambda x, y: math.exp(x)),
        ("rawmask's functions", lambda x, y: np.exp(x)),
        ("elementwise", lambda x, y: x.mean()),
        ("elementwise", lambda x, y: rm.softmax(x)),
        ("constants are numbers", lambda x, y: x * np.ones(3)),
        ("loss alone", lambda x, y: (x, 1)),
        ("loss alone", lambda x, y: None),
        ("keyword-only", lambda x, y, p=1: x),
        ("keyword-only", lambda x: x),
        ("another name", lambda x, y, *, mask=1: x),
        ("real number", lambda x, y, *, p="a": x),
        ("at most 6", lambda x, y, *, a, b, c, d, e, f, g: x),
    ],
)
def test_errors_in_a_formula(message, formula):
    with pytest.raises(TypeError, match=f"^fused_loss: <lambda>: .*{message}"):
        rm.fused_loss(formula)


def test_parameters():
    odd = rm.fused_loss(
        lambda x, y, *, double, λ=2, weight=1, axis=0: double * λ * weight * x + axis
    )
    assert odd([1.0], [0.0], double=3, weight=-1, axis=1) == -5
    assert not [name for name in ("λ", "weight", "axis", "lambda") if name in odd.cuda_source]
    assert list(inspect.signature(pinball).parameters)[:3] == ["input", "target", "quantile"]
    assert pickle.loads(pickle.dumps(pinball)) is pinball
    for error, message, keywords in (
        (TypeError, "double has no default", {}),
        (TypeError, "Did you mean double", {"duble": 1}),
        (TypeError, "double is ndarray", {"double": np.ones(1)}),
        (TypeError, "double is Variable", {"double": rm.Tape().watch(1.0)}),
        (ValueError, "double is nan", {"double": math.nan}),
        (ValueError, "double is beyond the range", {"double": -1e39}),
    ):
        with pytest.raises(error, match=message):
            odd(np.ones(1, np.float32), [0.0], **keywords)


def test_a_long_formula():
    def series(terms):
        return rm.fused_loss(lambda x, y: sum(x * k for k in range(terms)))

    assert float(series(300)([1.0], [0.0])) == sum(range(300))
    for terms in (600, 10**9):
        with pytest.raises(ValueError, match="more than 1,000 operations"):
            series(terms)


def test_equal_formulas_share_what_is_compiled():
    def made(factor):
        return rm.fused_loss(lambda x, y, *, p: factor * p * x)

    made(3)([1.0], [0.0], p=1)
    before = compiled.cache_info().currsize
    assert [float(made(3)([1.0], [0.0], p=p)) for p in range(4)] == [0, 3, 6, 9]
    entry = traced_formula(lambda x, y, *, p: p * x)
    assert pickle.loads(pickle.dumps(entry)) is entry and compiled.cache_info().currsize == before


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (lambda x, y: x * (y in {0, 1}), "set or a dict"),
        (lambda x, y: x * {0: 1.0, 1: 5.0}.get(y, 2), "set or a dict"),
        (lambda x, y: x * ((y > 0) in {True}), "set or a dict"),
        (lambda x, y: x.astype(np.float16), "has no float16"),
        (lambda x, y: x * ((x > 0) + (y > 0)), r"Join them with \|"),
        (lambda x, y: x * ((x > 0) * (y > 0) + (y > 1)), r"Join them with \|"),
        (lambda x, y: x * ((x > 0) & y.value), "take comparisons"),
    ],
)
def test_what_would_mean_something_else_on_arrays_is_refused(formula, advice):
    with pytest.raises(TypeError, match=advice):
        rm.fused_loss(formula)


def test_comparisons_count_as_they_do_on_arrays():
    def formula(x, y):
        return x * ((x > 0).astype(float) + (y > 0)) + ((y == 0) | (y == 1)) + (x > 0) * (y > 0)

    x, y = np.array([-1.0, 2, 3, 4]), np.array([1.0, 5, 0, -1])
    assert (rm.fused_loss(formula)(x, y, reduction="none").value == formula(x, y)).all()


def test_a_constant_that_float32_lacks_is_refused():
    loss = rm.fused_loss(lambda x, y: -rm.log(x.clip(1e-60)))
    with pytest.raises(ValueError, match=r"constant 1e-60 .* Pass float64"):
        loss(np.zeros(1, np.float32), [0.0])
    assert float(loss([0.0], [0.0])) == pytest.approx(60 * np.log(10))
    with pytest.raises(ValueError, match="eps is beyond the range"):
        rm.gaussian_nll_loss(np.zeros(1, np.float32), [0.0], [0.0], eps=1e-60)


def test_the_disk_cache_goes_by_the_traced_expression(tmp_path):
    code = """
import os, rawmask as rm
from rawmask._backends.cpu import compiler
rm.masked_mean([1.0])
compiler._announce = lambda: print("compiled")
print(float(rm.fused_loss(lambda {0}, y: {0} * {1})([1.0], [0.0])))
"""
    factor = hash(tmp_path) % 10**9 + 2.0
    assert python(code.format("x", factor)) == f"compiled\n{factor}\n"
    assert python(code.format("renamed", factor)) == f"{factor}\n"
    assert python(code.format("x", -factor)) == f"compiled\n{-factor}\n"


def test_it_has_the_bytes_and_launches_of_the_built_in(emulated, rng):
    gpu, found = emulated.emulator, []
    for loss in (rm.mse_loss, pinball):
        x, y = map(gpu.array, rng.normal(size=(2, 4096)).astype(np.float32))
        before = gpu.operations
        grad = emulated.call(loss, x, y, mask=np.arange(4096) < 2048, grad=True).grad
        moved = gpu.bytes_read(x), gpu.bytes_read(y), gpu.bytes_written(grad)
        found.append((*moved, gpu.operations - before))
    assert found[0] == found[1] and gpu.host_reads == 0


@pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
@pytest.mark.parametrize("name", ["cupy", "numba-cuda"])
def test_float32_stays_float32(name):
    def doubles(formula):
        kernel = Kernel("pointwise", variant(traced_formula(formula)), gradient=True)
        code = machine_code.inspect(load_backend(name).compiler(kernel, 90))
        return [x for x in code.opcodes if x.startswith(("DMUL", "DFMA"))]

    assert len(doubles(everything)) == len(doubles(lambda x, y: x * y))


@pytest.mark.parametrize("name", ["log1p", "softplus", "maximum", "minimum"])
def test_the_tapes_new_operations(place, name):
    torch = pytest.importorskip("torch")
    arrays = np.array([[1e-20, 0, 800, 2, -0.5], [0, 0, 900, -3, 4]])[: 1 + name.endswith("mum")]
    tape, tensors = rm.Tape(), [torch.tensor(x, requires_grad=True) for x in arrays]
    variables = [tape.watch(place.array(x)) for x in arrays]
    ours = getattr(rm, name)(*variables)
    theirs = (getattr(torch, name, None) or torch.nn.functional.softplus)(*tensors)
    expected = theirs.detach(), *torch.autograd.grad(theirs.sum(), tensors)
    for a, b in zip((ours.value, *tape.gradient(ours.sum(), variables)), expected, strict=True):
        np.testing.assert_allclose(place.numpy(a), b.numpy(), 1e-12)
