"""The confusion matrix, several axes, float labels and Dice's options, in small blocks."""

import numpy as np
import pytest

import rawmask as rm
from tests.cli.test_command import error_of, run, score, small_blocks_in_an_empty_folder  # noqa: F401
from tests.losses.test_confusion import METRICS


@pytest.fixture
def images(rng):
    x, y = rng.normal(size=(3, 4, 9, 5)).astype(np.float32), rng.integers(0, 3, (3, 9, 5))
    y[rng.random(y.shape) < 0.2] = 255
    np.save("x.npy", x), np.save("y.npy", y.astype(np.uint8)), np.save("p.npy", x.argmax(1))
    return x, y


@pytest.mark.parametrize("input", [("x.npy", "--axis", 1), ("p.npy", "--num-classes", 4)])
def test_the_confusion_matrix(place, images, input):
    arguments = "confusion_matrix", input[0], "y.npy", *input[1:], "--ignore-index", "255,0"
    found = score(*arguments, "--backend", place.name)
    expected = rm.confusion_matrix(*images, axis=1, ignore_index=(255, 0))
    for name in ("matrix", "count", "invalid", *METRICS):
        np.testing.assert_array_equal(np.array(found[name], float), getattr(expected, name))
    lines = [line.split() for line in run(*arguments).stdout.splitlines()]
    assert lines[0] == ["class", "precision", "recall", "iou", "dice", "kept"]
    assert lines[2][3] == f"{expected.iou[1]:.4f}" and lines[6][0] == "mean_iou"


def test_its_errors(place, images):
    def error(*arguments):
        return error_of("confusion_matrix", *arguments, "--backend", place.name)

    assert "need --num-classes" in error("p.npy", "y.npy")
    assert "--ignore-index 255" in error("x.npy", "y.npy", "--axis", 1)
    assert "takes no --grad" in error("x.npy", "y.npy", "--grad", "g.npy")
    assert "p.npy: input[" in error("p.npy", "y.npy", "--num-classes", 3, "--ignore-index", 255)


@pytest.mark.parametrize("flags", [("--by-axis", "2,0"), ("--by-axis", 2, "--by-axis", -3)])
def test_several_axes(images, flags):
    arguments = "cross_entropy", "x.npy", "y.npy", "--axis", 1, "--ignore-index", 255, *flags
    found, (x, y) = score(*arguments, "--grad", "g.npy"), images
    expected = rm.cross_entropy(x, y, axis=1, ignore_index=255, by_axis=(2, 0), grad=True)
    np.testing.assert_allclose(found["value"], expected.value, 1e-6)
    np.testing.assert_allclose(np.load("g.npy"), expected.grad, atol=1e-7)
    np.testing.assert_allclose(found["accuracy"], (x.argmax(1) == y).sum(1).T / expected.count)
    assert run(*arguments).stdout.splitlines()[2].split()[0] == "(0,1)"
    assert "integer" in error_of(*arguments, "--by-axis", 1.5)


def test_dices_options_and_float_labels(images):
    (x, y), weights = images, np.array([1, 3, 0.5, 2])
    np.save("w.npy", weights), np.save("f.npy", np.where(y == 255, np.nan, y))
    flags = "--class-weight", "w.npy", "--no-include-absent", "--cross-entropy-weight", 1
    arguments = "x.npy", "f.npy", "--axis", 1, "--ignore-index", "nan", "--grad", "g.npy"
    options = {"axis": 1, "ignore_index": 255, "grad": True}
    dice = {"class_weight": weights, "include_absent": False, "cross_entropy_weight": 1}
    for name, own, more in (("dice_loss", flags, dice), ("cross_entropy", (), {})):
        expected = getattr(rm, name)(x, y, **options, **more)
        assert score(name, *arguments, *own)["value"] == pytest.approx(float(expected))
        np.testing.assert_allclose(np.load("g.npy"), expected.grad, atol=1e-7)
