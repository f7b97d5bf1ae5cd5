"""The checks can fail: each of these faults is planted in a kernel or a result, and is caught."""

import numpy as np
import pytest

from rawmask._backends import load_backend
from tests import backends
from tests.emulator import H100
from tests.reference import assert_agrees, check, compute
from tests.table import CROSS_ENTROPY

LONG_ROWS, TILES, IMAGES = ((3,), 4099, -1), ((600,), 10, -1), ((2, 64), 21, 1)
FAULTS = {  # where it shows; the code, and what replaces it
    "small terms are flushed": (
        LONG_ROWS,
        "softmax = per_term * term;",
        "softmax = x - maximum < -12 ? 0 : per_term * term;",
    ),
    "the sum is not rescaled": (LONG_ROWS, "others *= shrink;", ""),
    "a copy is used a round early": (LONG_ROWS, "await_copies<AHEAD>", "await_copies<AHEAD + 1>"),
    "a round is not written": (
        LONG_ROWS,
        "if (first + k >= cached) w",
        "if (first + k > cached) w",
    ),
    "the label counts twice": (LONG_ROWS, " && v != label_vector; }", "; }"),
    "a tile is not waited for": (TILES, "<0>();\n    __syncthreads();", "<0>();"),
    "a ticket is not claimed": (TILES, "if (found && found >> 16", "if (!found && found >> 16"),
    "partial sums are not fenced": (TILES, "{\n    __threadfence();", "{"),
    "a class is skipped": (IMAGES, "j >= end ?", "j >= end - 1 ?"),
}


@pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_kernel(rng, monkeypatch, fault):
    (positions, classes, axis), old, new = FAULTS[fault]
    arguments, options = CROSS_ENTROPY.sample(rng, positions, np.float32, classes, axis)
    backend, planted = load_backend("cupy"), []

    def run():
        with backends.opened("cupy@emulator", H100) as gpu:
            check(gpu, "cross_entropy", *arguments, **options)

    def faulty(kernel, architecture, build=backend.compiler):
        program = build(kernel, architecture)
        planted.append(old in program.code)
        return program._replace(code=program.code.replace(old, new))

    run()
    monkeypatch.setattr(backend, "compiler", faulty)
    with pytest.raises(AssertionError):
        run()
    assert any(planted)


def test_a_gradient_without_its_small_elements(rng):
    arguments, _ = CROSS_ENTROPY.sample(rng, (2,), classes=50_257)
    with backends.opened("cpu") as backend:
        result = check(backend, "cross_entropy", *arguments)
    result.grad[abs(result.grad) < np.quantile(abs(result.grad), 0.9)] = 0
    with pytest.raises(AssertionError, match="gradient is off"):
        assert_agrees(result, compute("cross_entropy", *arguments), np.float32)
