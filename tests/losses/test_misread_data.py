"""Data that once gave a plausible, wrong number. Each gives the right one, or is refused."""

import numpy as np
import pytest

import rawmask as rm
from tests.reference import assert_agrees, compute

X = np.sin(np.arange(12, dtype=np.float32)).reshape(4, 3)
Y = np.array([0, 1, 1, 0])


def assert_bad_data(backend, message, function, *arguments, **options):
    if backend.on_host:
        with pytest.raises(rm.DataError, match=message):
            backend.call(function, *arguments, **options)
        return
    loss = backend.call(function, *arguments, **options)
    assert backend.numpy(loss.invalid) > 0 and np.isnan(backend.numpy(loss.value)).all()


def test_true_is_any_byte_but_0(backend):
    """As Pillow reads a 1-bit image."""
    plain = np.array([[1, 0, 1], [0, 1, 1], [1, 1, 0], [1, 1, 1]], bool)
    odd = (plain * np.uint8(255)).view(bool)

    def results(m):
        calls = [
            ("mse_loss", X, m, {}),
            ("mse_loss", m, X, {}),
            ("mse_loss", X, m, {"ignore_value": True}),
            ("mse_loss", X, 0 * X, {"sample_weight": m, "reduction": "sum"}),
            ("mse_loss", X, 0 * X, {"mask": m, "denominator": m[0, :1]}),
            ("cross_entropy", X, m[:, 0], {"class_weight": m[1], "reduction": "sum"}),
            ("cross_entropy", X, m[:, 0], {"ignore_index": 1}),
            ("kl_divergence", X, m, {}),
            ("sigmoid_dice_loss", X, m, {}),
        ]
        found = [backend.run(name, a, b, **options).value for name, a, b, options in calls]
        return [*found, backend.numpy(backend.call("confusion_matrix", m, m, num_classes=2).matrix)]

    np.testing.assert_equal(results(odd), results(plain))


def test_a_one_bit_png(tmp_path):
    image = pytest.importorskip("PIL.Image")
    image.fromarray(np.eye(4, dtype=bool)).save(tmp_path / "mask.png")
    assert rm.mse_loss(np.eye(4), np.asarray(image.open(tmp_path / "mask.png"))) == 0


@pytest.mark.parametrize("fill", [-999.9, 1e20, 9.96921e36])
def test_a_fill_value_that_went_through_float32(place, fill):
    target = np.array([1, fill, 3])
    widened = target.astype(np.float32).astype(float)
    for data, sentinel in ((widened, fill), (target, np.float32(fill))):
        assert place.run("mse_loss", np.zeros(3), data, ignore_value=sentinel).value == 5
    sentinels = (0.0, *(fill + k for k in range(7)))
    assert place.run("mse_loss", np.zeros(3), widened, ignore_value=sentinels).value == 5
    assert place.run("mse_loss", np.zeros(1), np.zeros(1), ignore_value=1e-50).count == 1


@pytest.mark.parametrize("weights", [[1e-50] * 3, [1e50] * 3, [1, -1, 1]], ids=str)
def test_class_weights_that_are_bad_data(backend, weights):
    assert_bad_data(backend, r"class_weight\[[01]\]", "cross_entropy", X, Y, class_weight=weights)
    arguments = X, np.eye(3, dtype=np.float32), Y
    assert_bad_data(
        backend, "class_weight", "linear_cross_entropy", *arguments, class_weight=weights
    )


def test_negative_arrays_are_bad_data(backend):
    unused = [1, 1, -1]
    for name in ("cross_entropy", "dice_loss"):
        assert_bad_data(backend, r"class_weight\[2\] is -1", name, X, Y, class_weight=unused)
    for pos_weight, where in ((unused, r"\[2\]"), ([unused], r"\[0, 2\]")):
        arguments = "binary_cross_entropy_with_logits", X, X > 0
        assert_bad_data(backend, f"pos_weight{where} is -1", *arguments, pos_weight=pos_weight)
    for denominator in np.array([[-2], [np.nan], [np.inf]]):
        for more in ({}, {"by_axis": 0}):
            assert_bad_data(
                backend, "denominator", "mse_loss", X, X, denominator=denominator, **more
            )
        arguments = "linear_cross_entropy", X, np.eye(3, dtype=np.float32), Y
        assert_bad_data(backend, "denominator", *arguments, denominator=denominator)


def test_the_weight_of_an_absent_class_may_be_infinite(backend):
    """As `1 / bincount` gives it."""
    found = backend.run("cross_entropy", X, Y, class_weight=[1, 2, np.inf])
    assert_agrees(found, compute("cross_entropy", X, Y, class_weight=[1, 2, 0]), np.float32)


@pytest.mark.parametrize("options", [{}, {"reduction": "sequence_mean"}, {"by_axis": 0}], ids=str)
@pytest.mark.parametrize("size", [-110, 110])
def test_sample_weights_beyond_float32(backend, options, size):
    weights = np.exp(size + np.sin(np.arange(12.0))).reshape(X.shape)
    expected = backend.run("mse_loss", X, 0 * X, sample_weight=weights / weights.max(), **options)
    if backend.on_host and "by_axis" not in options:
        found = backend.run("mse_loss", X, 0 * X, sample_weight=weights, **options)
        np.testing.assert_allclose(found.value, expected.value, 1e-6)
        np.testing.assert_allclose(found.grad, expected.grad, 1e-6)
    else:
        assert_bad_data(backend, "Rescale", "mse_loss", X, 0 * X, sample_weight=weights, **options)
    weights[:, 0] = 1  # beside which the tiny ones do not matter
    if size < 0:
        assert not backend.run("mse_loss", X, 0 * X, sample_weight=weights, **options).invalid


def test_dice_with_sample_weights_beyond_float32(place):
    weights = np.full(4, 1e-50)
    if place.on_host:
        assert_bad_data(place, "Rescale them", "dice_loss", X, Y, sample_weight=weights)
    else:
        with pytest.raises(rm.DataError, match="rescale them"):
            float(place.call("dice_loss", X, Y, sample_weight=weights))


def test_a_weight_that_rounding_made_negative():
    weights = np.cos(np.deg2rad(np.array([0, 90], np.float32)))
    with pytest.raises(rm.DataError, match=r"pass sample_weight.clip\(0\)"):
        rm.mse_loss([1, 2], [0, 0], sample_weight=weights)
    assert rm.mse_loss([1, 2], [0, 0], sample_weight=weights.clip(0)) == 1


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_a_mask_is_not_taken_for_logits(dtype):
    m = (X > 0).astype(dtype)
    pointwise = rm.sigmoid_dice_loss, rm.sigmoid_focal_loss, rm.binary_cross_entropy_with_logits
    calls = [(loss, m, m) for loss in (*pointwise, rm.kl_divergence)]
    calls += [(loss, m, Y) for loss in (rm.cross_entropy, rm.dice_loss, rm.nll_loss)]
    for loss, *arguments in [*calls, (rm.distillation_loss, X, m)]:
        with pytest.raises(TypeError, match=r"as a mask does.*confusion_matrix"):
            loss(*arguments)
    assert rm.confusion_matrix(m, m, num_classes=2).accuracy == 1 and rm.mse_loss(m, m) == 0


def test_one_class_is_refused():
    scores, labels = np.array([[1.0], [-1], [1]]), [1, 0, 0]
    for input, options in ((scores, {}), ([0, 0, 0], {"num_classes": 1})):
        with pytest.raises(rm.ShapeError, match=r"threshold.*num_classes=2"):
            rm.confusion_matrix(input, labels, **options)
    assert rm.confusion_matrix(scores[:, 0] > 0, labels, num_classes=2).accuracy == 2 / 3
    for loss in (rm.cross_entropy, rm.focal_loss, rm.token_stats, rm.dice_loss, rm.nll_loss):
        with pytest.raises(rm.ShapeError, match="one class"):
            loss(scores, [0, 0, 0])


def test_a_weight_that_a_sequences_mean_would_cancel_is_refused():
    rewards, mask = np.array([[1.0], [2], [3], [4]]), X < 0.9
    for weights in (rewards, np.broadcast_to(rewards, X.shape), rewards * mask):
        with pytest.raises(ValueError, match=r"cancels it.*reduction='none'"):
            rm.mse_loss(X, 0 * X, sample_weight=weights, reduction="sequence_mean")
    values = rm.mse_loss(X, 0 * X, mask=mask, reduction="none") * rewards
    expected = np.mean(rewards[:, 0] * (X**2 * mask).sum(1) / mask.sum(1))
    assert float(rm.masked_mean(values, mask=mask, reduction="sequence_mean")) == pytest.approx(
        expected
    )
    one_each = rewards * np.eye(4, 3)  # which may happen to any batch
    assert rm.mse_loss(X, X, sample_weight=one_each, reduction="sequence_mean").count == 3


def test_advice_that_leads_to_the_right_result():
    with pytest.raises(TypeError, match=r"pass input.astype\(int\)\.$"):
        rm.confusion_matrix(Y.astype(float), Y, num_classes=2)
    with pytest.raises(TypeError, match=r"predictions\. For one score .* threshold"):
        rm.confusion_matrix(X[:, 0], Y, num_classes=2)
    with pytest.raises(TypeError, match=r"'class_weight'\. It takes"):
        rm.sigmoid_dice_loss(X, X > 0, class_weight=[1, 2, 3])
    for one_hot in (np.eye(3)[Y], np.eye(3, dtype=int)[Y]):
        with pytest.raises(
            rm.ShapeError, match=r"target.argmax\(1\), and mask those that are all 0\.$"
        ):
            rm.dice_loss(X, one_hot)
        with pytest.raises(rm.ShapeError, match="probabilities, use soft_cross_entropy"):
            rm.cross_entropy(X, one_hot)
