"""What would lose a gradient, or take it from the wrong numbers, is right or is refused."""

import math

import numpy as np
import pytest

import rawmask as rm
from tests.table import CROSS_ENTROPY, DISTILLATION, KL, MSE, Row

X, Y = np.sin(np.arange(24.0)).reshape(2, 4, 3), np.array([[0, 1, 2, -100], [2, 2, 0, 1]])


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: rm.cross_entropy(x, Y),
        lambda x: rm.cross_entropy(x, Y, reduction="none"),
        lambda x: rm.cross_entropy(x, Y, by_axis=0),
        lambda x: rm.cross_entropy(x, Y, reduction="sequence_mean", denominator=0),
        lambda x: rm.dice_loss(x, Y),
        lambda x: rm.dice_loss(x, Y, reduction="sequence_mean"),
        lambda x: rm.merge([rm.dice_loss(x, Y), rm.dice_loss(2 * x, Y)]),
        lambda x: rm.merge([rm.mse_loss(x, X**2), rm.mse_loss(X**3, x)]),
        lambda x: rm.linear_cross_entropy(x, X[0], Y),
        lambda x: rm.linear_cross_entropy(x, X[0], Y, reduction="none"),
    ],
)
def test_the_total_stays_on_the_tape(loss):
    rm.check_grad(lambda x: (loss(x).total / 3).sum() + (x * x).sum(), X)
    assert type(loss(X).total) is np.ndarray


@pytest.mark.parametrize("losing", [math.sqrt, float, int, round, np.float64])
def test_a_python_number_is_refused_within_value_and_grad(losing):
    with pytest.raises(TypeError, match="lose"):
        rm.value_and_grad(lambda x: losing(rm.cross_entropy(x, Y)) + x.sum())(X)


def test_logging_is_not_refused():
    def objective(x):
        loss = rm.cross_entropy(x, Y)
        assert f"{loss:.3f}" == f"{float(loss.value):.3f}"
        return loss

    assert float(rm.value_and_grad(objective)(X)[0]) == float(objective(rm.Tape().watch(X)))


@pytest.mark.parametrize(
    "use",
    [
        lambda w, buffer: w * buffer,
        lambda w, buffer: buffer @ w.T,
        lambda w, buffer: rm.mse_loss(w, buffer),
        lambda w, buffer: rm.mse_loss(buffer, w),
        lambda w, buffer: rm.masked_mean(w, sample_weight=buffer, by_axis=0),
        lambda w, buffer: rm.sigmoid_dice_loss(w, buffer),
        lambda w, buffer: rm.linear_token_stats(buffer, w, np.zeros(len(w), int)).entropy,
        rm.primitive(lambda w, buffer: (w * buffer, lambda grad: (grad * buffer, None))),
    ],
)
@pytest.mark.parametrize("rows", [2, 500])
def test_a_refilled_buffer_gives_the_right_gradient_or_is_refused(rng, use, rows):
    w, *batches = rng.random((3, rows, 8))

    def gradient(is_copied):
        tape, buffer, total = rm.Tape(), np.empty_like(w), 0
        variable = tape.watch(w)
        for batch in batches:
            buffer[...] = batch
            total = total + use(variable, buffer.copy() if is_copied else buffer).sum()
        return tape.gradient(total, variable)

    expected = gradient(is_copied=True)
    try:
        np.testing.assert_array_equal(gradient(is_copied=False), expected)
    except ValueError as error:
        assert "Pass a copy" in str(error)


def test_only_what_the_gradient_reads_must_stay():
    tape, buffer, index = rm.Tape(), np.ones(3), np.array([0, 1])
    x = tape.watch(np.ones(3))
    added, picked = (x + buffer).sum(), x[index].sum()
    buffer += 1
    index += 1
    assert tape.gradient(added, x).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="has changed"):
        tape.gradient(picked, x)


@pytest.mark.parametrize(
    ("row", "positions", "classes", "axis"),
    [
        (CROSS_ENTROPY, (9,), 301, -1),
        (CROSS_ENTROPY, (2, 400), 21, 1),
        (CROSS_ENTROPY, (450,), 3, -1),
        (CROSS_ENTROPY, (2,), 100_003, -1),
        (KL, (9,), 7, -1),
        (DISTILLATION, (9,), 7, -1),
        (MSE, (9000,), 0, -1),
        (Row("sigmoid_dice_loss", {}), (9, 4), 0, -1),
    ],
    ids=str,
)
def test_on_a_gpu_a_refilled_buffer_gives_nan(gpu, rng, row, positions, classes, axis):
    batches = [row.sample(rng, positions, np.float32, classes, axis) for _ in range(2)]
    for refilled in range(2):
        (arguments, options), tape = batches[0], rm.Tape()
        arrays = [gpu.array(x) for x in arguments]
        x = tape.watch(arrays[0])
        loss = gpu.call(row.name, x, arrays[1], **options)
        assert np.isfinite(gpu.numpy(tape.gradient(loss, x))).all()
        arrays[refilled][...] = gpu.array(batches[1][0][refilled])
        assert np.isnan(gpu.numpy(tape.gradient(loss, x))).all()


def test_on_a_gpu_an_index_out_of_range_gives_nan(gpu):
    wild, safe = np.array([[1, 7], [-100, -2]]), np.array([[1, 0], [0, -2]])
    for index in (
        lambda i: i,
        lambda i: (..., i),
        lambda i: (slice(None), None, i),
        lambda i: (0, slice(None), i),
        lambda i: (i, ..., i),
    ):
        tape = rm.Tape()
        x = tape.watch(gpu.array(X))
        picked = x[index(gpu.array(wild))]
        is_valid = X[index(safe)] == X[index(np.where(wild == safe, safe, 1))]
        np.testing.assert_array_equal(
            gpu.numpy(picked.value), np.where(is_valid, X[index(safe)], np.nan)
        )
        masked = rm.masked_mean(picked, mask=gpu.array(is_valid), reduction="sum")
        assert gpu.numpy(tape.gradient(masked, x)).sum() == is_valid.sum()
        assert np.isnan(gpu.numpy(tape.gradient(picked.sum(), x))).any()
