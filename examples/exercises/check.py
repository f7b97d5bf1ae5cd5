"""Say whether one of the first two exercises is solved, and if not, why."""

import argparse
import runpy
import sys
from collections.abc import Callable, Iterator

import numpy as np

X, Y, MASK = np.array([1.0, 2.0, 6.0]), np.zeros(3), np.array([True, True, False])
PADDED, NOTHING = np.array([1.0, 2.0, np.nan]), np.zeros(3, bool)
Trial = tuple[str, object, object, str]  # the input, what came out, what should, and a hint


def mean(masked_mean: Callable) -> Iterator[Trial]:
    yield "[1, 2] kept and 6 masked", masked_mean(X, MASK), 1.5, "Divide by the number kept."
    yield "[1, 2] kept and NaN masked", masked_mean(PADDED, MASK), 1.5, "0 * NaN is NaN."
    yield "nothing kept", masked_mean(X, NOTHING), 0, "0 / 0 is NaN."
    yield "[1, NaN] kept", masked_mean(PADDED, X != 2), np.nan, "A kept NaN must still show."


def backward(masked_mse: Callable) -> Iterator[Trial]:
    value, step = masked_mse(PADDED, Y, MASK)
    yield "x = [1, 2, NaN] and y = 0", value, 2.5, "Leave the value as it was."
    yield "NaN under the mask", step(1.0), [1, 2, 0], "The backward pass must select too."
    yield "an upstream of 3", step(3.0), [3, 6, 0], "The chain rule multiplies by the upstream."
    yield "an upstream of inf", step(np.inf), [np.inf, np.inf, 0], "Multiply first, then select."
    yield "nothing kept", masked_mse(X, Y, NOTHING)[1](1.0), [0, 0, 0], "0 / 0 is NaN."


def main() -> None:
    exercises = {"mean": (mean, "masked_mean"), "backward": (backward, "masked_mse")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exercise", choices=exercises, help="which one")
    parser.add_argument("file", help="your answer")
    given = parser.parse_args()
    trials, name = exercises[given.exercise]
    with np.errstate(invalid="ignore"):
        for input, found, expected, hint in trials(runpy.run_path(given.file)[name]):
            pair = np.asarray(found, float), np.asarray(expected, float)
            if pair[0].shape != pair[1].shape or not np.allclose(*pair, equal_nan=True):
                print(f"Not solved. With {input}, the result is {found}, not {expected}. {hint}")
                sys.exit(1)
    print("Solved.")


if __name__ == "__main__":
    main()
