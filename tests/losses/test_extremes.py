"""Huge logits, excluded classes, confident predictions, and what must stay NaN."""

import numpy as np
import pytest

import rawmask as rm
from tests.reference import SOFT, check
from tests.table import CLASS_LOSSES, DISTILLATION, LOSSES, SMOOTHED, each

# Between them these reach every softmax loop but the split one: (classes, class axis).
LOOPS = pytest.mark.parametrize(("classes", "axis"), [(5, 1), (5, 0), (1500, 1)])
# The others take no logits, or compare them with a teacher's.
SOFTMAX = [
    row for row in CLASS_LOSSES if row.name not in ("nll_loss", "cosine_loss", DISTILLATION.name)
]


def check_rows(backend, row, logits, labels, axis, **options):
    """`logits` are (rows, classes). Soft losses get the labels as one-hot targets."""

    def placed(array):
        return np.ascontiguousarray(np.moveaxis(array, 1, axis), np.float32)

    if row.name in SOFT:
        labels = placed(labels[:, None] == np.arange(logits.shape[1]))
    options = row.options | {"axis": axis, "reduction": "none"} | options
    return check(backend, row.name, placed(logits), labels, **options)


@each(SOFTMAX)
@LOOPS
def test_huge_logits(backend, rng, row, classes, axis):
    noise, labels = rng.normal(size=(8, classes)), rng.integers(0, classes, 8)
    plain = {"z_loss": 0.0} if row is SMOOTHED else {}  # whose square of 1e30 is truly out of range
    for logits in (noise + 1e4, noise - 1e4, noise * 1e4, noise * 1e30, noise * 0 + 1e30):
        assert np.isfinite(check_rows(backend, row, logits, labels, axis, **plain).value).all()


@each([row for row in SOFTMAX if row is not SMOOTHED])
@LOOPS
def test_confident_predictions(backend, rng, row, classes, axis):
    logits, labels = rng.normal(size=(8, classes)), rng.integers(0, classes, 8)
    logits[np.arange(8), labels] = np.linspace(23, 34, 8)
    values = check_rows(backend, row, logits, labels, axis).value
    assert ((values > 0) & (values < 1e-6)).all()


@each([*SOFTMAX, DISTILLATION])
@LOOPS
def test_excluded_classes(backend, rng, row, classes, axis):
    logits, labels = rng.normal(size=(8, classes)), np.full(8, classes - 1)
    logits[:, : classes - 2] = -np.inf
    logits[0, -2] = logits[1, -1] = -np.inf  # only the label is left; the label is excluded
    if row.name == "focal_loss":
        logits[1, -1] = 0  # where the reference's derivative is 0 * inf
    values = check_rows(backend, row, logits, labels, axis).value
    assert np.isposinf(values).all() if row is SMOOTHED else np.isfinite(values[2:]).all()


def test_focal_loss_of_an_excluded_label(backend):
    result = backend.run("focal_loss", np.float32([[-np.inf, 0]]), np.array([0]))
    assert result.value == np.inf and result.grad.tolist() == [[-1, 1]]


@each([*SOFTMAX, DISTILLATION])
@LOOPS
def test_a_row_without_a_softmax_is_nan_alone(backend, rng, row, classes, axis):
    logits, labels = rng.normal(size=(8, classes)), np.ones(8, int)
    logits[0, 0], logits[1, 1], logits[2, -1], logits[3] = np.nan, np.nan, np.inf, -np.inf
    logits[4, -1] = -np.nan
    values = check_rows(backend, row, logits, labels, axis).value
    assert np.isnan(values).tolist() == [True] * 5 + [False] * 3


@LOOPS
def test_soft_targets_with_a_shared_maximum(backend, rng, classes, axis):
    shape = (8, classes) if axis else (classes, 8)
    logits, target = rng.integers(0, 2, shape).astype(np.float32), rng.random(shape, np.float32)
    check(backend, "soft_cross_entropy", logits, target, axis=axis)
    check(backend, "soft_cross_entropy", logits, target, axis=axis, tape=True)


@pytest.mark.parametrize(("classes", "axis"), [(256, 0), (1024, 0), (50_257, 0), (50_257, 1)])
def test_many_equal_terms_do_not_drift(backend, classes, axis):
    logits = np.zeros((4, classes))
    logits[:, 0] = [1, 3, 5, 7]
    check_rows(backend, CLASS_LOSSES[0], logits, np.zeros(4, int), axis)


@pytest.mark.parametrize("name", ["binary_cross_entropy_with_logits", "sigmoid_focal_loss"])
def test_saturated_sigmoids(backend, name):
    sizes = np.float32([0, 1e-8, 1, 10, 17, 25, 90, 1e4, 1e30])
    logits = np.concatenate([sizes, -sizes])[:, None]  # a row each, so each is held to its own size
    for target in (0, 1):
        result = check(backend, name, logits, np.full_like(logits, target), reduction="none")
        assert np.isfinite(result.value).all() and np.isfinite(result.grad).all()
    certain = backend.run(name, np.float32([np.inf, -np.inf]), np.float32([1, 0]))
    assert certain.value == 0 and not certain.grad.any()


def test_probabilities_of_zero_and_one(backend):
    x = np.float32([0, 1, 1e-30, 1e-9, 1 - 1e-7])[:, None]
    for target in (0, 1):
        check(backend, "binary_cross_entropy", x, np.full_like(x, target), reduction="none")


@each(LOSSES)
def test_a_kept_nan_shows_and_is_not_bad_data(backend, rng, row):
    arguments, options = row.sample(rng, (20,))
    for index, argument in enumerate(arguments):
        if argument.dtype.kind == "f":
            spoiled = [x.copy() for x in arguments]
            spoiled[index][3] = np.nan
            result = backend.run(row.name, *spoiled, **options)
            assert np.isnan(result.value) and result.invalid == 0
            assert row.name in ("masked_mean", "nll_loss") or np.isnan(result.grad[3]).all()


def test_a_cosine_whose_squares_overflow_is_nan(backend):
    assert np.isnan(backend.run("cosine_loss", np.float32([[1e30, 0]]), np.float32([[1, 0]])).value)


@pytest.mark.parametrize("beta", [0.0, 1.0, 0.3])
def test_distillation_of_huge_logits(backend, rng, beta):
    x, y = rng.normal(size=(2, 8, 1500)).astype(np.float32)
    for student, teacher in ((x + 1e4, y - 1e4), (x * 1e30, y * 1e30), (x * 0 + 1e30, y)):
        check(backend, "distillation_loss", student, teacher, beta=beta)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("cross_entropy", "softcap", 1e39),
        ("cross_entropy", "softcap", 1e37),
        ("cross_entropy", "softcap", 1e-40),
        ("cross_entropy", "logit_scale", 1e39),
        ("cross_entropy", "z_loss", 1e39),
        ("distillation_loss", "temperature", 1e-40),
        ("distillation_loss", "teacher_softcap", 1e39),
        ("smooth_l1_loss", "beta", 1e39),
    ],
)
def test_an_option_beyond_float32_is_refused(name, option, value):
    x = np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match=f"{option}.* beyond the range of float32.*float64 input"):
        getattr(rm, name)(x, [0, 1] if name == "cross_entropy" else x, **{option: value})


def test_large_options_within_range(backend, rng):
    x, y = rng.normal(size=(2, 5, 300)).astype(np.float32)
    check(backend, "cross_entropy", x, np.arange(5), softcap=1e30)
    check(backend, "huber_loss", x, y, delta=1e300)


@pytest.mark.parametrize("classes", [7, 3001])
def test_a_divergence_from_itself_is_not_negative(backend, rng, classes):
    x = 3 * rng.normal(size=(60, classes)).astype(np.float32)
    p, nearly = np.exp(x.astype(float)), x + 1e-6 * rng.normal(size=x.shape).astype(np.float32)
    p = (p / p.sum(axis=1, keepdims=True)).astype(np.float32)
    cases = [("kl_divergence", p, {}), ("cosine_loss", x, {}), ("distillation_loss", nearly, {})]
    for name, target, options in [*cases, ("distillation_loss", nearly, {"beta": 0.5})]:
        values = backend.run(name, x, target, reduction="none", **options).value
        assert values.min() >= 0 and values.max() < 1e-5
    check(backend, "kl_divergence", x, p / 2)  # which is no distribution, and below 0
