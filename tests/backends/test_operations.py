"""How much a loss and its gradient put into a GPU's queue, CuPy's own kernels included."""

import numpy as np
import pytest

import rawmask as rm
from tests import backends
from tests.table import BFLOAT16, CROSS_ENTROPY, MSE


@pytest.fixture
def queued(gpu):
    """Runs a function, and gives the number of operations that it queued."""
    if gpu.emulator:
        counter = gpu.emulator
    elif backends.REAL_IS_EMULATED:
        from tests.real_cupy.streams import driver as counter
    else:
        pytest.skip("only an emulated driver counts operations")

    def count(function, *arguments, **options):
        arguments = list(map(gpu.array, arguments))
        options = {name: gpu.array(x) for name, x in options.items()}
        before = counter.operations
        function(*arguments, backend=gpu.name, **options)
        return counter.operations - before

    return count


def through_tape(function, watched=1):
    def run(*arguments, upstream=None, **options):
        tape = rm.Tape()
        variables = [tape.watch(x) for x in arguments[:watched]]
        if watched == 3:
            options["linear_bias"] = variables[2]
        tape.gradient(
            function(*variables[:2], *arguments[watched:], **options), variables, upstream
        )

    return run


def test_operations_counts_all_that_is_queued(emulated):
    gpu = emulated.emulator
    x = gpu.array(np.ones((2, 2), np.float32))
    x += gpu.xp.zeros(2, np.float32)
    rm.masked_mean((x @ x)[0], backend=emulated.name), gpu.cupy.cuda.Stream().record()
    assert (gpu.operations, gpu.launches) == (5, 1)


@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_dice(queued, rng, reduction):
    x, y = CROSS_ENTROPY.sample(rng, (2, 9, 9), axis=1)[0]
    options = {"axis": 1, "cross_entropy_weight": 1.0, "reduction": reduction}
    assert queued(rm.dice_loss, x, y, grad=True, **options) <= 3
    assert queued(through_tape(rm.dice_loss), x, y, **options) <= 5


def test_by_axis(queued, rng):
    x, y = MSE.sample(rng, (2, 3, 8))[0]
    options = {"by_axis": 1, "mask": x > 0}
    assert queued(rm.mse_loss, x, y, grad=True, **options) <= 5
    assert queued(through_tape(rm.mse_loss), x, y, upstream=np.ones(3, "f4"), **options) <= 5


def test_cross_entropy_and_token_stats(queued, rng):
    x, y = CROSS_ENTROPY.sample(rng, (5,))[0]
    assert queued(rm.cross_entropy, x, y, grad=True) <= 2
    assert queued(through_tape(rm.cross_entropy), x, y) <= 3
    assert queued(rm.token_stats, x, y) <= 3


@pytest.mark.parametrize(
    ("dtype", "factors"), [(np.float32, 3), (BFLOAT16, 3), (np.float16, 2)], ids=str
)
@pytest.mark.parametrize("max_kept", [None, 7])
def test_one_chunk_of_linear_cross_entropy(queued, rng, dtype, factors, max_kept):
    """With classes that take two products each time, and with hidden states that are a slice."""
    x, *others = (rng.normal(size=shape).astype(dtype) for shape in ((2, 5, 8), (21, 8), (21,)))
    labels = np.array([[1, 2, -100, 20]] * 2)
    step = through_tape(rm.linear_cross_entropy, factors)
    assert queued(step, x[:, :-1], *others[: factors - 1], labels, max_kept=max_kept) <= 20
