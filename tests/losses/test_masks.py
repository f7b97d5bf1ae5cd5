"""Every way of saying which positions count."""

import numpy as np
import pytest

import rawmask as rm
from tests.reference import check
from tests.table import BFLOAT16, CROSS_ENTROPY, DTYPES, MSE, each

INTEGERS = [np.dtype(code) for code in "bBhHiIqQ"]


@each([CROSS_ENTROPY, MSE])
def test_mask_dtypes(backend, rng, row):
    arguments, options = row.sample(rng, (4, 80))
    kept = rng.random((4, 80)) < 0.5
    for dtype in INTEGERS:
        for nonzero in (np.iinfo(dtype).max, np.iinfo(dtype).min or 1 << (8 * dtype.itemsize - 1)):
            check(backend, row.name, *arguments, mask=kept * dtype.type(nonzero), **options)
    for dtype in DTYPES:
        check(backend, row.name, *arguments, mask=np.where(kept, 1, -0.0).astype(dtype), **options)


@each([CROSS_ENTROPY, MSE])
@pytest.mark.parametrize(
    "shape", [(3, 1, 1), (1, 5, 1), (1, 1, 16), (3, 1, 16), (3, 5, 1), (1, 1, 1)]
)
def test_broadcast_masks_and_weights(backend, rng, row, shape):
    arguments, options = row.sample(rng, (3, 5, 16))
    mask = np.arange(np.prod(shape)).reshape(shape) % 3 != 1
    check(backend, row.name, *arguments, mask=mask, **options)
    check(backend, row.name, *arguments, mask=np.broadcast_to(mask, (3, 5, 16)), **options)
    check(
        backend,
        row.name,
        *arguments,
        sample_weight=mask * 2.5,
        reduction="sequence_mean" if max(shape[1:]) > 1 else "mean",
        **options,
    )


@pytest.mark.parametrize("dtype", [*INTEGERS, bool], ids=str)
def test_label_dtypes(backend, rng, dtype):
    logits, labels = rng.normal(size=(9, 4)).astype(np.float32), rng.integers(0, 4, 9).astype(dtype)
    check(backend, "cross_entropy", logits, labels)
    check(backend, "cross_entropy", logits, labels, ignore_index=(0, 3, -1, 999, 2**70))
    check(backend, "cross_entropy", logits, labels, ignore_index=None)


def test_integer_sentinels_are_compared_exactly(backend):
    def count(target, sentinel):
        return backend.run("mse_loss", np.zeros(2, np.float32), target, ignore_value=sentinel).count

    assert count(np.array([156, 1], np.uint8), -100) == 2
    assert count(np.array([2**53, 2**53 + 1]), 2**53 + 1) == 1
    assert count(np.array([2**64 - 1, 1], np.uint64), -1) == 2
    assert count(np.array([2**64 - 1, 1], np.uint64), 2**64 - 1) == 1
    assert count(np.array([255, 0], np.uint8), (255.0, 0.5, np.nan, np.inf)) == 1
    assert count(np.array([-1, 127], np.int8), np.nan) == 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("input_dtype", [np.float32, BFLOAT16])
def test_float_sentinels_are_rounded_to_the_target(backend, dtype, input_dtype):
    target = np.tile([0.1, -9999, np.inf, -0.0, 0.0, np.nan, -np.nan, 1], 5).astype(dtype)

    def dropped(sentinel):
        return (
            40
            - backend.run(
                "mse_loss", np.zeros(40, input_dtype), target, ignore_value=sentinel
            ).count
        ) / 5

    assert [dropped(x) for x in (0.1, -9999, np.inf, 0, np.nan, 10**400)] == [1, 1, 1, 2, 2, 0]
    assert dropped(1e300) == 0  # overflows to inf in all but float64, and must not match it
    sentinels = (0.1, -9999, np.inf, 0, np.nan, 7, 8, 9)
    assert (
        check(backend, "mse_loss", np.zeros(40, input_dtype), target, ignore_value=sentinels).count
        == 5
    )


def test_masked_mean_compares_its_input(backend):
    values = np.array([1, np.nan, 3, -1] * 5, np.float32)
    assert check(backend, "masked_mean", values, ignore_value=(np.nan, -1)).value == 2


def test_mask_sentinel_and_weight_must_all_keep(backend, rng):
    logits, labels = rng.normal(size=(4, 3)).astype(np.float32), np.array([0, -100, 1, 2])
    options = {"mask": np.array([0, 1, 1, 1]), "sample_weight": np.array([1, 1, 0, 2.0])}
    assert check(backend, "cross_entropy", logits, labels, **options).count == 1


def test_a_class_weight_of_zero_masks_nothing(backend):
    logits = np.array([[np.nan, 0], [0, 0]], np.float32)
    labels = np.array([0, 1])
    weights = np.array([0, 1.0])
    result = backend.run("cross_entropy", logits, labels, class_weight=weights)
    assert result.count == 2 and np.isnan(result.value)


def test_length_mask(place):
    mask = rm.length_mask(place.array(np.array([[0, 2], [3, 9]], np.uint8)), 3)
    assert place.numpy(mask).astype(int).tolist() == [
        [[0, 0, 0], [1, 1, 0]],
        [[1, 1, 1], [1, 1, 1]],
    ]


def test_eos_mask(place):
    tokens = place.array(np.array([[7, 0, 0, 5], [0, 1, 2, 0], [3, 156, 3, 3]], np.uint8))
    assert place.numpy(rm.eos_mask(tokens, 0)).astype(int).tolist() == [
        [1, 1, 0, 0],
        [1, 0, 0, 0],
        [1] * 4,
    ]
    assert place.numpy(rm.eos_mask(tokens, -100)).all()


def test_helpers_refuse_floats():
    with pytest.raises(TypeError, match="lengths has dtype float64"):
        rm.length_mask([1.5], 3)
    with pytest.raises(TypeError, match="tokens has dtype float64"):
        rm.eos_mask([1.5], 3)
