"""`token_stats`, `distillation_loss`, their linear forms, `nll_loss` and `next_token_labels`."""

import numpy as np
import pytest

import rawmask as rm
from rawmask._losses import projection
from tests import backends
from tests.losses.test_logit_options import SHAPES
from tests.losses.test_losses import check_masked
from tests.memory import extra_bytes
from tests.reference import check, compute, log_softmax, transformed
from tests.table import BFLOAT16, CROSS_ENTROPY, DISTILLATION, Row, spoiled


@np.errstate(all="ignore")
def textbook_stats(x, y, upstreams, logit_scale=1.0, softcap=None, class_mask=True):
    """For kept rows: the four fields, the gradient, and the size of its terms."""
    z, derivatives = transformed(
        np.where(class_mask, x.astype(float), -np.inf), logit_scale, softcap
    )
    log_p, one_hot = log_softmax(z), y[:, None] == np.arange(x.shape[1])
    p = np.exp(log_p)
    p_log_p = np.where(p == 0, 0, p * log_p)
    entropy, (u, v) = -p_log_p.sum(axis=1), upstreams[:, :, None]
    terms = -u * np.where(one_hot, np.expm1(log_p), p), -v * p_log_p, -v * p * entropy[:, None]
    fields = log_p[one_hot], entropy, z[one_hot] == z.max(axis=1), np.ones(len(x), bool)
    return fields, sum(terms) * derivatives, sum(map(abs, terms)) * derivatives


def check_stats(backend, rng, x, y, axis=-1, **options):
    kept = rng.random(y.shape) < 0.8
    upstreams = np.where(kept, rng.normal(size=(2, *y.shape)), np.nan).astype(np.float32)
    rows = np.moveaxis(x, axis, -1)[kept]
    fields, gradient, size = textbook_stats(rows, y[kept], upstreams[:, kept], **options)

    tape = rm.Tape()
    x, y = spoiled((x, y), kept, axis)
    watched = tape.watch(backend.array(x))
    stats = backend.call("token_stats", watched, y, mask=kept, axis=axis, **options)
    for actual, expected in zip(stats, fields, strict=True):
        actual = backend.numpy(getattr(actual, "value", actual))
        assert actual.dtype == (bool if expected.dtype == bool else np.float32)
        # Unless the label has the largest logit, a term of 1 in the sum rounds the entropy.
        rounding = np.where(fields[2], 1e-37, 2**-23 * (expected is fields[1]))
        assert (abs(actual[kept] - 1.0 * expected) <= 1e-5 * abs(expected) + rounding).all()
        assert not actual[~kept].any()
    actual = tape.gradient(rm.stack(stats[:2]), watched, backend.array(upstreams))
    actual = np.moveaxis(backend.numpy(actual).astype(float), axis, -1)
    rounding = abs(gradient) * (2**-8 if x.dtype == BFLOAT16 else 0) + 1e-37
    assert (abs(actual[kept] - gradient) <= 1e-5 * size + rounding).all()
    assert not actual[~kept].any()


@pytest.mark.parametrize("options", [{}, {"softcap": 6.0, "logit_scale": 0.7}], ids=str)
def test_token_stats(backend, rng, options):
    for positions, classes, axis in [*SHAPES, ((3,), 100_003, -1)][: 3 if options else None]:
        (x, y), _ = CROSS_ENTROPY.sample(rng, positions, np.float32, classes, axis)
        y.flat[::3] = x.argmax(axis).flat[::3]
        check_stats(backend, rng, x, y, axis, **options)


def test_token_stats_of_extreme_rows(backend, rng):
    for classes in (9, 2000):
        (x, y), _ = CROSS_ENTROPY.sample(rng, (12,), np.float32, classes)
        y[:] = 8
        x[:3, 8], x[3:6, 7], x[6:9, :7], x[9:, :7] = 40, 40, -np.inf, np.finfo(np.float32).min
        check_stats(backend, rng, x, y)
    check_stats(backend, rng, x, y, class_mask=np.arange(classes) % 3 > 0)


@pytest.mark.parametrize("beta", [0.0, 1.0, 0.3])
def test_distillation(backend, rng, beta):
    row = Row("distillation_loss", {"beta": beta, "temperature": 1.5})
    for positions, classes, axis in SHAPES:
        for tape in (False, True):
            check_masked(backend, rng, row, positions, classes=classes, axis=axis, tape=tape)
    (x, y), options = row.sample(rng, (4,), classes=3001)
    check(backend, row.name, x[:, 1:], y[:, :-1].astype(BFLOAT16), **options)
    x[:, :2000] = y[:, :2000] = -np.inf
    x[0, :2000] = y[0, :2000] = np.finfo(np.float32).min
    (y if beta < 1 else x)[1, 2500:] = -np.inf
    check(backend, row.name, x + np.float32(500), y, **options | {"temperature": 2.0})
    assert abs(backend.run(row.name, y, y, **options).value) < 1e-6


def test_each_model_has_its_own_scale_and_cap(backend, rng):
    options = {"logit_scale": 2.0, "teacher_logit_scale": 0.5, "teacher_softcap": 3.0}
    check_masked(backend, rng, DISTILLATION, (5,), classes=130, softcap=7.0, **options)


def test_the_teacher_is_a_constant(rng):
    tape = rm.Tape()
    x, teacher = map(tape.watch, rng.normal(size=(2, 3, 4)))
    assert not tape.gradient(rm.distillation_loss(x, teacher), teacher).any()


@pytest.mark.parametrize("beta", [0.0, 1.0, 0.5])
@pytest.mark.parametrize(("dtype", "classes"), [(BFLOAT16, 50_257), (np.float32, 50_257)])
def test_distillation_reads_each_kept_logit_at_most_twice(emulated, rng, beta, dtype, classes):
    x, y = map(emulated.array, DISTILLATION.sample(rng, (4,), dtype, classes)[0])
    emulated.call("distillation_loss", x, y, beta=beta, mask=np.arange(4) % 2, grad=True)
    for logits in (x, y):
        reads = emulated.emulator.bytes_read(logits) / (logits.nbytes / 2)
        assert 1 <= reads <= (1.001 if dtype == BFLOAT16 else 2)


def test_a_cap_and_the_entropy_move_no_more_bytes(emulated, rng):
    def traffic(function, **options):
        x, y = map(emulated.array, CROSS_ENTROPY.sample(rng, (140,), BFLOAT16, 3001)[0])
        tape = rm.Tape()
        watched = tape.watch(x)
        result = emulated.call(function, watched, y, **options)
        gradient = tape.gradient(
            sum(result[:2]).sum() if function == "token_stats" else result, watched
        )
        return emulated.emulator.bytes_read(x), emulated.emulator.bytes_written(gradient)

    assert (
        traffic("cross_entropy") == traffic("cross_entropy", softcap=30.0) == traffic("token_stats")
    )


def test_nll_loss_reads_only_the_label(emulated, rng):
    x, y = map(emulated.array, CROSS_ENTROPY.sample(rng, (50,), classes=1000)[0])
    emulated.call("nll_loss", x, y, grad=True)
    assert emulated.emulator.bytes_read(x) == 50 * 4


def test_nll_loss_in_place_beside_nans(backend):
    x = backend.array(np.array([[np.nan, -2, np.inf], [3, np.nan, 0]], np.float32))
    result = backend.run("nll_loss", x, np.array([1, 0]), grad_out=x)
    assert result.value == -0.5 and result.grad.tolist() == [[0, -0.5, 0], [-0.5, 0, 0]]


@pytest.fixture
def layers(rng, monkeypatch):
    monkeypatch.setattr(projection, "CHUNK_BYTES", 2000)
    shapes = (3, 5, 6), (130, 6), (130,), (3, 5, 4), (130, 4)
    return [rng.normal(size=x).astype(np.float32) for x in shapes], rng.random((3, 5)) < 0.7


def assert_layer_gradients(backend, actual, d_logits, hidden, weight):
    expected = d_logits @ weight, np.tensordot(d_logits, hidden, [(0, 1)] * 2), d_logits.sum((0, 1))
    for ours, right in zip(actual, expected, strict=True):
        np.testing.assert_allclose(backend.numpy(ours), right, atol=1e-5 * abs(right).max())


@pytest.mark.parametrize("name", ["distillation_loss", "cross_entropy"])
def test_linear_losses_with_logit_options(place, rng, layers, name):
    (hidden, weight, bias, *teacher), kept = layers
    allowed, labels = np.arange(130) % 5 < 4, 5 * rng.integers(0, 26, (3, 5))
    options = {"mask": kept, "class_mask": allowed, "sample_weight": rng.random((3, 1))}
    options |= DISTILLATION.options if name == "distillation_loss" else {"softcap": 3.0}
    target, rest = (
        (labels, [labels]) if "softcap" in options else (teacher[0] @ teacher[1].T, teacher)
    )
    expected = compute(name, hidden @ weight.T + bias, target, **options)

    tape = rm.Tape()
    unread = *spoiled([hidden], kept), *spoiled([weight, bias], allowed)
    watched = [tape.watch(place.array(x)) for x in unread]
    loss = place.call(
        f"linear_{name}", *watched[:2], *rest, linear_bias=watched[2], max_kept=14, **options
    )
    assert float(loss) == pytest.approx(expected.value, 1e-5)
    assert_layer_gradients(place, tape.gradient(loss, watched), expected.grad, hidden, weight)


def test_linear_token_stats(place, rng, layers):
    (hidden, weight, bias, *_), kept = layers
    labels, upstreams = rng.integers(0, 130, (3, 5)), rng.normal(size=(2, 3, 5)).astype(np.float32)
    logits, d_logits = hidden @ weight.T + bias, np.zeros((3, 5, 130))
    fields, d_logits[kept], _ = textbook_stats(logits[kept], labels[kept], upstreams[:, kept])

    tape = rm.Tape()
    watched = [tape.watch(place.array(x)) for x in (*spoiled([hidden], kept), weight, bias)]
    stats = place.call(
        "linear_token_stats", *watched[:2], labels, linear_bias=watched[2], mask=kept
    )
    for actual, expected in zip(stats, fields, strict=True):
        actual = place.numpy(getattr(actual, "value", actual))
        np.testing.assert_allclose(actual[kept], expected, rtol=1e-5)
        assert not actual[~kept].any()
    gradients = tape.gradient(rm.stack(stats[:2]), watched, place.array(upstreams))
    assert_layer_gradients(place, gradients, d_logits, hidden, weight)


@pytest.mark.parametrize("name", ["linear_token_stats", "linear_distillation_loss"])
def test_the_linear_forms_scratch_does_not_grow_with_the_rows(monkeypatch, name):
    monkeypatch.setattr(projection, "CHUNK_BYTES", 2**22)

    def peak(rows):
        x, weight = np.ones((rows, 2), np.float32), np.ones((4096, 2), np.float32)
        rest = [np.zeros(rows, int)] if "stats" in name else [x, weight]
        return extra_bytes(lambda: getattr(rm, name)(x, weight, *rest))

    assert peak(4096) - peak(1024) < 3072 * 200  # a row of logits has 16,384 bytes


def test_next_token_labels(place):
    def labels(*arguments, **options):
        options = {
            k: place.array(np.array(x)) if k != "ignore_index" else x for k, x in options.items()
        }
        result = place.numpy(rm.next_token_labels(*map(place.array, arguments), **options))
        assert result.dtype == np.int64
        return result.tolist()

    tokens = np.array([[1, 2, 3, 4, 5]], np.uint8)
    assert labels(tokens) == [[2, 3, 4, 5, -100]]
    assert labels(tokens, attention_mask=[[0, 0, 1, 1, 1]]) == [[-100, -100, 4, 5, -100]]
    assert labels(tokens, attention_mask=[[1.0, 1, 0, 1, 0]], ignore_index=-1) == [[2] + [-1] * 4]
    assert labels(tokens, position_ids=[[0, 1, 0, 1, 2]]) == [[2, -100, 4, 5, -100]]
    assert labels(tokens[:, :0]) == [[]] and labels(tokens[:, :1]) == [[-100]]
    with pytest.raises(rm.ShapeError, match="attention_mask"):
        labels(tokens, attention_mask=[1, 1, 1, 1, 1])


def test_several_eos_tokens(place):
    tokens = place.array(np.array([[5, 1, 0, 7], [5, 6, 0, 1]], np.uint8))
    assert place.numpy(rm.eos_mask(tokens, [0, 1, 999])).sum(axis=1).tolist() == [2, 3]
    assert place.numpy(rm.eos_mask(tokens, ())).all()


@pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
def test_a_capped_row_of_151_936_classes_is_read_once(rng):
    with backends.opened("cupy@emulator") as gpu:
        x, y = map(gpu.array, CROSS_ENTROPY.sample(rng, (2,), BFLOAT16, 151_936)[0])
        gpu.call("cross_entropy", x, y, softcap=30.0, grad=True)
        assert gpu.emulator.bytes_read(x) == x.nbytes


@pytest.mark.parametrize(
    ("positions", "classes", "axis"),
    [((40,), 4, -1), ((2, 20), 21, 1), ((40,), 301, -1), ((9,), 4099, -1), ((3,), 90_001, -1)],
)
def test_the_first_maximum_wins_a_tie(backend, rng, positions, classes, axis):
    x = np.minimum(rng.normal(size=(*positions, classes)), 2 if classes > 99 else 0).astype("f4")
    first, last = x.argmax(-1), classes - 1 - x[..., ::-1].argmax(-1)
    second = np.where(np.arange(classes) == first[..., None], -9, x).argmax(-1)
    x = np.ascontiguousarray(np.moveaxis(x, -1, axis))
    for labels in (first, second, last):
        correct = backend.call("token_stats", x, labels, axis=axis).correct
        np.testing.assert_array_equal(backend.numpy(correct), labels == first)


def test_a_tie_in_the_linear_form(place):
    stats = place.call("linear_token_stats", np.zeros((4, 2)), np.ones((4, 2)), np.arange(4))
    assert place.numpy(stats.correct).tolist() == [True, False, False, False]


@pytest.mark.parametrize("padding", [-np.inf, -10_000])
def test_an_additive_attention_mask_is_bad_data(place, padding):
    tokens, mask = place.array(np.array([0, 0, 1, 1])), np.array([padding, padding, 0, 0])
    with pytest.raises(rm.DataError, match="additive" if place.on_host else "bad data"):
        labels = rm.next_token_labels(tokens, place.array(mask))
        float(place.call("cross_entropy", np.zeros((4, 2), "f4"), labels))
