"""Small inputs of the kinds that other libraries' users have reported wrong answers for."""

import numpy as np
import pytest

import rawmask as rm

nan, inf = np.nan, np.inf


def f32(values):
    return np.array(values, np.float32)


ROW, ZEROS = [1, 2, 3], [0, 0, 0]
LAST_IS_RIGHT = [0.09003057, 0.24472847, -0.33475904]

# name: (loss, arguments, options, value, count, gradient)
ANSWERS = {
    "all ignored": ("cross_entropy", [f32([ROW]), np.array([-100])], {}, 0, 0, [ZEROS]),
    "all ignored, NaN wanted": (
        "cross_entropy",
        [f32([ROW]), np.array([-100])],
        {"empty": nan},
        nan,
        0,
        [ZEROS],
    ),
    "NaN target ignored": (
        "mse_loss",
        [f32(ROW), f32([0, nan, 1])],
        {"ignore_value": nan},
        2.5,
        2,
        [1, 0, 2],
    ),
    "junk under a mask": (
        "l1_loss",
        [f32([1, inf, 3]), f32([0, nan, 1])],
        {"mask": np.array([True, False, True])},
        1.5,
        2,
        [0.5, 0, 0.5],
    ),
    "NaN target kept": ("mse_loss", [f32(ROW), f32([0, nan, 1])], {}, nan, 3, [2 / 3, nan, 4 / 3]),
    "junk in an ignored row": (
        "cross_entropy",
        [f32([ROW, [nan, inf, -inf]]), np.array([2, -100])],
        {},
        0.40760596,
        1,
        [LAST_IS_RIGHT, ZEROS],
    ),
    "a micro-batch": (
        "cross_entropy",
        [f32([ROW]), np.array([0])],
        {"denominator": 4},
        0.60190149,
        1,
        [[-0.22749236, 0.06118212, 0.16631024]],
    ),
    "sequence means": (
        "masked_mean",
        [f32([[2, 2, 2], [8, 5, 5], [1, 1, 1]])],
        {"mask": np.array([[1, 1, 1], [1, 0, 0], ZEROS]), "reduction": "sequence_mean"},
        5,
        4,
        [[1 / 6] * 3, [0.5, 0, 0], ZEROS],
    ),
    "void pixels": (
        "binary_cross_entropy_with_logits",
        [f32(ZEROS), np.uint8([0, 255, 1])],
        {"ignore_value": 255},
        np.log(2),
        2,
        [0.25, 0, -0.25],
    ),
    "unknown labels": (
        "binary_cross_entropy",
        [f32([[0.25], [0.5], [0.75]]), f32([[0], [2], [1]])],
        {"ignore_value": 2},
        -np.log(0.75),
        2,
        [[2 / 3], [0], [-2 / 3]],
    ),
    "weights with smoothing": (
        "cross_entropy",
        [f32([ROW] * 3), np.array([0, 2, -100])],
        {"class_weight": f32(ROW), "label_smoothing": 0.1},
        0.92427263,
        2,
        [[-0.20857493, 0.05063366, 0.15794126], [0.05693883, 0.16076147, -0.21770031], ZEROS],
    ),
    "an excluded class": (
        "soft_cross_entropy",
        [f32([[0, 0, -inf]]), f32([[1, 0, 0]])],
        {},
        np.log(2),
        1,
        [[-0.5, 0.5, 0]],
    ),
    "an ignored class stays in the softmax": (
        "cross_entropy",
        [f32([ZEROS]), np.array([1])],
        {"ignore_index": 0},
        np.log(3),
        1,
        [[1 / 3, -2 / 3, 1 / 3]],
    ),
    "two ignored labels": (
        "cross_entropy",
        [f32([ROW] * 3), np.uint8([0, 255, 2])],
        {"ignore_index": [0, 255]},
        0.40760596,
        1,
        [ZEROS, ZEROS, LAST_IS_RIGHT],
    ),
    "a sum past float16": (
        "cross_entropy",
        [np.zeros((30_000, 10), np.float16), np.full(30_000, 3, np.int32)],
        {},
        np.log(10),
        30_000,
        None,
    ),
    "a count past uint8": (
        "l1_loss",
        [np.ones(256, np.float32), np.zeros(256, np.float32)],
        {"mask": np.ones(256, np.uint8)},
        1,
        256,
        [1 / 256] * 256,
    ),
}

REFUSALS = {
    "unknown label left in": (
        "binary_cross_entropy",
        [f32([0.25, 0.5]), f32([0, 2])],
        {},
        rm.DataError,
    ),
    "column against vector": (
        "binary_cross_entropy",
        [f32([[0.5]] * 7), f32([1] * 7)],
        {"ignore_value": 2},
        rm.ShapeError,
    ),
    "label too large": ("cross_entropy", [f32([ROW]), np.array([3])], {}, rm.DataError),
    "negative label": ("cross_entropy", [f32([ROW]), np.array([-1])], {}, rm.DataError),
    "ambiguous mask": (
        "mse_loss",
        [f32([ROW] * 3), f32([ZEROS] * 3)],
        {"mask": np.array([True, False, True])},
        rm.ShapeError,
    ),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_answer(backend, case):
    loss, arguments, options, value, count, gradient = ANSWERS[case]
    result = backend.run(loss, *arguments, **options)
    np.testing.assert_allclose(result.value, value, rtol=1e-6)
    assert result.count == count
    if gradient is not None:
        np.testing.assert_allclose(result.grad, gradient, rtol=1e-5)


@pytest.mark.parametrize("case", REFUSALS)
def test_refusal(backend, case):
    loss, arguments, options, error = REFUSALS[case]
    with pytest.raises(error):
        float(backend.call(loss, *arguments, grad=True, **options))
