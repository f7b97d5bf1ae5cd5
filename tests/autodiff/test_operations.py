"""Each tape operation: its value against NumPy's, its gradient against finite differences."""

from types import SimpleNamespace

import numpy as np
import pytest

import rawmask as rm
from tests.table import BFLOAT16

NUMPY = SimpleNamespace(
    relu=lambda x: np.maximum(x, 0),
    leaky_relu=lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    **{name: getattr(np, name) for name in ("tanh", "exp", "log", "where", "stack", "concatenate")},
    sqrt=np.sqrt,
    abs=np.abs,
    softmax=lambda x, axis=-1: np.exp(x) / np.exp(x).sum(axis, keepdims=True),
    log_softmax=lambda x, axis=-1: x - np.log(np.exp(x).sum(axis, keepdims=True)),
)

# `f` is the function library, `a` has shape (2, 3), and `b` (3,).
EXPRESSIONS = [
    "a + b",
    "b - a",
    "a * b",
    "a / b",
    "2 - a",
    "2 / a",
    "-a",
    "a ** 3",
    "a ** 0",
    "2 ** a",
    "(a * a) ** b",
    "a[:, :1] * b",
    "a * a + a",
    "a + [1.0, 2.0, 3.0]",
    "np.int8(3) * a",
    "np.uint8(3) ** a",
    "1 / np.sqrt(float(3)) * a",
    "a.astype(float) * range(3)",
    "a @ b",
    "b @ a.T",
    "b @ b",
    "a.T @ a",
    "f.stack([a, 2 * a]) @ a.T",
    "f.stack([a, 2 * a]) @ b",
    "a @ f.stack([a.T, -a.T])",
    "b @ f.stack([a.T, -a.T])",
    "f.stack([a, -a]) @ a.T[None]",
    "a.T",
    "a.reshape(3, 2)",
    "a.reshape((-1,))",
    "a[None].transpose(2, 0, 1)",
    "a.transpose((-1, 0))",
    "a.transpose(np.argsort([1, 0]))",
    "a.sum()",
    "a.sum(axis=0)",
    "a.mean()",
    "a.mean(-1, keepdims=True)",
    "a[None].sum((0, 2))",
    "a.astype(float)",
    "a.clip(-0.5, 0.5)",
    "a.clip(min=b)",
    "a.clip(max=0.1)",
    "a[0]",
    "a[1, 2]",
    "a[::-1, 1:]",
    "a[..., None]",
    "a[[1, 1, 0]]",
    "a[:, [2, 2]]",
    "a[[0, 0], [1, 1]]",
    "f.relu(a)",
    "f.leaky_relu(a)",
    "f.leaky_relu(a, negative_slope=0.3)",
    "f.tanh(a)",
    "f.sigmoid(a)",
    "f.exp(a)",
    "f.sqrt(a * a)",
    "f.abs(a) + abs(b)",
    "f.softmax(a)",
    "f.log_softmax(a, axis=0)",
    "a.max()",
    "a.max(0)",
    "a.max((-1,), keepdims=True)",
    "f.stack([a, a]).max(0)",
    "a[None].swapaxes(0, -1)",
    "f.log(a * a)",
    "f.where(a < 0, b, a)",
    "f.where(a > b, 0, a)",
    "f.where([True, False, True], a, 1.0)",
    "f.where(True, a, b)",
    "f.where(np.False_, a, b)",
    "f.where(a < [0, -2, 1], a, b)",
    "f.stack([1.0, a.sum()])",
    "f.stack([a[0], b], axis=-1)",
    "f.concatenate([a, b[None]])",
    "f.concatenate([a, a[:, :1]], axis=1)",
]
A, B = np.array([[0.3, -1.2, 0.8], [-0.4, 1.5, 0.2]]), np.array([0.6, -0.7, 1.1])


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_value_and_gradient(place, expression):
    def function(arguments):
        return eval(expression, {"f": rm, "np": np, "a": arguments[0], "b": arguments[1]})

    expected = eval(expression, {"f": NUMPY, "np": np, "a": A, "b": B})
    for dtype, tolerance in (
        (np.float64, 1e-14),
        (np.float32, 1e-6),
        (np.float16, 1e-2),
        (BFLOAT16, 5e-2),
    ):
        tape = rm.Tape()
        variables = [tape.watch(place.array(x.astype(dtype))) for x in (A, B)]
        output = function(variables)
        assert output.dtype == (
            np.float64 if "1.0," in expression or "float" in expression else dtype
        )
        np.testing.assert_allclose(
            place.numpy(output.value).astype(float), expected, rtol=tolerance, atol=tolerance
        )
        gradients = tape.gradient(output.sum(), variables)
        assert [(x.shape, x.dtype) for x in gradients] == [(A.shape, dtype), (B.shape, dtype)]
    assert place.on_host or not place.emulator or place.emulator.host_reads == 0
    rm.check_grad(function, (place.array(A), place.array(B)))


@pytest.mark.parametrize("operator", ["+", "-", "*", "/", "**", "@"])
def test_a_plain_array_on_the_left(place, operator):
    constant = place.array(abs(A))
    rm.check_grad(lambda b: eval(f"a {operator} b", {"a": constant, "b": b}), place.array(B))


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8, np.int16, np.float16, np.float32])
def test_a_narrow_constant_does_not_narrow_a_powers_gradient(place, dtype):
    constant = np.array([3, 100, 1], dtype)
    exact, x = constant.astype(float), abs(B)
    for power, expected in (
        (lambda x: place.array(constant) ** x, exact**x * np.log(exact)),
        (lambda x: x ** place.array(constant), exact * x ** (exact - 1)),
    ):
        tape = rm.Tape()
        variable = tape.watch(place.array(x))
        gradient = tape.gradient(power(variable).sum(), variable)
        np.testing.assert_allclose(place.numpy(gradient), expected, rtol=1e-13)


def test_plain_arrays_give_plain_arrays():
    for result in (
        rm.relu(A),
        rm.sigmoid(0.5),
        rm.where(A < 0, 0, A),
        rm.stack([B, B]),
        rm.exp([1, 2]),
    ):
        assert type(result) is np.ndarray


def test_comparisons_give_plain_booleans():
    x = rm.Tape().watch(B)
    for result, expected in (
        (x < 0, B < 0),
        (x >= x, B >= B),
        (x == 0.6, B == 0.6),
        (B != x, B != B),
        (0 > x, B < 0),
    ):
        assert type(result) is np.ndarray and (result == expected).all()


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_precision_is_summed_in_float32(place, dtype):
    tape, ones = rm.Tape(), place.array(np.ones((4096, 1), dtype))
    x, many = tape.watch(place.array(np.ones(1, dtype))), tape.watch(ones)
    assert float(many.sum()) == float(many.T @ many) == 4096 and float(many.mean()) == 1
    chain = sum(x[0].astype(np.float32) for _ in range(512)) * 8
    for output in (
        (ones * x).sum(),
        x[place.array(np.zeros(4096, int))].sum(),
        (ones @ x).sum(),
        chain,
    ):
        assert place.numpy(tape.gradient(output, x)).astype(float) == 4096


def test_saturated_sigmoid_and_powers_of_zero():
    value, gradient = rm.value_and_grad(lambda x: rm.sigmoid(x).sum())(
        np.array([-1000.0, 40, 1000])
    )
    assert float(value) == 2
    np.testing.assert_allclose(gradient, [0, np.exp(-40), 0])
    assert rm.value_and_grad(lambda x: (x**0 + x**2 + 0 ** (x + 1)).sum())(np.zeros(1))[1] == 0


def test_where_cleans_a_nan():
    x = np.array([[1.0, np.nan]])
    _, gradient = rm.value_and_grad(lambda w: (rm.where(np.isnan(x), 0, x) @ w).sum())(np.ones(2))
    assert gradient.tolist() == [1, 0]


def test_stop_gradient_and_a_masked_softmax(place):
    tape = rm.Tape()
    x = tape.watch(place.array(np.array([[1000.0, 1000.0], [np.nan, 0.0]])))
    loss = place.call("nll_loss", rm.log_softmax(x + rm.stop_gradient(x)), np.array([0, -100]))
    assert place.numpy(tape.gradient(loss, x)).tolist() == [[-0.5, 0.5], [0, 0]]
