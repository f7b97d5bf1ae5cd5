"""Dice and Tversky, against the textbook's one-hot form on the kept positions, in float64."""

import pickle

import numpy as np
import pytest

import rawmask as rm
from tests import backends
from tests.emulator import T4
from tests.memory import extra_bytes
from tests.table import BFLOAT16, spoiled

NAMES = ["dice_loss", "sigmoid_dice_loss"]
TVERSKY = {"alpha": 0.3, "beta": 0.7, "smooth": 1.0, "cross_entropy_weight": 0.5}
each_name = pytest.mark.parametrize("name", NAMES)


def sample(rng, name, shape, dtype=np.float32, axis=1):
    """The input, the target, and a mask."""
    x = (2 * rng.normal(size=shape)).astype(dtype)
    target = rng.choice([0, 1, 0.25], shape).astype(np.float32)
    if name == "dice_loss":
        target = rng.integers(0, shape[axis], np.delete(shape, axis))
    return x, target, rng.random(target.shape) < 0.7


def one_sample(
    name,
    x,
    y,
    w,
    include_background=True,
    smooth=1e-5,
    alpha=0.5,
    beta=0.5,
    cross_entropy_weight=0.0,
    include_absent=True,
    class_weight=None,
):
    """`x` is (positions, classes) and may be complex, which gives an exact derivative."""
    shares = np.ones(x.shape[1]) if class_weight is None else class_weight
    if name == "dice_loss":
        p = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
        cost = -np.log(p[np.arange(len(y)), y]) @ (w * shares[y]) / (w @ shares[y])
        y = np.eye(x.shape[1])[y]
        w = np.broadcast_to(w[:, None], x.shape)
    else:
        p = 1 / (1 + np.exp(-x))
        cost = -(w * (y * np.log(p) + (1 - y) * np.log(1 - p))).sum() / w.sum()
    tp, fp, fn = ((w * terms).sum(axis=0) for terms in (p * y, p * (1 - y), (1 - p) * y))
    losses = 1 - (2 * tp + smooth) / (2 * tp + 2 * alpha * fp + 2 * beta * fn + smooth)
    is_counted = w.any(axis=0) & (np.arange(len(tp)) >= (not include_background))
    is_counted &= include_absent | (w * y).any(axis=0)
    return np.average(losses[is_counted], weights=shares[is_counted]) + cross_entropy_weight * cost


def textbook(name, x, y, mask=True, sample_weight=1.0, axis=-1, reduction="mean", **options):
    weights = np.broadcast_to(mask * sample_weight, y.shape).astype(float)
    x = np.moveaxis(x, axis, -1)
    if name != "dice_loss":
        y, weights = np.moveaxis(y, axis, -1), np.moveaxis(weights, axis, -1)
    samples, classes = len(x) if reduction == "sequence_mean" else 1, x.shape[-1:]
    y, weights = (a.reshape(samples, -1, *classes * (name != "dice_loss")) for a in (y, weights))
    parts = zip(x.reshape(samples, -1, *classes), y, weights, strict=True)
    return np.mean([one_sample(name, *part, **options) for part in parts if part[2].any()])


def assert_right(rng, name, value, gradient, x, y, **options):
    """The gradient along random directions, and at single elements, by the complex step."""
    wide, tolerance = x.astype(complex), 1e-11 if x.dtype == np.float64 else 1e-5
    assert value == pytest.approx(textbook(name, wide, y, **options).real, tolerance)
    gradient, rounding = gradient.astype(float), 2**-8 * (x.dtype == BFLOAT16)
    singles = [np.arange(x.size).reshape(x.shape) == i for i in rng.integers(0, x.size, 12)]
    for direction in [*rng.normal(size=(3, *x.shape)), *singles]:
        expected = textbook(name, wide + 1e-30j * direction, y, **options).imag / 1e-30
        size = abs(gradient * direction).sum() + abs(gradient).mean()
        assert abs((gradient * direction).sum() - expected) <= (tolerance + rounding) * size


def check(backend, rng, name, shape, dtype=np.float32, axis=1, tape=False, **options):
    x, y, mask = sample(rng, name, shape, dtype, axis)
    mask[1:2] = False
    options |= {"mask": mask, "axis": axis}
    result = (backend.through_tape if tape else backend.run)(
        name, *spoiled((x, y), mask, axis), **options
    )
    assert_right(rng, name, result.value, result.grad, x, y, **options)
    assert (result.count, result.invalid) == (
        np.count_nonzero(mask * options.get("sample_weight", 1)),
        0,
    )
    assert result.total / result.weight == pytest.approx(result.value)
    by_position = np.moveaxis(result.grad, axis, -1) if name == "dice_loss" else result.grad
    assert not by_position[~mask].astype(float).any()


@each_name
@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_images_and_volumes(backend, rng, name, reduction):
    check(backend, rng, name, (3, 5, 37, 41), reduction=reduction)
    check(backend, rng, name, (3, 4, 5, 6, 3), axis=-1, tape=True, reduction=reduction, **TVERSKY)
    weights = {
        "sample_weight": rng.choice([0, 0.5, 2], (1, 7) if name == "dice_loss" else (1, 1, 7))
    }
    check(
        backend,
        rng,
        name,
        (3, 4, 7),
        include_background=False,
        reduction=reduction,
        **TVERSKY,
        **weights,
    )


@each_name
@pytest.mark.parametrize(
    "dtype", [BFLOAT16, pytest.param(np.float64, marks=pytest.mark.exhaustive)]
)
def test_other_dtypes(place, rng, name, dtype):
    check(place, rng, name, (3, 3, 50), dtype, **TVERSKY)


@pytest.mark.parametrize("classes", [2, 64, 129, 257])
def test_every_way_to_divide_a_tile(backend, rng, classes):
    check(backend, rng, "dice_loss", (3, classes, 150), **TVERSKY)


@pytest.mark.parametrize("label", backends.EMULATED)
def test_the_most_classes_on_the_smallest_gpu(rng, label):
    with backends.opened(label, T4) as backend:
        check(backend, rng, "dice_loss", (3, 4096, 3))


@each_name
def test_many_samples(place, rng, name):
    check(place, rng, name, (300, 3, 4), reduction="sequence_mean", **TVERSKY)


@each_name
def test_more_classes_than_a_cache_holds(backend, rng, name):
    check(backend, rng, name, (3, 1300, 14))


def test_a_class_that_keeps_nothing_is_left_out(backend, rng):
    x, y, _ = sample(rng, "sigmoid_dice_loss", (2, 3, 9))
    y[:, 1] = -1
    whole = backend.run("sigmoid_dice_loss", x, y, axis=1, ignore_value=-1)
    assert whole.value == pytest.approx(
        backend.run("sigmoid_dice_loss", x[:, ::2], y[:, ::2], axis=1).value
    )


@each_name
@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 3, 4), (2, 3, 0)])
@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_nothing_kept(backend, rng, name, shape, reduction):
    x, y, mask = sample(rng, name, shape)
    options = {"mask": mask & False, "axis": 1, "empty": 7.0, "reduction": reduction}
    result = backend.run(name, x * np.nan, y, **options, **TVERSKY | {"smooth": 0.0})
    assert (result.value, result.count, result.weight) == (7, 0, 0) and not result.grad.any()


def test_zero_over_zero_is_zero(place):
    x = np.array([[0, -np.inf]], np.float32)
    result = place.run("dice_loss", x, np.array([0]), smooth=0)
    assert result.value == 0 and not result.grad.any()


@each_name
def test_bad_data(backend, rng, name):
    x, y, _ = sample(rng, name, (2, 3, 4))
    y[1, ..., 2] = 5
    if backend.on_host:
        with pytest.raises(rm.DataError, match=r"target\[1, (0, )?2\] is 5"):
            backend.run(name, x, y, axis=1)
    else:
        result = backend.run(name, x, y, axis=1, include_background=False)
        assert result.invalid and np.isnan(result.value)


@each_name
def test_the_gradient_in_place_and_scaled(place, rng, name):
    x, y, _ = sample(rng, name, (2, 3, 40))
    expected, buffer = place.run(name, x, y, axis=1).grad, place.array(x.copy())
    place.run(name, buffer, y, axis=1, grad_out=buffer, grad_scale=4.0)
    np.testing.assert_allclose(place.numpy(buffer), 4 * expected)


@each_name
@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_merge_gives_one_call_on_all(place, rng, name, reduction):
    x, y, mask = sample(rng, name, (5, 3, 9))
    tape, options = rm.Tape(), {"axis": 1, "reduction": reduction, **TVERSKY}
    watched = tape.watch(place.array(x))
    parts = [
        place.call(name, watched[i], y[i], mask=mask[i], **options) for i in (slice(2), slice(2, 5))
    ]
    merged = rm.merge([rm.merge(parts[:1]), parts[1]])
    gradient = place.numpy(tape.gradient(merged, watched))
    assert_right(rng, name, float(merged), gradient, x, y, mask=mask, **options)
    assert float(rm.merge(pickle.loads(pickle.dumps(parts)))) == pytest.approx(float(merged))


def test_refusals():
    x, y = np.zeros((2, 3)), [0, 1]
    for options in (
        {"reduction": "sum"},
        {"reduction": "none"},
        {"denominator": 2},
        {"by_axis": 0},
    ):
        with pytest.raises(ValueError, match=f"dice_loss: .*{next(iter(options))}"):
            rm.dice_loss(x, y, **options)
    with pytest.raises(rm.ShapeError, match="at most 4096"):
        rm.dice_loss(np.zeros((2, 4097)), y)
    for other in (rm.cross_entropy(x, y), rm.dice_loss(x, y, smooth=1), rm.dice_loss(x[:, 1:], y)):
        with pytest.raises(ValueError, match="same options"):
            rm.merge([rm.dice_loss(x, y), other])


@each_name
@pytest.mark.parametrize("axis", [1, -1])
def test_two_reads_and_one_write(emulated, rng, name, axis):
    x, y, _ = map(emulated.array, sample(rng, name, (2, 21, 32, 21), axis=axis))
    loss = emulated.call(name, x, y, axis=axis, grad=True, cross_entropy_weight=1)
    assert emulated.emulator.bytes_read(x) == 2 * x.nbytes
    assert emulated.emulator.bytes_written(loss.grad) == x.nbytes


@each_name
def test_a_few_bytes_a_position(rng, name):
    x, y, mask = sample(rng, name, (2, 21, 128, 128))
    assert extra_bytes(lambda: getattr(rm, name)(x, y, axis=1, mask=mask, grad_out=x)) < 6 * y.size


@pytest.mark.parametrize("ignore_index", [0, (3, 0, 255)])
def test_an_ignored_class_is_left_out_of_the_mean(backend, ignore_index):
    x, y, p = 8 * np.eye(4, dtype="f4"), np.arange(4), 1 / (np.exp(8) + 3)
    missed = 3 * p + (2 if ignore_index == 0 else 1) * p
    whole = backend.call("dice_loss", x, y, ignore_index=ignore_index)
    parts = [
        backend.call("dice_loss", x[i], y[i], ignore_index=ignore_index) for i in ([0, 1], [2, 3])
    ]
    for loss in (whole, rm.merge(pickle.loads(pickle.dumps(parts)))):
        assert float(loss) == pytest.approx(missed / (2 * (1 - 3 * p) + missed + 1e-5), 1e-5)


def test_no_class_left_to_score_is_refused():
    with pytest.raises(rm.ShapeError, match="include_background=False none is left"):
        rm.sigmoid_dice_loss(np.zeros((2, 1)), np.ones((2, 1)), include_background=False)
    with pytest.raises(rm.ShapeError, match="ignore_index none is left"):
        rm.dice_loss(np.zeros((2, 2)), [0, 1], ignore_index=1, include_background=False)


def test_a_sample_that_keeps_only_background_is_no_perfect_score(backend, rng):
    x, y, _ = sample(rng, "sigmoid_dice_loss", (2, 3, 9))
    y[0, 1:], options = -1, {"axis": 1, "ignore_value": -1, "include_background": False}
    both = backend.run("sigmoid_dice_loss", x, y, reduction="sequence_mean", **options)
    assert both.value == pytest.approx(
        backend.run("sigmoid_dice_loss", x[1:], y[1:], **options).value
    )
    first = backend.call("sigmoid_dice_loss", x[:1], y[:1], empty=7.0, **options)
    assert float(first) == float(rm.merge([first], empty=7.0)) == 7


def test_a_nan_in_the_background_shows_in_the_value(backend, rng):
    x, y, _ = sample(rng, "sigmoid_dice_loss", (2, 3, 9))
    x[0, 0, 0] = np.nan
    loss = backend.call("sigmoid_dice_loss", x, y, axis=1, include_background=False)
    assert np.isnan(float(loss)) and np.isnan(float(rm.merge([loss])))


@each_name
@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_class_weights_and_absent_classes(backend, rng, name, reduction):
    x, y, mask = sample(rng, name, (3, 5, 70))
    has_class = (y[:, None] == np.arange(5)[:, None]) if name == "dice_loss" else y > 0
    absent = np.zeros(x.shape, bool)
    absent[:, 3] = absent[0, 1] = True  # in the batch, and in one sample
    mask &= ~(has_class & absent).any(1) if name == "dice_loss" else ~(has_class & absent)
    options = {"mask": mask, "axis": 1, "reduction": reduction, **TVERSKY}
    weights = (
        {"class_weight": np.array([0.5, 2, 0, 3, 1], np.float32)} if name == "dice_loss" else {}
    )
    for more in ({"include_absent": False}, weights, weights | {"include_absent": False}):
        for run in (backend.run, backend.through_tape):
            result = run(name, *spoiled((x, y), mask, 1), **options, **more)
            assert_right(rng, name, result.value, result.grad, x, y, **options, **more)


def test_class_weights_are_merged_and_pickled(rng):
    x, y, _ = sample(rng, "dice_loss", (9, 4))
    weights = np.array([1, 2, 0, 4.0])
    options = {"class_weight": weights, "include_absent": False, "cross_entropy_weight": 1}
    whole = rm.dice_loss(x, y, **options)
    parts = [rm.dice_loss(x[s], y[s], **options) for s in (slice(2), slice(2, 9))]
    weights[0] = 7
    assert rm.merge(pickle.loads(pickle.dumps(parts))).value == pytest.approx(whole.value)
    for other in ({}, {"class_weight": None}, {"include_absent": True}):
        with pytest.raises(ValueError, match="Dice merges only"):
            rm.merge([whole, rm.dice_loss(x, y, **options | other)])
