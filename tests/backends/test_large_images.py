"""The CPU's shorter way through a large image, and its retreat from logits out of range."""

import numpy as np
import pytest

import rawmask as rm
from rawmask._backends.cpu import plan
from tests import backends, reference
from tests.losses.test_dice import TVERSKY, assert_right
from tests.table import BFLOAT16, spoiled

CPU = backends.Backend("cpu", None)


@pytest.fixture(autouse=True)
def takes_the_shorter_way(monkeypatch):
    """Small images get it too, and a test fails if one did not."""
    answers, is_large_image = [], plan._is_large_image
    monkeypatch.setattr(plan, "LARGE_BYTES", 0)
    monkeypatch.setattr(
        plan, "_is_large_image", lambda *x: answers.append(is_large_image(*x)) or answers[-1]
    )
    plan.plan_for.cache_clear()
    yield
    plan.plan_for.cache_clear()
    assert answers and all(answers)


def image(rng, shape=(2, 6, 128, 128), dtype=np.float32):
    labels = rng.integers(0, shape[1], np.delete(shape, 1))
    return (3 * rng.normal(size=shape)).astype(dtype), labels, rng.random(labels.shape) < 0.8


def check(x, labels, mask, name="cross_entropy", **options):
    reference.check(CPU, name, *spoiled((x, labels), mask, 1), mask=mask, axis=1, **options)


@pytest.mark.parametrize("shape", [(2, 2, 128, 128), (3, 21, 131, 127), (1, 150, 128, 130)])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.float16])
def test_shapes(rng, shape, dtype):
    check(*image(rng, shape, dtype))


def test_many_equal_terms_do_not_drift(rng):
    x, labels, mask = image(rng, (1, plan.MAX_IMAGE_CLASSES, 128, 64))
    x[:] = x[:, :1]
    check(x, labels, mask)


def test_options(rng):
    x, labels, mask = image(rng)
    weights = {"class_weight": rng.random(6), "sample_weight": rng.random(mask.shape)}
    check(x, labels, mask, z_loss=0.1, reduction="sequence_mean", **weights)
    check(x, labels, mask, reduction="none", tape=True, upstream=rng.random(mask.shape))
    check(x, labels, mask, softcap=5.0)
    check(x, labels, mask, "focal_loss")


def test_a_result_for_each_sample(rng):
    x, labels, mask = image(rng)
    loss = rm.cross_entropy(x, labels, mask=mask, axis=1, by_axis=0, grad=True)
    for i in range(len(x)):
        expected = reference.compute("cross_entropy", x[i], labels[i], mask=mask[i], axis=0)
        assert loss.value[i] == pytest.approx(expected.value, 1e-6)
        np.testing.assert_allclose(loss.grad[i], expected.grad, 1e-5)


@pytest.mark.parametrize("shift", [-1000, -80, -30, -14, 50, 65, 1000])
def test_logits_near_and_past_the_range(rng, shift):
    x, labels, mask = image(rng)
    x[0] = x[0] / 3 + shift
    x[1, :, 40, 7], mask[1, 40, 7] = x[0, :, 0, 0], True  # alone in its tile
    check(x, labels, mask, reduction="none", tape=True, upstream=np.ones(mask.shape))


def test_one_huge_logit_among_ordinary_ones(rng):
    """Unchecked, the exponent's bits would wrap round to those of an ordinary number."""
    x, labels, mask = image(rng)
    for row, logit in enumerate((70, 90, 180, 355, 532, 1e4, 3e38)):
        x[0, 2, 16 * row, 0], labels[0, 16 * row, 0], mask[0, 16 * row, 0] = logit, 0, True
    check(x, labels, mask, reduction="none", tape=True, upstream=np.ones(mask.shape))


def test_certain_and_impossible_classes(rng):
    x, labels, mask = image(rng)
    gaps = rng.choice([-60, -20, 20, 40], labels.shape)[:, None]
    np.put_along_axis(x, labels[:, None], gaps, 1)
    np.put_along_axis(x[:1], (labels[:1, None] + 1) % 6, -np.inf, 1)
    check(x, labels, mask, reduction="none", tape=True, upstream=np.ones(mask.shape))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("is_label", [True, False])
def test_a_kept_logit_that_is_no_number_shows_at_its_position_alone(rng, value, is_label):
    x, labels, _ = image(rng)
    x[1, (labels[1, 50, 3] + (not is_label)) % 6, 50, 3] = value
    losses = rm.cross_entropy(x, labels, axis=1, reduction="none").value
    assert np.argwhere(~np.isfinite(losses)).tolist() == [[1, 50, 3]]


def test_the_gradient_may_be_misaligned_or_replace_the_input(rng):
    x, labels, mask = image(rng)
    expected = rm.cross_entropy(x, labels, mask=mask, axis=1, grad=True).grad
    for out in (np.full(x.size + 1, np.nan, x.dtype)[1:].reshape(x.shape), x):
        rm.cross_entropy(x, labels, mask=mask, axis=1, grad_out=out)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("shift", [0, 100])
@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_dice_loss(rng, shift, reduction):
    x, labels, mask = image(rng, (2, 5, 17, 31, 33))
    x[1] += shift
    options = TVERSKY | {"mask": mask, "axis": 1, "reduction": reduction}
    options |= {"sample_weight": rng.random(mask.shape)} if shift else {}
    result = CPU.run("dice_loss", *spoiled((x, labels), mask, 1), **options)
    assert_right(rng, "dice_loss", result.value, result.grad, x, labels, **options)
    assert not np.moveaxis(result.grad, 1, -1)[~mask].any()
