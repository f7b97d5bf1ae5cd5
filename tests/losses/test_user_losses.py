"""`@rm.pointwise_loss`."""

import inspect
import math

import numpy as np
import pytest

import rawmask as rm
from rawmask._backends.jit import formulas, inline
from rawmask._backends.jit.elementary import exp
from rawmask._losses import evaluate
from rawmask._problem.catalogue import Formula


@rm.pointwise_loss
def poisson(log_rate, count):
    """The Poisson negative log-likelihood."""
    rate = math.exp(log_rate)
    return rate - count * log_rate, rate - count


def test_it_is_a_fused_masked_loss(backend, rng):
    x, counts = rng.normal(size=50).astype(np.float32), rng.poisson(2, 50).astype(np.float32)
    kept = rng.random(50) < 0.6
    gradient = np.where(kept, np.exp(x) - counts, 0) / kept.sum()
    value = (np.exp(x) - counts * x)[kept].mean()
    x[~kept] = np.nan
    for run, target, options in (
        (backend.run, counts, {"mask": kept}),
        (backend.run, np.where(kept, counts, -1).astype(int), {"ignore_value": -1}),
        (backend.through_tape, counts, {"mask": kept}),
    ):
        if backend.name == "cupy":
            with pytest.raises(rm.BackendError, match="numba-cuda"):
                run(poisson, x, target, **options)
            continue
        result = run(poisson, x, target, **options)
        np.testing.assert_allclose(result.value, value, rtol=1e-5)
        np.testing.assert_allclose(result.grad, gradient, atol=1e-7)


def test_its_default_backend_follows_the_arrays(place):
    assert float(poisson(place.array(np.zeros(3, np.float32)), [1, 2, 3], grad=True)) == 1


def test_it_keeps_its_name_and_shows_the_options():
    assert (poisson.__name__, poisson.__doc__) == (
        "poisson",
        "The Poisson negative log-likelihood.",
    )
    assert "ignore_value" in inspect.signature(poisson).parameters
    with pytest.raises(rm.ShapeError, match=r"^poisson: "):
        poisson([1.0], [1.0, 2.0])


def test_it_never_sees_a_masked_position():
    @rm.pointwise_loss
    def strict(x, y):
        if y < 0:
            raise ValueError("negative")
        return x * y, y

    assert float(strict([2.0, 2.0], [3.0, -1.0], mask=[True, False])) == 6
    with pytest.raises(ValueError, match="negative"):
        strict([2.0], [-1.0])


def test_closures_of_one_name_stay_apart():
    def scaled(factor):
        return rm.pointwise_loss(lambda x, y: (factor * x, factor))

    assert [float(scaled(factor)([1.0], [0.0])) for factor in (2, 3)] == [2, 3]


def test_the_cpu_compiles_before_and_after_a_gpu(emulated):
    x = np.float32([3])
    for place in (np.asarray, emulated.array, np.asarray):
        assert float(rm.pointwise_loss(lambda x, y: (x * y, y))(place(x), place(x))) == 9


def test_it_may_use_what_the_kernels_own_code_may_not():
    @rm.pointwise_loss
    def countdown(x, y):
        total = 0.0
        for power in range(3, 0, -1):
            total += x**power
        return total, y

    assert float(countdown([2.0], [1.0])) == 14


def opens_a_file(x, y):
    return open("weights").read(), y


def returns_one_number(x, y):
    return x - y


def imports(x, y):
    import statistics

    return statistics.mean([x, y]), y


@pytest.mark.parametrize(
    ("function", "cause"),
    [(opens_a_file, "open"), (returns_one_number, "unpack"), (imports, "IMPORT_NAME")],
)
def test_one_that_cannot_be_compiled_gets_a_short_error(place, function, cause):
    with pytest.raises(TypeError, match=f"cannot compile {function.__name__}: .*{cause}") as raised:
        rm.pointwise_loss(function)(place.array(np.ones(2, np.float32)), [1, 1])
    assert len(str(raised.value)) < 400 and "\n" not in str(raised.value)


def test_what_is_no_function_of_two_scalars_is_refused():
    for function in (lambda x: x, 3):
        with pytest.raises(TypeError, match="pointwise_loss"):
            rm.pointwise_loss(function)


@inline
def poisson_formula(x, y):
    rate = exp(x)
    return rate - y * x, rate - y


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_the_exp_of_a_new_formula_is_right_everywhere(compiled_by_numba, monkeypatch, dtype):
    monkeypatch.setattr(formulas, "poisson", poisson_formula, raising=False)
    entry = Formula("poisson_loss", "pointwise", "poisson")
    x = np.array([-800, -100, -3, 0, 2.5, 80, 88.5, 100, 700, 800, np.inf, np.nan], dtype)
    found = compiled_by_numba.run(
        lambda x, y, **options: evaluate.run(entry, {"input": x, "target": y, "options": options}),
        x,
        np.zeros_like(x),
        reduction="none",
    )
    np.testing.assert_allclose(found.grad, np.exp(x), rtol=4 * np.finfo(dtype).eps, atol=1e-37)
