"""The kernels that only the C++ has, at the edges of their rounds, tiles and batches."""

from unittest import mock

import numpy as np
import pytest

from rawmask._backends.gpu import tuning
from rawmask._backends.gpu.plan import plan_for
from tests import backends
from tests.emulator import H100, T4
from tests.reference import assert_agrees, check, compute
from tests.table import BFLOAT16, CROSS_ENTROPY, MSE, SMOOTHED, Row, each, spoiled

FOCAL = Row("focal_loss", {"gamma": 1.5})
# With one multiprocessor no row is split, and a block takes several rows in turn.
GPUS = {"sm90": H100._replace(multiprocessors=1), "sm75": T4._replace(multiprocessors=1)}
PLACES = [("cupy@emulator", name) for name in GPUS if backends.EMULATED]
PLACES += [("cupy@gpu", "sm90")] * bool(backends.REAL)


@pytest.fixture(params=PLACES, ids=["-".join(x) for x in PLACES])
def cpp(request):
    with backends.opened(request.param[0], GPUS[request.param[1]]) as backend:
        yield backend


def check_all_passes(backend, kernel, row, arguments, kept, **options):
    arguments = (
        spoiled(arguments, kept, options["axis"]) if arguments[0].base is None else arguments
    )
    for more in ({"grad": False}, {}, {"tape": True, "reduction": "none"}):
        upstream = {"upstream": np.linspace(1, 2, kept.size, dtype="f4").reshape(kept.shape)}
        check(
            backend,
            row.name,
            *arguments,
            mask=kept,
            **options,
            **more,
            **upstream if "tape" in more else {},
        )
        assert not backend.emulator or backend.emulator.kernels[-1] == kernel


@pytest.mark.parametrize(
    ("row", "dtype", "classes"),
    [
        *((CROSS_ENTROPY, BFLOAT16, n) for n in (513, 1280, 1297, 4099, 170_003)),
        (CROSS_ENTROPY, np.float32, 100_001),
        (SMOOTHED, BFLOAT16, 4099),
        (FOCAL, np.float16, 4099),
    ],
    ids=str,
)
def test_long_rows(cpp, rng, row, dtype, classes):
    (x, y), options = row.sample(rng, (5,), dtype, classes)
    y[:3], kept = [0, classes - 1, 9], np.array([1, 1, 1, 0, 1], bool)
    check_all_passes(cpp, "cross_entropy", row, (x, y), kept, **options)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
def test_every_shift_between_a_row_and_its_gradient(cpp, rng, dtype):
    (x, y), options = CROSS_ENTROPY.sample(rng, (9, 3), dtype, 2001)
    y[:, 0] = 256 + 8 * np.arange(-4, 5)  # beside the end of a warp's vectors
    kept = rng.random((9, 2)) < 0.9
    check_all_passes(cpp, "cross_entropy", CROSS_ENTROPY, (x[:, :-1], y[:, :-1]), kept, **options)


@pytest.mark.parametrize(
    ("row", "dtype", "classes"),
    [
        *((CROSS_ENTROPY, BFLOAT16, n) for n in (2, 3, 16, 100, 511)),
        *((CROSS_ENTROPY, np.float32, n) for n in (10, 97)),
        (SMOOTHED, np.float64, 33),
    ],
    ids=str,
)
def test_tiles(cpp, rng, row, dtype, classes):
    arguments, options = row.sample(rng, (301,), dtype, classes)
    options |= {"class_weight": rng.random(classes), "sample_weight": rng.random(301)}
    check_all_passes(cpp, "tiles", row, arguments, rng.random(301) < 0.6, **options)


@pytest.mark.parametrize(
    ("row", "dtype", "classes", "pixels"),
    [
        (CROSS_ENTROPY, BFLOAT16, 21, 36),
        (CROSS_ENTROPY, BFLOAT16, 3, 35),
        (CROSS_ENTROPY, np.float32, 64, 36),
        (CROSS_ENTROPY, np.float32, 150, 36),
        (SMOOTHED, np.float64, 96, 36),
        (SMOOTHED, np.float32, 1023, 6),
    ],
    ids=str,
)
def test_images(cpp, rng, row, dtype, classes, pixels):
    arguments, options = row.sample(rng, (3, pixels), dtype, classes, axis=1)
    options |= {"class_weight": rng.random(classes)}
    check_all_passes(cpp, "columns", row, arguments, rng.random((3, pixels)) < 0.6, **options)


@each([CROSS_ENTROPY, SMOOTHED])
@pytest.mark.parametrize(("classes", "axis"), [(10, -1), (4099, -1), (21, 1)])
def test_in_place_with_excluded_classes_and_bad_data(cpp, rng, row, classes, axis):
    (x, y), options = row.sample(rng, (2, 36), BFLOAT16, classes, axis)
    y[y == 1] = 0
    if row is CROSS_ENTROPY:
        np.moveaxis(x, axis, 0)[1] = -np.inf
    logits = cpp.array(x)
    actual = cpp.run(row.name, logits, y, grad_out=logits, **options)
    assert_agrees(actual, compute(row.name, x, y, **options), x.dtype)

    y[1, 5], y[0, 0] = classes, -100
    bad = cpp.run(row.name, x, y, **options)
    assert (bad.invalid, bad.count, np.isnan(bad.value)) == (1, 71, True)
    assert np.argwhere(np.isnan(bad.grad.astype(float)).any(axis)).tolist() == [[1, 5]]


SHAPES = {
    "cross_entropy": (CROSS_ENTROPY, (3,), 5003, -1),
    "columns": (CROSS_ENTROPY, (2, 72), 21, 1),
    "tiles": (CROSS_ENTROPY, (70,), 250, -1),
    "rows": (Row("kl_divergence", {}), (3,), 1500, -1),
    "pointwise": (MSE, (9000,), 0, -1),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kernel", "name", "value"),
    [
        (k, name, x)
        for k, rows in tuning.TABLE.items()
        for name, (_, xs) in rows.items()
        for x in xs
    ],
)
def test_no_setting_of_the_sweep_changes_a_result(cpp, rng, request, kernel, name, value):
    row, positions, classes, axis = SHAPES[kernel]
    arguments, options = row.sample(rng, positions, np.float32, classes, axis)
    plan_for.cache_clear()
    request.addfinalizer(plan_for.cache_clear)
    with mock.patch.dict(tuning.SETTINGS[kernel], {name: value}):
        check(cpp, row.name, *arguments, mask=rng.random(positions) < 0.8, **options)
    assert not cpp.emulator or cpp.emulator.kernels[-1] == kernel
