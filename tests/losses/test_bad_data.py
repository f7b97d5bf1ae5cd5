"""Bad data raises on the CPU. On a GPU it gives NaN and a count, and `float` raises."""

import pickle

import numpy as np
import pytest

import rawmask as rm
from tests.table import LOSSES

ROWS = {row.name: row for row in reversed(LOSSES)}

# (loss, argument, bad value, what the message says of it)
CASES = [
    ("cross_entropy", "target", 7, r"target\[1, 2\] is 7; expected a label from 0 to 6"),
    ("cross_entropy", "target", -1, r"target\[1, 2\] is -1.*ignore_index=-1"),
    ("cross_entropy", "target", 2**32, r"target\[1, 2\] is 4294967296"),
    ("cross_entropy", "target", -(2**63), r"target\[1, 2\] is -9223372036854775808"),
    ("cross_entropy", "sample_weight", -1, r"sample_weight\[1, 2\] is -1.0"),
    ("cross_entropy", "mask", np.nan, r"mask\[1, 2\] is nan"),
    ("mse_loss", "sample_weight", np.nan, r"sample_weight\[1, 2\] is nan"),
    ("mse_loss", "mask", 0.5, r"mask\[1, 2\] is 0.5; expected 0 or 1"),
    ("mse_loss", "mask", 1 + 1e-12, r"mask\[1, 2\] is 1.000000000001"),
    ("kl_divergence", "target", -0.5, r"target\[1, 2, 0\] is -0.5"),
    ("binary_cross_entropy", "input", 1.5, r"input\[1, 2\] is 1.5.*with_logits"),
    ("binary_cross_entropy", "target", 2, r"target\[1, 2\] is 2.0.*ignore_value=2"),
    ("binary_cross_entropy_with_logits", "target", -1, r"target\[1, 2\] is -1.0"),
    ("sigmoid_focal_loss", "target", 255, r"target\[1, 2\] is 255.0"),
]
each_case = pytest.mark.parametrize(("name", "argument", "value", "message"), CASES)


def with_bad_data(rng, name, argument, value, **shape):
    (input, target), options = ROWS[name].sample(rng, (3, 4), **shape)
    arrays = {"input": input, "target": target}
    arrays.setdefault(argument, np.ones((3, 4)))
    arrays[argument][1, 2] = arrays[argument][2, 3] = value
    return (arrays.pop("input"), arrays.pop("target")), options | arrays


@each_case
def test_the_cpu_names_the_first_and_writes_nothing(rng, name, argument, value, message):
    arguments, options = with_bad_data(rng, name, argument, value)
    grad_out = np.full_like(arguments[0], 7)
    for extra in ({}, {"grad": True}, {"grad_out": grad_out}):
        with pytest.raises(rm.DataError, match=f"^{name}: {message}") as raised:
            getattr(rm, name)(*arguments, **options, **extra)
    assert (grad_out == 7).all()
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@each_case
def test_a_gpu_counts_it_and_gives_nan(gpu, rng, name, argument, value, message):
    arguments, options = with_bad_data(rng, name, argument, value)
    is_bad = np.isin(np.arange(12).reshape(3, 4), [6, 11])
    for run in (gpu.run, gpu.through_tape):
        result = run(name, *arguments, **options)
        assert result.invalid == 2 and np.isnan(result.value)
        assert np.isnan(result.grad[is_bad]).all() and np.isfinite(result.grad[~is_bad]).all()
    assert (np.isnan(gpu.run(name, *arguments, reduction="none", **options).value) == is_bad).all()
    loss = gpu.call(name, *arguments, grad=True, **options)
    for holder in (loss, rm.merge([loss])):
        with pytest.raises(rm.DataError, match="2 position"):
            float(holder)
    assert np.isnan(float(loss * 2))


@pytest.mark.parametrize(("classes", "axis"), [(7, 1), (2000, -1), (70_000, -1)])
def test_wild_labels_in_every_gpu_loop(gpu, rng, classes, axis):
    arguments, options = with_bad_data(
        rng, "cross_entropy", "target", 2**40, classes=classes, axis=axis
    )
    result = gpu.run("cross_entropy", *arguments, **options)
    assert result.invalid == 2 and np.isnan(result.grad).sum() == 2 * classes


def test_a_negative_soft_target_in_a_long_row(backend):
    target = np.ones((3, 70_000), np.float32)
    target[1, 66_000] = -1
    with pytest.raises(rm.DataError, match=r"target\[1, 66000\]|1 position"):
        float(backend.call("kl_divergence", np.zeros_like(target), target))


def test_only_a_bad_mask_is_bad_where_nothing_is_kept(backend):
    x, y = np.zeros(2, np.float32), np.float32([0, 9])
    assert backend.run("mse_loss", x, y, ignore_value=9, sample_weight=np.array([1, -1])).count == 1
    with pytest.raises(rm.DataError):
        float(backend.call("mse_loss", x, y, ignore_value=9, mask=np.float32([1, 2]), grad=True))


def test_the_first_position_among_threads_and_kinds():
    x, y, weights = np.zeros((3, 10**6), np.float32)
    y[[700_000, 900_000]], weights[:] = 2, 1
    weights[800_000] = -1
    with pytest.raises(rm.DataError, match=r"target\[700000\]"):
        rm.binary_cross_entropy_with_logits(x, y, sample_weight=weights)


def test_a_gpu_denominator_is_nan(gpu):
    weight = rm.denominator(gpu.array(np.array([0, 5])), class_weight=[1.0, 2.0])
    assert np.isnan(gpu.numpy(weight))
