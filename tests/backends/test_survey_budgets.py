"""The bytes that the C++ kernels move in each case of the benchmark's survey."""

import pytest

from bench.survey import LONG_ROWS, SURVEY, traffic
from tests import backends

pytestmark = pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
MOST_BYTES, LEAST_COALESCING = 1.15, 0.75
# Each of the others differs from one of these in its arithmetic alone.
DISTINCT = (
    *("cross_entropy", "nll_loss", "token_stats", "dice_loss", "confusion_matrix", "kl_divergence"),
    *("cosine_loss", "mse_loss", "gaussian_nll_loss", "sigmoid_dice_loss"),
    *("class_mask", "full_class_mask", "by_axis", "sample_weight"),
)


def fits_on_the_chip(case):
    """Two long rows do not, so a second pass reads a part of them again."""
    has_two_rows = case.has_classes and not case.has_labels and case.shape == LONG_ROWS
    return not (has_two_rows and (case.mode == "fused" or case.option == "beta"))


def known_miss(case):
    """What holds a case that misses the budgets. docs/performance.md gives the causes."""
    is_long, is_short = case.shape[1] > 100, case.shape[1] == 10
    if case.loss == "nll_loss":  # one element of a sector is all that it needs
        return 0.7, 0.25
    if case.loss == "token_stats" and is_short and case.mode == "loss":
        return 1.22, LEAST_COALESCING
    if case.option == "class_mask" and is_long:
        return 1.22, 0.63
    if case.loss == "dice_loss" and is_long and case.mode == "fused":
        return 1.7, LEAST_COALESCING
    if (case.loss == "sigmoid_dice_loss" and is_long) or case.loss == "fused_tanh":
        return MOST_BYTES, 0.7
    return None


def as_parameter(case):
    is_usual = (case.option or case.loss) in DISTINCT and case.shape[1] != 4096
    is_usual &= case.mode == "fused" or case.loss == "confusion_matrix"
    return pytest.param(case, id=str(case), marks=[] if is_usual else [pytest.mark.exhaustive])


@pytest.mark.parametrize("case", [as_parameter(x) for x in SURVEY if fits_on_the_chip(x)])
def test_bytes_and_coalescing(case):
    most, least = known_miss(case) or (MOST_BYTES, LEAST_COALESCING)
    found = traffic(case)
    assert found.bytes_over_floor <= most and found.coalescing >= least
