"""`linear_cross_entropy` against `cross_entropy` on the full logits."""

from types import SimpleNamespace

import numpy as np
import pytest

import rawmask as rm
from rawmask._autodiff.variable import value_of
from rawmask._losses import projection as _projection
from rawmask._losses.layer import Layer
from tests.memory import extra_bytes
from tests.table import BFLOAT16

CLASSES = 130


@pytest.fixture(autouse=True)
def chunks_of_five_rows(monkeypatch, request):
    if "memory" not in request.node.name:
        monkeypatch.setattr(_projection, "CHUNK_BYTES", 5 * CLASSES * 4)
        monkeypatch.setattr("rawmask._losses.layer.BLOCK_BYTES", 1000)


def sample(rng, dtype=np.float32):
    matrices = [
        rng.normal(size=shape).astype(dtype) for shape in ((4, 6, 8), (CLASSES, 8), (CLASSES,))
    ]
    labels = np.where(rng.random((4, 6)) < 0.6, rng.integers(0, CLASSES, (4, 6)), -100)
    labels[2], labels[-1, -1] = -100, -100
    matrices[0][labels == -100] = np.nan
    return matrices, labels


def fused(backend, matrices, labels, upstream=None, **options):
    tape, waits = rm.Tape(), backend.emulator and backend.emulator.host_reads
    variables = x, w, b = [tape.watch(backend.array(matrix)) for matrix in matrices]
    loss = backend.call("linear_cross_entropy", x, w, labels, linear_bias=b, **options)
    gradients, again = (
        [backend.numpy(g) for g in tape.gradient(loss, variables, backend.array(upstream))]
        for _ in range(2)
    )
    for first, second, matrix in zip(gradients, again, matrices, strict=True):
        np.testing.assert_array_equal(first.astype(float), second.astype(float))
        assert first.dtype == matrix.dtype
    assert not backend.emulator or backend.emulator.host_reads == waits
    return backend.fields(loss), gradients


def check(backend, matrices, labels, tolerance=1e-5, upstream=None, max_kept=None, **options):
    result, gradients = fused(backend, matrices, labels, upstream, max_kept=max_kept, **options)
    tape = rm.Tape()
    variables = x, w, b = [tape.watch(np.nan_to_num(matrix.astype(float))) for matrix in matrices]
    plain = rm.cross_entropy(x @ w.T + b, labels, **options)
    for name in ("value", "total", "weight", "count", "invalid"):
        np.testing.assert_allclose(
            getattr(result, name), value_of(getattr(plain, name)), rtol=tolerance, atol=1e-6
        )
    for actual, expected in zip(gradients, tape.gradient(plain, variables, upstream), strict=True):
        np.testing.assert_allclose(
            actual.astype(float), expected, atol=tolerance * abs(expected).max(initial=0)
        )
    assert not gradients[0][labels == -100].astype(float).any()
    return result


@pytest.mark.parametrize("reduction", ["mean", "sum", "none", "sequence_mean"])
def test_reductions_and_options(backend, rng, reduction):
    matrices, labels = sample(rng)
    upstream = np.asarray(rng.normal(size=labels.shape if reduction == "none" else ()), np.float32)
    check(backend, matrices, labels, upstream=upstream, reduction=reduction)
    options = {
        "mask": rng.random((1, 6)) < 0.9,
        "sample_weight": rng.choice([0, 1.0, 2], (4, 6)),
        "class_weight": rng.random(CLASSES),
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "ignore_index": (-100, 5),
        **({"denominator": np.array(7.0)} if "mean" in reduction else {}),
    }
    check(backend, matrices, labels, upstream=upstream, reduction=reduction, max_kept=20, **options)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float64, 1e-12), (np.float16, 1e-3), (BFLOAT16, 1e-2)]
)
def test_dtypes(place, rng, dtype, tolerance):
    result = check(place, *sample(rng, dtype), tolerance)
    assert result.value.dtype == (np.float64 if dtype is np.float64 else np.float32)


def test_shapes(place, rng):
    (x, w, b), labels = sample(rng)
    check(place, [x[:, :-1], np.asfortranarray(w), b], labels[:, :-1])
    check(place, [np.ones(8, np.float32), w, b], np.array(3))
    check(place, [x[:0], w, b], labels[:0], reduction="sequence_mean")
    assert check(place, [x, w, b], np.full_like(labels, -100), max_kept=0, empty=3.0).value == 3


def test_only_the_slots_are_multiplied(place, rng, monkeypatch):
    (x, w, _), labels = sample(rng)
    kept, multiplied, project = (labels >= 0).sum(), [], Layer.project
    monkeypatch.setattr(Layer, "project", lambda *x: multiplied.append(len(x[-1])) or project(*x))
    for max_kept, slots in ((None, labels.size), (kept, kept), (kept + 2, kept + 2)):
        multiplied.clear()
        tape = rm.Tape()
        weight = tape.watch(place.array(w))
        tape.gradient(
            place.call("linear_cross_entropy", x, weight, labels, max_kept=max_kept), weight
        )
        assert sum(multiplied) == (kept if place.on_host else slots)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_half_precision_products_suit_tensor_cores(emulated, rng, dtype):
    gpu, (matrices, labels) = emulated.emulator, sample(rng, dtype)
    check(emulated, matrices, labels, 2e-2)
    aligned = [x for x in gpu.products if CLASSES - 2 in x.matrices[0].shape + x.matrices[1].shape]
    assert len(aligned) == len(gpu.products) // 2  # the others are the last 2 classes'
    for product in aligned:
        left, right, out = product.matrices
        assert left.dtype == right.dtype == dtype
        assert not any(n % 16 for x in (left, right, out) for n in (x.ctypes.data, max(x.strides)))
    additions = [x.matrices[2] for x in aligned if x.accumulates]
    assert additions and all(x.dtype == np.float32 and x.size == 128 * 8 for x in additions)


@pytest.mark.parametrize("weight", [1e-9, 1e9])
def test_float16_gradients_neither_vanish_nor_overflow(gpu, rng, weight):
    options = {"reduction": "sum", "class_weight": np.full(CLASSES, weight)}
    check(gpu, *sample(rng, np.float16), 1e-3, upstream=np.array(1 / weight, np.float32), **options)


@pytest.mark.parametrize(
    ("rows", "features", "wants_weight", "sizes"),
    [
        (8192, 4096, True, {2048}),
        (5000, 4096, True, {2500}),
        (8192, 512, True, {512}),
        (8192, 4096, False, {256}),
    ],
)
def test_the_rows_and_memory_of_a_chunk_on_a_gpu(rows, features, wants_weight, sizes):
    projection = SimpleNamespace(
        kept=SimpleNamespace(rows=np.arange(rows)),
        real=np.dtype("f4"),
        xp=None,
    )
    weight = np.broadcast_to(0, (128_256, features))
    chunks = _projection.Projection._chunks(projection, weight, wants_weight)
    assert {x.stop - x.start for x in chunks} == sizes


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
def test_half_precision_factors_give_float32_logits(place, rng, dtype):
    x, w = (rng.normal(size=(n, 1024)).astype(dtype) for n in (8, 4000))
    w, labels = (w / 8).astype(dtype), rng.integers(0, len(w), len(x))  # logits of deviation 4
    expected = rm.token_stats(x.astype(float) @ w.astype(float).T, labels).log_prob.value
    actual = place.call("linear_token_stats", x, w, labels).log_prob.value
    assert abs(place.numpy(actual) - expected).max() < 1e-3


def test_more_kept_rows_than_max_kept(backend, rng):
    matrices, labels = sample(rng)
    bound = (labels >= 0).sum() - 2
    with pytest.raises(rm.DataError, match=f"max_kept is {bound}|2 position"):
        float(backend.call("linear_cross_entropy", *matrices[:2], labels, max_kept=bound))
    if not backend.on_host:
        result, (d_input, d_weight, d_bias) = fused(backend, matrices, labels, max_kept=bound)
        assert result.invalid == 2 and np.isnan(result.value)
        assert np.isnan(d_weight).all() and np.isnan(d_bias).all()
        assert (np.isnan(d_input).all(axis=-1) == (labels >= 0)).all()


def test_a_bad_label(backend, rng):
    (x, w, _), labels = sample(rng)
    labels[1, 1] = CLASSES
    with pytest.raises(rm.DataError, match=r"linear_cross_entropy: target\[1, 1\]|1 position"):
        float(backend.call("linear_cross_entropy", x, w, labels))


def test_refusals(rng):
    (x, w, b), labels = sample(rng)
    for error, message, arguments, options in [
        (rm.ShapeError, r"linear_weight\.T", (x, w.T, labels), {}),
        (rm.ShapeError, r"target should have shape \(4, 6\)", (x, w, labels.T), {}),
        (rm.ShapeError, "linear_bias has shape", (x, w, labels), {"linear_bias": b[1:]}),
        (TypeError, "unknown option 'grad'", (x, w, labels), {"grad": True}),
        (TypeError, "unknown option 'axis'", (x, w, labels), {"axis": 1}),
        (ValueError, "max_kept is -1", (x, w, labels), {"max_kept": -1}),
    ]:
        with pytest.raises(error, match=f"linear_cross_entropy: .*{message}"):
            rm.linear_cross_entropy(*arguments, **options)


def test_scratch_memory_does_not_grow_with_the_rows():
    weight = np.zeros((30_522, 16), np.float32)

    def scratch(rows):
        x, labels = np.zeros((rows, 16), np.float32), np.zeros(rows, int)
        step = rm.value_and_grad(lambda x, w: rm.linear_cross_entropy(x, w, labels), (0, 1))
        return extra_bytes(lambda: step(x, weight)) - x.nbytes - weight.nbytes

    assert scratch(8192) < scratch(2048) + 10**6 < 150 * 10**6
