"""The divisor: accumulation, merging, and means of nothing."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import rawmask as rm
from tests.reference import assert_agrees, check, compute
from tests.table import CROSS_ENTROPY, MSE, each


def uneven_batch(rng, row):
    """Twelve sequences of very different lengths, two of them empty."""
    arguments, options = row.sample(rng, (12, 10))
    lengths = np.array([10, 1, 0, 0, 7, 2, 9, 1, 1, 10, 3, 5])
    per_position = {"mask": rm.length_mask(lengths, 10), "sample_weight": rng.random((12, 10))}
    weights = {"class_weight": rng.random(7)} if row.has_classes else {}
    return arguments, per_position, weights, options | weights


def batches(arguments, per_position, size):
    for start in range(0, 12, size):
        part = slice(start, start + size)
        yield [x[part] for x in arguments], {name: x[part] for name, x in per_position.items()}


@each([CROSS_ENTROPY, MSE])
@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_micro_batches_add_up_to_the_big_batch(backend, rng, row, reduction):
    arguments, per_position, weights, options = uneven_batch(rng, row)
    whole = compute(row.name, *arguments, reduction=reduction, **per_position, **options)
    parts = list(batches(arguments, per_position, 2))
    divisor = sum(
        rm.denominator(
            backend.array(target),
            reduction=reduction,
            **{name: backend.array(x) for name, x in (masks | weights).items()},
        )
        for (_, target), masks in parts
    )
    results = [
        backend.run(row.name, *part, reduction=reduction, denominator=divisor, **masks, **options)
        for part, masks in parts
    ]
    np.testing.assert_allclose(sum(x.value for x in results), whole.value, rtol=1e-5)
    np.testing.assert_allclose(sum(x.weight for x in results), whole.weight, rtol=1e-12)
    gradient = np.concatenate([x.grad for x in results])
    np.testing.assert_allclose(gradient, whole.grad, atol=1e-6 * abs(whole.grad).max())


@each([CROSS_ENTROPY, MSE])
@pytest.mark.parametrize("reduction", ["mean", "sum", "sequence_mean"])
def test_merging_does_not_depend_on_the_batch_size(place, rng, row, reduction):
    arguments, per_position, _, options = uneven_batch(rng, row)
    options["reduction"] = reduction
    whole = compute(row.name, *arguments, **per_position, **options)
    ignored = {} if reduction == "sum" else {"denominator": 3}
    for size in (1, 2, 5, 12):
        parts = batches(arguments, per_position, size)
        merged = rm.merge(
            place.call(row.name, *x, grad=True, **m, **options, **ignored) for x, m in parts
        )
        assert merged.grad is None
        assert_agrees(place.fields(merged), whole, np.float32)
        assert_agrees(place.fields(rm.merge([merged])), whole, np.float32)


@each([CROSS_ENTROPY, MSE])
@pytest.mark.parametrize("denominator", [4, 0, np.array(2.5), np.array(7, np.int32), np.array(0.0)])
def test_a_given_denominator(backend, rng, row, denominator):
    arguments, options = row.sample(rng, (3, 4))
    check(backend, row.name, *arguments, denominator=denominator, empty=-1.0, **options)


@each([CROSS_ENTROPY, MSE])
@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_a_mean_of_nothing(backend, rng, row, reduction):
    arguments, options = row.sample(rng, (3, 4))
    options |= {"mask": np.zeros((3, 4), bool), "reduction": reduction}
    for empty in (0.0, np.nan, 7.0):
        result = backend.run(row.name, *arguments, empty=empty, **options)
        np.testing.assert_equal(result.value, empty)
        assert not result.grad.any()
        merged = rm.merge([backend.call(row.name, *arguments, **options)], empty=empty)
        np.testing.assert_equal(float(merged), empty)


def test_empty_does_not_hide_a_nan(backend):
    x = np.array([np.nan], np.float32)
    assert np.isnan(backend.run("mse_loss", x, x, denominator=0).value)


def test_grad_scale_comes_before_the_rounding(backend):
    x, y = np.full(8, 1e-3, np.float16), np.zeros(8, np.float16)
    assert not backend.run("mse_loss", x, y, denominator=1e6).grad.any()
    assert check(backend, "mse_loss", x, y, denominator=1e6, grad_scale=65536.0).grad.all()


def test_denominator_picks_its_sentinels():
    assert rm.denominator([1, -100, 2]) == 2
    assert rm.denominator([1.0, -100.0, 2.0]) == 3
    assert rm.denominator([1, -100, 2], ignore_value=(1, 2)) == 1
    assert rm.denominator([1, -100, -5], ignore_index=None) == 3
    with pytest.raises(rm.DataError, match=r"denominator: target\[1\] is 5"):
        rm.denominator([1, 5], class_weight=[1, 2])


def test_merge_refusals():
    mean, total, each_one = (rm.masked_mean([1.0], reduction=r) for r in ("mean", "sum", "none"))
    for losses, message in (([], "no losses"), ([mean, total], "mix"), ([each_one], "'none'")):
        with pytest.raises(ValueError, match=message):
            rm.merge(losses)
    with pytest.raises(TypeError, match="got a float"):
        rm.merge([1.0])
    with pytest.raises(TypeError, match=r"got one Loss.*Pass \[loss\]"):
        rm.merge(mean)


def test_a_loss_pickles_without_its_tape(place):
    tape = rm.Tape()
    x = tape.watch(place.array(np.array([1, 3], np.float32)))
    loss = rm.masked_mean(x)
    for duplicate in (pickle.loads(pickle.dumps(loss)), copy.deepcopy(loss)):
        assert (float(duplicate), place.numpy(duplicate.count), float(rm.merge([duplicate]))) == (
            2,
            2,
            2,
        )
        with pytest.raises(ValueError, match="not on this tape"):
            tape.gradient(duplicate, x)


def test_a_stored_loss_of_format_1_opens():
    loss = pickle.loads((Path(__file__).parent / "data" / "loss_format_1.pickle").read_bytes())
    assert (float(loss), loss.total, loss.weight, loss.count, loss.invalid) == (2.5, 5, 2, 2, 0)
    assert loss.grad.tolist() == [1, 0, 2]
    assert float(rm.merge([loss, loss])) == 2.5


def test_an_empty_mean_keeps_the_sign_of_its_zero(backend):
    x = np.ones(3, np.float32)
    assert np.signbit(backend.run("mse_loss", x, x, mask=x == 0, empty=-0.0).value)


def test_losses_of_format_2_open_and_merge_with_new_ones():
    stored = pickle.loads((Path(__file__).parent / "data" / "loss_format_2.pickle").read_bytes())
    x, y = np.sin(np.arange(12.0)).reshape(4, 3), np.array([0, 2, -100, 1])
    again = (
        rm.dice_loss(x, y, cross_entropy_weight=0.5),
        rm.sigmoid_dice_loss(x, x > 0),
        rm.mse_loss(x, x * 2, by_axis=1),
    )
    for old, new in zip(stored, again, strict=True):
        np.testing.assert_allclose(old.value, new.value, 1e-12)
        np.testing.assert_allclose(rm.merge([old, new]).value, rm.merge([new, new]).value, 1e-12)


def test_results_of_format_3_open_and_merge_with_new_ones():
    stored = pickle.loads((Path(__file__).parent / "data" / "loss_format_3.pickle").read_bytes())
    x, y = np.sin(np.arange(24.0)).reshape(2, 4, 3), np.array([[0, 1, 2, 255], [2, 2, 0, 1]])
    again = {
        "by_axis": rm.mse_loss(x, 0 * x, by_axis=2),
        "dice": rm.dice_loss(x, y, ignore_index=255, class_weight=[1, 2, 3], include_absent=False),
        "samples": rm.dice_loss(x, y, ignore_index=255, reduction="sequence_mean"),
    }
    for name, new in again.items():
        for old in (stored[name], pickle.loads(pickle.dumps(stored[name]))):
            for field in ("value", "total", "weight", "count"):
                ours, theirs = (getattr(rm.merge([z, new]), field) for z in (old, new))
                np.testing.assert_allclose(ours, theirs, 1e-12)
    assert (stored["confusion"].matrix == rm.confusion_matrix(x, y, ignore_index=255).matrix).all()


def test_a_mean_of_nothing_is_nan_unless_a_gradient_is_taken(place):
    x, y = np.ones((2, 3), np.float32), np.array([-100, -100])
    for name, more in (("cross_entropy", ()), ("dice_loss", ()), ("linear_cross_entropy", (x,))):
        plain = place.call(name, x, *more, y)
        tape = rm.Tape()
        watched = place.call(name, tape.watch(place.array(x)), *more, y)
        given = place.call(name, x, *more, y, empty=7)
        losses = [plain, watched, given, rm.merge([plain, plain]), rm.merge([watched, plain])]
        losses += [rm.merge([pickle.loads(pickle.dumps(given)), given]), rm.merge([given], empty=1)]
        found = [place.numpy(loss.value) for loss in losses]
        np.testing.assert_array_equal(found, [np.nan, 0, 7, np.nan, 0, 7, 1])
    assert place.run("cross_entropy", x, y).value == 0
    by_row = place.call("mse_loss", x, 0 * x, mask=np.array([[True], [False]]), by_axis=0)
    np.testing.assert_array_equal(place.numpy(by_row.value), [1, np.nan])


def test_unlike_parts_are_not_merged():
    x, y = np.sin(np.arange(24.0)).reshape(2, 4, 3), np.array([[0, 1, 2, 1], [2, 2, 0, 1]])
    own = [rm.fused_loss(lambda x, y: x), rm.fused_loss(lambda x, y: 2 * x)]
    calls = [
        (rm.dice_loss, y, {}),
        (rm.dice_loss, y, {"alpha": 0.3}),
        (rm.dice_loss, y, {"class_weight": [1, 2, 3]}),
        (rm.dice_loss, y, {"class_weight": [3, 2, 1]}),
        (rm.cross_entropy, y, {}),
        (rm.cross_entropy, y, {"label_smoothing": 0.1}),
        (rm.cross_entropy, y, {"logit_scale": 0.1}),
        *((loss, x, {}) for loss in own),
    ]
    losses = [f(x, target, reduction="sequence_mean", **options) for f, target, options in calls]
    for a in losses:
        for b in losses:
            parts = [rm.merge([a]), pickle.loads(pickle.dumps(b))]
            if a is b:
                assert float(rm.merge(parts)) == pytest.approx(float(a))
                continue
            with pytest.raises(ValueError, match=r"differ in their formula|only with Dice"):
                rm.merge(parts)
    linear = rm.linear_cross_entropy(x, np.eye(3), y, reduction="sequence_mean")
    assert float(rm.merge([linear, losses[4]])) == pytest.approx(float(linear))
