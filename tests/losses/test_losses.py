"""Every loss against the reference, on every backend and in every loop shape."""

import itertools

import numpy as np
import pytest

import rawmask as rm
from rawmask._backends.cpu.plan import FRESH_BYTES
from tests import backends
from tests.emulator import T4
from tests.reference import LABELLED, check
from tests.table import (
    BFLOAT16,
    CLASS_LOSSES,
    CROSS_ENTROPY,
    DTYPES,
    KL,
    LOSSES,
    MSE,
    POINTWISE_LOSSES,
    SMOOTHED,
    each,
    each_with_dtypes,
    spoiled,
)

REDUCTIONS = ("mean", "sum", "none", "sequence_mean")


def check_masked(backend, rng, row, positions, dtype=np.float32, classes=7, axis=-1, **extra):
    arguments, options = row.sample(rng, positions, dtype, classes, axis)
    mask = rng.random(positions) < 0.7
    mask.flat[0], mask.flat[-1] = False, True
    return check(backend, row.name, *spoiled(arguments, mask, axis), mask=mask, **options, **extra)


@each_with_dtypes(CLASS_LOSSES)
def test_class_losses(backend, rng, row, dtype):
    for reduction in REDUCTIONS:
        check_masked(backend, rng, row, (3, 4), dtype, classes=301, reduction=reduction)
        check_masked(backend, rng, row, (2, 4, 6), dtype, classes=21, axis=1, reduction=reduction)
    check_masked(backend, rng, row, (5, 9), dtype, classes=3)


@each_with_dtypes(POINTWISE_LOSSES)
def test_pointwise_losses(backend, rng, row, dtype):
    for reduction in REDUCTIONS:
        check_masked(backend, rng, row, (3, 701), dtype, reduction=reduction)


@each(LOSSES)
def test_weights(backend, rng, row):
    for reduction, classes, axis in zip(REDUCTIONS, (7, 130, 7, 130), (1, -1, -1, 1), strict=True):
        extra = {"sample_weight": rng.choice([0, 0.5, 3], (4, 8)), "reduction": reduction}
        if row.name in LABELLED:
            extra["class_weight"] = rng.choice([0, 0.5, 2], classes).astype(np.float32)
        check_masked(backend, rng, row, (4, 8), classes=classes, axis=axis, grad_scale=8.0, **extra)


@each([CROSS_ENTROPY, KL, MSE])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_backward_pass(backend, rng, row, reduction):
    upstream = np.asarray(rng.normal(size=(3, 4) if reduction == "none" else ()), np.float32)
    for classes, axis in ((200, -1), (5, 1)):
        extra = {"reduction": reduction, "upstream": upstream, "sample_weight": rng.random((1, 4))}
        check_masked(backend, rng, row, (3, 4), classes=classes, axis=axis, tape=True, **extra)
    check_masked(backend, rng, row, (3, 4), tape=True, reduction=reduction, upstream=upstream)


@each([CROSS_ENTROPY, MSE])
def test_loss_alone(backend, rng, row):
    for classes, axis in ((200, -1), (5, 1)):
        assert (
            check_masked(backend, rng, row, (3, 4), classes=classes, axis=axis, grad=False).grad
            is None
        )


# The usual sizes, and both sides of each threshold: team sizes, the CPU's loops and tiles, a
# block for each row, two blocks for each multiprocessor, the end of shared memory, split rows.
CLASSES = [2, 3, 4, 5, 8, 9, 16, 17, 21, 32, 33, 64, 65, 96, 97, 1000, 1024, 1025, 2048, 2049]
CLASSES += [4097, 8193, 16385, 28672, 28673, 50257, 57853, 57857, 58112, 58113]


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_numbers_of_classes(backend, rng, dtype):
    for classes in CLASSES:
        check_masked(backend, rng, CROSS_ENTROPY, (9 if classes < 5000 else 3,), dtype, classes)


@pytest.mark.parametrize("classes", [2, 64, 65, 256, 257, 1024, 1025, 9000])
def test_classes_on_an_outer_axis(backend, rng, classes):
    for pixels in (8, 7):
        check_masked(backend, rng, CROSS_ENTROPY, (2, pixels), classes=classes, axis=1)
    check_masked(backend, rng, KL, (2, 3), classes=classes + 1, axis=0)


@each([CROSS_ENTROPY, SMOOTHED, KL])
def test_a_few_very_long_rows(backend, rng, row):
    check_masked(backend, rng, row, (3,), classes=100_003)
    check_masked(backend, rng, row, (2, 2), classes=70_001, reduction="sequence_mean", tape=True)


@pytest.mark.parametrize("label", backends.EMULATED)
def test_a_small_gpu(label, rng):
    tiny = T4._replace(multiprocessors=2)  # so that every grid has to loop
    with backends.opened(label, tiny) as backend:
        for rows, classes in ((1, 40_000), (2, 40_000), (70, 2100), (5000, 10)):
            check_masked(backend, rng, CROSS_ENTROPY, (rows,), BFLOAT16, classes)
        check_masked(backend, rng, CROSS_ENTROPY, (3, 30_000), BFLOAT16, classes=2, axis=1)
        check_masked(backend, rng, MSE, (3, 400_001), BFLOAT16)


@each([CROSS_ENTROPY, MSE])
def test_long_and_short_sequences(backend, rng, row):
    for positions in ((2, 3000), (700, 3), (5,), (2, 3, 5)):
        check_masked(backend, rng, row, positions, classes=3, reduction="sequence_mean")


@each([CROSS_ENTROPY, SMOOTHED])
def test_short_rows_from_all_masked_to_all_kept(backend, rng, row):
    arguments, options = row.sample(rng, (5000,), classes=10)
    mask = rng.random(5000) < np.linspace(-0.3, 1.3, 5000)
    options |= {"mask": mask, "sample_weight": rng.random(5000), "class_weight": rng.random(10)}
    for tape in (False, True):
        check(backend, row.name, *spoiled(arguments, mask), tape=tape, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_short_rows_either_side_of_a_whole_square(rng, dtype):
    with backends.opened("cpu") as cpu:
        for classes, kept in itertools.product((3, 4, 5, 7, 8), (0, 3, 4, 5, 7, 8, 11)):
            arguments, options = CROSS_ENTROPY.sample(rng, (11,), dtype, classes)
            mask = rng.permutation(11) < kept
            options |= {"mask": mask, "reduction": "none", "sample_weight": rng.random(11)}
            check(cpu, "cross_entropy", *spoiled(arguments, mask), **options)


@pytest.mark.parametrize("classes", [8, 4096])
def test_a_gradient_so_large_that_masked_rows_are_not_written(rng, classes):
    rows = FRESH_BYTES // 4 // classes
    logits, labels = rng.random((rows, classes), np.float32), rng.integers(0, classes, rows)
    labels[rng.random(rows) < 0.5] = -100
    logits[labels < 0] = np.nan
    written = rm.cross_entropy(logits, labels, grad_out=np.full_like(logits, np.nan)).grad
    assert not written[labels < 0].any() and written[labels >= 0].all()
    np.testing.assert_array_equal(rm.cross_entropy(logits, labels, grad=True).grad, written)
    np.testing.assert_array_equal(rm.value_and_grad(rm.cross_entropy)(logits, labels)[1], written)


def test_every_label_position_and_row_alignment(backend, rng):
    logits = rng.normal(size=(131, 131)).astype(BFLOAT16)
    check(backend, "cross_entropy", logits, np.arange(131), reduction="none")


@pytest.mark.parametrize("target_dtype", [*DTYPES, np.uint8])
def test_targets_and_weights_of_another_dtype(backend, rng, target_dtype):
    logits, target = rng.normal(size=(4, 130)).astype(BFLOAT16), rng.integers(0, 3, (4, 130))
    target = target.astype(target_dtype)
    check(backend, "mse_loss", logits, target, sample_weight=target[::-1])
    check(backend, "kl_divergence", logits, target)
    check(backend, "kl_divergence", logits, target, axis=0)
    labels = np.arange(4)
    check(
        backend,
        "cross_entropy",
        logits.astype(np.float32),
        labels,
        class_weight=target[0],
        label_smoothing=0.2,
    )


def test_the_remaining_parameters(backend, rng):
    logits, labels = rng.normal(size=(6, 5)).astype(np.float32), rng.integers(0, 5, 6)
    binary = rng.integers(0, 2, (6, 5))
    check(backend, "cross_entropy", logits, labels, z_loss=0.1, class_weight=rng.random(5))
    check(backend, "cross_entropy", logits, labels, label_smoothing=1.0)
    check(backend, "binary_cross_entropy_with_logits", logits, binary, pos_weight=rng.random(5))
    check(backend, "binary_cross_entropy_with_logits", logits, binary, pos_weight=np.array(3.0))
    for gamma in (0, 0.5, 2):
        check(backend, "focal_loss", logits, labels, gamma=gamma)
        check(backend, "sigmoid_focal_loss", logits, binary, gamma=gamma, alpha=None)


@each(LOSSES)
def test_finite_differences(rng, row):
    (input, *rest), options = row.sample(rng, (3, 4), np.float64, classes=4)
    options |= {"mask": rng.random((3, 4)) < 0.7, "sample_weight": rng.random((3, 4))}
    if row.name in LABELLED:
        options["class_weight"] = rng.random(4)
    for reduction in REDUCTIONS:
        rm.check_grad(
            lambda x, r=reduction: getattr(rm, row.name)(x, *rest, reduction=r, **options), input
        )
