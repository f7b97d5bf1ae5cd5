"""`logit_scale`, `softcap` and `class_mask`."""

import numpy as np
import pytest

import rawmask as rm
from tests.losses.test_losses import check_masked
from tests.reference import LABELLED, check
from tests.table import BFLOAT16, CROSS_ENTROPY, DISTILLATION, KL, SMOOTHED, each

SHAPES = [((3, 4), 301, -1), ((2, 4, 6), 21, 1), ((40,), 10, -1), ((2,), 4099, -1)]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (CROSS_ENTROPY, {"logit_scale": 0.3}),
        (CROSS_ENTROPY, {"softcap": 4.0, "logit_scale": 1.5}),
        (SMOOTHED, {"softcap": 30.0}),
        (KL, {"softcap": 5.0}),
    ],
    ids=str,
)
def test_scale_and_cap(backend, rng, row, options):
    for positions, classes, axis in SHAPES:
        check_masked(backend, rng, row, positions, classes=classes, axis=axis, **options)
    check_masked(backend, rng, row, (5,), classes=1001, tape=True, **options)


@pytest.mark.parametrize("softcap", [30.0, 50.0, 1e4])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.float16])
def test_low_and_high_caps_on_long_rows(place, rng, dtype, softcap):
    check_masked(place, rng, CROSS_ENTROPY, (6,), dtype, classes=8001, softcap=softcap)


def test_a_capped_minus_infinity_still_excludes_its_class(backend, rng):
    for classes in (7, 3001):
        (x, y), _ = CROSS_ENTROPY.sample(rng, (4,), BFLOAT16, classes)
        x[:, 2:5], x[0, 5], y[:] = -np.inf, 1e30, 1
        x[:, 40:90:3], x[1, 100:103] = -np.inf, 1e38
        result = check(backend, "cross_entropy", x, y, softcap=2.0)
        assert not result.grad[:, 2:5].astype(float).any()


def with_class_mask(rng, row, positions, classes, axis, shape, dtype=bool):
    """NaN at every excluded class, and labels that are allowed."""
    (x, y), options = row.sample(rng, positions, np.float32, classes, axis)
    allowed = rng.random(shape or classes) < 0.6
    np.moveaxis(allowed, axis if shape else 0, 0)[0] = True
    full = allowed if shape else allowed.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    full = np.broadcast_to(full, x.shape)
    if row.name in LABELLED:
        y = (rng.random(x.shape) * full).argmax(axis)
        weights = rng.random(classes, np.float32)
        options["class_weight"] = weights if shape else np.where(allowed, weights, np.nan)
    else:
        y = np.where(full, y, np.nan).astype(np.float32)
    x = np.where(full, x, np.nan).astype(np.float32)
    return (x, y), options | {"class_mask": allowed.astype(dtype)}, full


@each([CROSS_ENTROPY, SMOOTHED, KL, DISTILLATION])
def test_an_excluded_class_is_deleted(backend, rng, row):
    for positions, classes, axis, shape, dtype, tape in [
        ((3, 4), 301, -1, None, bool, False),
        ((3, 4), 1100, -1, (3, 1, 1100), np.int64, True),
        ((2, 4, 6), 21, 1, (2, 21, 4, 6), np.float32, False),
        ((2, 4), 5, 1, None, np.uint8, True),
        ((2, 4), 5, 1, (1, 1, 1), bool, False),
    ]:
        arguments, options, full = with_class_mask(rng, row, positions, classes, axis, shape, dtype)
        mask = rng.random(positions) < 0.8
        result = check(backend, row.name, *arguments, mask=mask, tape=tape, **options)
        assert not result.grad[~full].any()


ALLOWED = np.array([[1, 1, 0], [1, 0, 1], [0, 0, 0]], np.float32)


@pytest.mark.parametrize(
    ("name", "target", "allowed", "message"),
    [
        (
            "cross_entropy",
            [0, 1],
            ALLOWED[:2],
            r"target\[1\] is 1; expected a label that class_mask",
        ),
        ("cross_entropy", [0, 0], ALLOWED[:2] * [[1, 1, 1], [1, 1, 2]], r"class_mask\[1, 2\] is 2"),
        (
            "kl_divergence",
            [[1.0, 0, 0], [0, 1, 0]],
            ALLOWED[:2],
            r"target\[1, 1\] is 1.0; expected 0",
        ),
        ("kl_divergence", [[1.0, 0, 0], [0, 0, 0]], ALLOWED[::2], "at least one class"),
        ("distillation_loss", [[1.0, 0, 0], [0, 0, 0]], ALLOWED[::2], "at least one class"),
    ],
)
def test_bad_data(backend, name, target, allowed, message):
    x, target = np.zeros((2, 3), np.float32), np.array(target)
    options = (
        {"class_mask": allowed, **DISTILLATION.options}
        if "dist" in name
        else {"class_mask": allowed}
    )
    assert backend.run(name, x, target, mask=np.array([True, False]), **options).invalid == 0
    if backend.on_host:
        with pytest.raises(rm.DataError, match=message):
            backend.run(name, x, target, grad_out=x, **options)
        assert not x.any()
    else:
        result = backend.run(name, x, target, **options)
        assert result.invalid == 1 and np.isnan(result.value)
        assert np.isnan(result.grad[1, allowed[1] != 0]).all()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"logit_scale": 0}, ValueError),
        ({"logit_scale": np.ones(3)}, TypeError),
        ({"softcap": -1.0}, ValueError),
        ({"softcap": np.inf}, ValueError),
        ({"class_mask": np.ones(2, bool)}, rm.ShapeError),
        ({"class_mask": np.ones((3, 3), bool)}, rm.ShapeError),
    ],
)
def test_refusals(options, error):
    with pytest.raises(error, match=next(iter(options))):
        rm.cross_entropy(np.zeros((2, 3)), [0, 1], **options)
