"""`by_axis`, the gradients of targets and variances, and the warnings about traps."""

import contextlib
import pickle

import numpy as np
import pytest

import rawmask as rm
from tests.reference import LABELLED, check, compute
from tests.table import CROSS_ENTROPY, DISTILLATION, LOSSES, MSE, each, spoiled

BY_NAME = {row.name: row for row in LOSSES}


def check_by_axis(backend, rng, row, positions, by_axis, classes=7, axis=-1, **extra):
    arguments, options = row.sample(rng, positions, np.float32, classes, axis)
    mask = rng.random(positions) < 0.7
    np.moveaxis(mask, by_axis, 0)[1] = False
    options |= {"empty": 5.0, **extra}
    indices = np.indices(positions)[by_axis]
    parts = [
        compute(row.name, *arguments, mask=mask & (indices == i), **options)
        for i in range(positions[by_axis])
    ]
    upstream = rng.normal(size=len(parts)).astype(np.float32)
    arguments, options = (
        spoiled(arguments, mask, axis),
        options | {"mask": mask, "by_axis": by_axis},
    )
    for result, factors in (
        (backend.run(row.name, *arguments, **options), np.ones(len(parts))),
        (backend.through_tape(row.name, *arguments, upstream=upstream, **options), upstream),
    ):
        for field in ("value", "total", "weight", "count"):
            np.testing.assert_allclose(
                getattr(result, field), [getattr(x, field) for x in parts], 1e-5
            )
        assert (result.value.dtype, result.count.dtype, result.invalid) == ("f4", "i8", 0)
        expected = sum(factor * x.grad for factor, x in zip(factors, parts, strict=True))
        size = sum(abs(factor) * x.grad_size for factor, x in zip(factors, parts, strict=True))
        assert (abs(result.grad - expected) <= 1e-5 * size + 1e-37 * (size > 0)).all()


@pytest.mark.parametrize("by_axis", [0, 1, -1])
def test_each_index_has_the_result_of_its_own_call(backend, rng, by_axis):
    for positions in ((3, 4, 5), (2, 3, 2600), (90, 33, 8)):
        check_by_axis(backend, rng, MSE, positions, by_axis)
    weights = rng.choice([0, 0.5, 2], (3, 1, 5))
    for extra in ({"reduction": "sum"}, {"denominator": np.array([4.0])[0]}, {}):
        check_by_axis(backend, rng, MSE, (3, 4, 5), by_axis, sample_weight=weights, **extra)


@each([CROSS_ENTROPY, DISTILLATION, BY_NAME["binary_cross_entropy"]])
def test_by_axis_in_every_loop(backend, rng, row):
    for classes, axis in ((7, -1), (5, 1), (300, -1)):
        extra = {"class_weight": rng.random(classes)} if row.name in LABELLED else {}
        check_by_axis(backend, rng, row, (3, 4, 6), 1, classes, axis, **extra)


def test_by_axis_in_place_on_nothing_and_with_bad_data(backend):
    x, y = np.full((4, 3), 0.5, np.float32), np.ones((4, 3), np.float32)
    buffer = backend.array(x.copy())
    result = backend.run("binary_cross_entropy", buffer, y, by_axis=1, grad_out=buffer)
    np.testing.assert_allclose(result.total, 4 * np.log(2), 1e-6)
    assert (backend.numpy(buffer) == -0.5).all()
    assert backend.run("mse_loss", x[:0], y[:0], by_axis=1).count.tolist() == [0, 0, 0]
    assert backend.run("mse_loss", x[:0], y[:0], by_axis=0).value.shape == (0,)
    if not backend.on_host:
        y[2, 1] = 3
        result = backend.run("binary_cross_entropy", x, y, by_axis=1)
        assert np.isnan(result.value).tolist() == [False, True, False] and result.invalid == 1


def test_by_axis_reads_the_input_once(emulated, rng):
    x, y = rng.normal(size=(2, 2, 7, 64, 64)).astype(np.float32)
    y[..., 0], x = np.nan, emulated.array(x)
    emulated.call("mse_loss", x, y, ignore_value=np.nan, by_axis=1, grad=True)
    assert emulated.emulator.bytes_read(x) == x.nbytes


@pytest.mark.parametrize(
    "options", [{}, {"by_axis": 1}, {"reduction": "sum"}, {"reduction": "sequence_mean"}], ids=str
)
def test_merge_is_differentiable(place, rng, options):
    x, y = rng.normal(size=(2, 5, 3)).astype(np.float32)
    y[:2, 0] = y[3, 1] = np.nan
    options = options | {"ignore_value": np.nan}
    whole, tape = place.run("mse_loss", x, y, **options), rm.Tape()
    watched = tape.watch(place.array(x))
    extra = {} if "reduction" in options else {"denominator": 3}
    parts = [
        place.call("mse_loss", watched[i], y[i], **options, **extra)
        for i in (slice(2), slice(2, 5))
    ]
    merged = rm.merge([rm.merge(parts[:1]), parts[1]])
    np.testing.assert_allclose(place.numpy(tape.gradient(merged.sum(), watched)), whole.grad, 1e-5)
    for result in (merged, rm.merge(pickle.loads(pickle.dumps(parts)))):
        np.testing.assert_allclose(place.numpy(result.value), whole.value, 1e-6)
        np.testing.assert_array_equal(place.numpy(result.count), whole.count)


def test_refusals():
    x = np.zeros((2, 3))
    with pytest.raises(ValueError, match="by_axis goes with"):
        rm.mse_loss(x, x, by_axis=0, reduction="none")
    with pytest.raises(rm.ShapeError, match=r"by_axis is 1, but the positions have shape \(2,\)"):
        rm.cross_entropy(x, [0, 1], by_axis=1)
    with pytest.raises(TypeError, match="by_axis"):
        rm.linear_cross_entropy(x, x, [0, 1], by_axis=0)
    with pytest.raises(rm.ShapeError, match="merge"):
        rm.merge([rm.mse_loss(x, x, by_axis=0), rm.mse_loss(x, x)])
    with pytest.raises(rm.ShapeError, match=r"var\[:, None\]"):
        rm.gaussian_nll_loss(x, x, np.ones(2))


@each([BY_NAME[x] for x in ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "cosine_loss")])
def test_the_targets_gradient(backend, rng, row):
    (x, y), options = row.sample(rng, (3, 40), classes=130)
    mask = rng.random((3, 40)) < 0.7
    for extra in ({}, {"sample_weight": rng.random((3, 40)), "reduction": "sequence_mean"}):
        tape = rm.Tape()
        watched = [tape.watch(backend.array(a)) for a in spoiled((x, y), mask)]
        loss = backend.call(row.name, *watched, mask=mask, **options, **extra)
        for gradient, arguments in zip(tape.gradient(loss, watched), ((x, y), (y, x)), strict=True):
            expected = compute(row.name, *arguments, mask=mask, **options, **extra)
            assert (abs(backend.numpy(gradient) - expected.grad) <= 1e-5 * expected.grad_size).all()


@pytest.mark.parametrize("shape", [(3, 50), (3, 1), ()])
def test_the_variance_and_its_gradient(backend, rng, shape):
    x, y = rng.normal(size=(2, 3, 50)).astype(np.float32)
    var, mask = np.asarray(rng.uniform(0.1, 2, shape), np.float32), rng.random((3, 50)) < 0.7
    options = {"mask": mask, "eps": 0.3, "full": True}
    unread = np.where(mask, var, -1) if shape == x.shape else var
    check(backend, "gaussian_nll_loss", *spoiled((x, y), mask), var=unread, **options)

    tape, bounded = rm.Tape(), np.maximum(var, 0.3).astype(float)
    watched = tape.watch(backend.array(unread))
    loss = backend.call("gaussian_nll_loss", *spoiled((x, y), mask), watched, **options)
    expected = mask * (1 / bounded - (x - y) ** 2 / bounded**2) / 2 / mask.sum()
    expected = (
        expected if shape == x.shape else expected.sum(axis=1 if shape else None).reshape(shape)
    )
    np.testing.assert_allclose(backend.numpy(tape.gradient(loss, watched)), expected, 1e-5, 1e-8)


@pytest.mark.parametrize("upstreams", [(1, 1, 3), (-2.5, 1), (0, 1)])
def test_two_gradients_for_any_upstream_and_more_than_once(place, rng, upstreams):
    """On the CPU, the forward pass has computed them for an upstream of 1."""
    x, y, var = rng.uniform(0.5, 2, (3, 3000)).astype(np.float32)
    mask, tape = (rng.random(3000) < 0.7) & (np.arange(3000) < 2000), rm.Tape()
    watched = [tape.watch(place.array(a)) for a in spoiled((x, var), mask)]
    loss = place.call("gaussian_nll_loss", watched[0], y, watched[1], mask=mask)
    expected = compute("gaussian_nll_loss", x, y, var=var, mask=mask)
    assert float(loss) == pytest.approx(expected.value, 1e-6)
    of_var = mask * (1 / var - (x - y) ** 2 / var**2) / 2 / mask.sum()
    found = [tape.gradient(loss, watched, upstream) for upstream in upstreams]
    for upstream, gradients in zip(upstreams, found, strict=True):
        for gradient, exact in zip(gradients, (expected.grad, of_var), strict=True):
            np.testing.assert_allclose(place.numpy(gradient), upstream * exact, 1e-5, 1e-9)


def test_a_negative_variance_is_bad_data(backend):
    x, var = np.zeros((2, 2), np.float32), np.array([[1], [-1]], np.float32)
    if backend.on_host:
        with pytest.raises(rm.DataError, match=r"var\[1, 0\] is -1.0; expected 0 or more"):
            backend.run("gaussian_nll_loss", x, x, var)
    else:
        assert backend.run("gaussian_nll_loss", x, x, var).invalid == 2


def test_edge_cases(backend):
    x, y = np.array([[0, 0], [3, -1]], np.float32), np.array([[1, 2], [3, 1]], np.float32)
    assert backend.run("smooth_l1_loss", x, y, beta=0).grad.tolist() == [[-0.25] * 2, [0, -0.25]]
    check(backend, "cosine_loss", x, y)
    check(backend, "cosine_loss", x, y, eps=3.0)
    check(backend, "binary_cross_entropy_with_logits", x, y / 3, pos_weight=y[:, :1])
    assert backend.run("mse_loss", x, y, denominator=np.array([[9]])).value == 1


@pytest.mark.parametrize(
    ("weights", "cancels"),
    [
        ([[2.0], [3.0]], True),
        ([[2.0, 2, 0], [3, 3, 3]], True),
        ([[1.0, 1, 0], [1, 1, 1]], False),
        ([[2.0, 2, 0], [3, 1, 3]], False),
        ([[1.0, 2, 3]], False),
        ([[True], [False]], False),
    ],
)
def test_a_weight_that_cancels_is_refused(weights, cancels):
    assert rm.masked_mean(np.ones((2, 3)), sample_weight=weights) == 1
    with pytest.raises(ValueError, match="cancels") if cancels else contextlib.nullcontext():
        rm.masked_mean(np.ones((2, 3)), sample_weight=weights, reduction="sequence_mean")


@pytest.mark.parametrize("form", ["plain", "by_axis", "linear", "denominator"])
def test_merge_keeps_the_gradient_of_a_part_whose_divisor_is_zero(place, rng, form):
    x, y = rng.normal(size=(4, 1, 3)), np.array([[0], [0], [1], [2]])
    options = {"class_weight": np.array([0.0, 1, 2]), "label_smoothing": 0.2}
    options |= {"by_axis": 1} if form == "by_axis" else {}
    expected, tape = rm.cross_entropy(x, y, grad=True, **options).grad, rm.Tape()
    options |= {"denominator": 0} if form == "denominator" else {}
    name, head = (
        ("linear_cross_entropy", [np.eye(3)]) if form == "linear" else ("cross_entropy", [])
    )
    watched = tape.watch(place.array(x))
    parts = [place.call(name, watched[i], *head, y[i], **options) for i in (slice(2), slice(2, 4))]
    gradient = tape.gradient(rm.merge([rm.merge(parts[:1]), parts[1]]).sum(), watched)
    np.testing.assert_allclose(place.numpy(gradient), expected, 1e-10)


def test_merge_refuses_results_by_different_axes():
    x = np.ones((3, 3))
    by_row, by_column, by_last = (rm.masked_mean(x, by_axis=axis) for axis in (0, 1, -1))
    for other in (by_column, rm.merge([by_column]), pickle.loads(pickle.dumps(by_column))):
        with pytest.raises(ValueError, match="by_axis=0 and by_axis=1"):
            rm.merge([by_row, other])
    assert rm.merge([by_column, by_last, rm.masked_mean(x[None], by_axis=-1)]).count[0] == 9


@pytest.mark.parametrize("by_axis", [(1, 2), (0, 2), (-1, 0), (2, 0, 1), [3, 1], (1,)], ids=str)
@pytest.mark.parametrize(
    ("row", "axis", "classes"),
    [(MSE, 0, 0), (CROSS_ENTROPY, 1, 5), (CROSS_ENTROPY, -1, 130), (DISTILLATION, 3, 4)],
    ids=str,
)
def test_several_axes(backend, rng, row, axis, classes, by_axis):
    positions = 3, 2, 4, 8
    arguments, options = row.sample(rng, positions, classes=classes, axis=axis)
    mask, weights = rng.random(positions) < 0.7, rng.random((1, 2, 1, 8))
    options |= {"mask": mask, "sample_weight": weights} if len(by_axis) % 2 else {"mask": mask}
    weights = mask * options.get("sample_weight", 1)

    def by_index(x):
        return np.einsum(x, range(4), [i % 4 for i in by_axis])

    values = compute(row.name, *arguments, reduction="none", **options).value
    divisors, upstream = by_index(weights), rng.random(by_index(weights).shape)
    spread = [i % 4 for i in by_axis], np.ones(positions), range(4), range(4)
    junk, out = spoiled(arguments, mask, axis), backend.array(np.empty_like(arguments[0]))
    for found, factors in (
        (backend.run(row.name, *junk, by_axis=by_axis, grad_out=out, **options), 1),
        (
            backend.through_tape(row.name, *junk, by_axis=by_axis, upstream=upstream, **options),
            upstream,
        ),
    ):
        assert (found.count == by_index(mask * 1)).all()
        np.testing.assert_allclose(found.value, by_index(values) / divisors, 2e-5)
        factors = np.einsum(factors / divisors, *spread)
        expected = compute(row.name, *arguments, reduction="none", upstream=factors, **options)
        assert (abs(found.grad - expected.grad) <= 2e-5 * expected.grad_size).all()


def test_several_axes_in_any_layout_and_in_merge(rng):
    x, y = rng.normal(size=(2, 3, 4, 4, 5))
    expected = ((x - y) ** 2).mean((0, 3))
    for input in (np.asfortranarray(x), x.swapaxes(1, 3).copy().swapaxes(1, 3)):
        np.testing.assert_allclose(rm.mse_loss(input, y, by_axis=(1, 2)).value, expected)
    parts = [rm.mse_loss(x[:1], y[:1], by_axis=(1, 2)), rm.mse_loss(x[1:], y[1:], by_axis=(-3, -2))]
    np.testing.assert_allclose(rm.merge(parts).value, expected)
    with pytest.raises(ValueError, match=r"mix by_axis=\(1, 2\) and by_axis=\(2, 1\)"):
        rm.merge([parts[0], rm.mse_loss(x, y, by_axis=(2, 1))])
    with pytest.raises(rm.ShapeError, match="twice"):
        rm.mse_loss(x, y, by_axis=(1, -3))
    assert rm.mse_loss(x[:, :0], y[:, :0], by_axis=(1, 3)).shape == (0, 5)
    with pytest.raises(rm.DataError, match=r"target\[2, 0, 1\] is 5"):
        rm.cross_entropy(x, 5 * (np.arange(48).reshape(3, 4, 4) == 33), by_axis=(2, 0))
