"""Seeded Hypothesis tests: masking equals deleting, and parts add up to the whole."""

import numpy as np
import pytest

import rawmask as rm
from tests.table import LABELLED, LOSSES, Row, spoiled

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

seeded = hypothesis.settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(hypothesis.HealthCheck),
)


@seeded
@hypothesis.given(
    row=st.sampled_from(LOSSES),
    kept=st.lists(st.booleans(), min_size=1, max_size=40),
    classes=st.sampled_from([2, 5, 33, 150]),
    how=st.sampled_from(["mask", "sample_weight"]),
    reduction=st.sampled_from(["mean", "sum"]),
    seed=st.integers(0, 1000),
)
def test_masking_equals_deleting(backend, row, kept, classes, how, reduction, seed):
    kept = np.array(kept)
    arguments, options = row.sample(np.random.default_rng(seed), kept.shape, classes=classes)
    masked = backend.run(
        row.name, *spoiled(arguments, kept), reduction=reduction, **options, **{how: kept}
    )
    deleted = backend.run(row.name, *(x[kept] for x in arguments), reduction=reduction, **options)
    assert (masked.count, masked.weight) == (deleted.count, deleted.weight)
    np.testing.assert_allclose(masked.value, deleted.value, rtol=1e-5)
    np.testing.assert_allclose(
        masked.grad[kept], deleted.grad, atol=1e-5 * abs(deleted.grad).max(initial=0)
    )
    assert not masked.grad[~kept].any()


@st.composite
def calls(draw, names=(*(row.name for row in LOSSES), *["dice_loss", "sigmoid_dice_loss"] * 5)):
    """A loss on (5, 3) positions, or with 4 classes more, in which parts may have no weight."""
    name, rng = draw(st.sampled_from(names)), np.random.default_rng(draw(st.integers(0, 999)))
    row = next((x for x in LOSSES if x.name == name), None)
    shape = (5, 3, 4) if name == "sigmoid_dice_loss" else (5, 3)
    like = Row("cross_entropy" if name == "dice_loss" else name, {})
    arguments, options = (row or like).sample(rng, shape, classes=4)
    options["mask"] = rng.random(shape) < draw(st.sampled_from([0.2, 0.6, 1]))
    choices = {"reduction": ["mean", "sequence_mean"]}
    if row is None:
        choices |= {"include_background": [True, False], "cross_entropy_weight": [0, 0.5]}
        choices |= {"include_absent": [True, False]}
    elif draw(st.booleans()):
        choices = {"reduction": ["mean", "sum"], "by_axis": [1, -1]}
    if name in (*LABELLED, "dice_loss"):
        choices["ignore_index"] = [-100, 0, 2]
    if name in ("cross_entropy", "dice_loss"):
        choices["class_weight"] = [None, np.array([0, 0, 1, 2.0])]
    if name == "cross_entropy":
        choices["label_smoothing"] = [0, 0.1]
    return name, arguments, options | {k: draw(st.sampled_from(x)) for k, x in choices.items()}


@seeded
@hypothesis.given(call=calls(), cut=st.integers(0, 5))
def test_merging_parts_gives_one_call_on_all(place, call, cut):
    name, (x, *target), options = call
    whole, tape = place.run(name, *spoiled((x, *target), options["mask"]), **options), rm.Tape()
    watched, parts = tape.watch(place.array(x)), []
    for i in (slice(cut), slice(cut, None)):
        own = options | {"mask": options["mask"][i]}
        parts.append(place.call(name, watched[i], *(y[i] for y in target), **own))
    merged = rm.merge(parts)
    np.testing.assert_allclose(place.numpy(merged.value), whole.value, 1e-5)
    gradient = place.numpy(tape.gradient(merged.sum(), watched))
    np.testing.assert_allclose(gradient, whole.grad, atol=1e-5 * abs(whole.grad).max())


@seeded
@hypothesis.given(call=calls(), place_of_nan=st.integers(0, 59))
def test_a_finite_value_has_a_finite_gradient(place, call, place_of_nan):
    name, (x, *target), options = call
    x.flat[place_of_nan % x.size] = np.nan
    result = place.run(name, x, *target, **options)
    assert np.isfinite(result.grad).all() or not np.isfinite(result.value).all()


@seeded
@hypothesis.given(call=calls(["dice_loss", "sigmoid_dice_loss"]), is_right=st.booleans())
def test_dice_is_0_for_a_perfect_prediction_and_1_for_a_wrong_one(place, call, is_right):
    name, (_, y), options = call
    options |= {"smooth": 0.0, "cross_entropy_weight": 0, "empty": float(not is_right)}
    if name == "dice_loss":  # every sample has every class
        y, options["mask"] = np.tile(np.arange(4), (5, 1)), np.ones((5, 4), bool)
        x = 30 * np.eye(4, dtype="f4")[y if is_right else (y + 1) % 4]
    else:
        y = np.ones_like(y)
        x = y * (30 if is_right else -30)
    assert place.run(name, x, y, **options).value == pytest.approx(1 - is_right, abs=1e-6)


@seeded
@hypothesis.given(call=calls([row.name for row in LOSSES]))
def test_by_axis_gives_each_index_its_own_call(place, call):
    name, arguments, options = call
    options |= {"by_axis": None, "reduction": "mean"}
    whole = place.run(name, *arguments, **options | {"by_axis": 1})
    for i in range(3):
        own = place.run(
            name, *arguments, **options | {"mask": options["mask"] & (np.arange(3) == i)}
        )
        np.testing.assert_allclose(whole.value[i], own.value, 1e-5)
        np.testing.assert_allclose(
            whole.grad[:, i], own.grad[:, i], atol=1e-5 * abs(own.grad).max()
        )
