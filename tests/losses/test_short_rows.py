"""Short rows and images in tiles: with several operands, at their edges, and in every pass."""

import numpy as np
import pytest

import rawmask as rm
from tests.reference import assert_agrees, check, compute
from tests.table import BFLOAT16, CROSS_ENTROPY, DISTILLATION, KL, SMOOTHED, Row, spoiled

CAPPED_PAIR = Row("distillation_loss", {"softcap": 3.0, "teacher_logit_scale": 0.5})
LAYOUTS = {"rows": ((1027,), 7, -1), "images": ((3, 528), 21, 1)}
each_layout = pytest.mark.parametrize(
    ("positions", "classes", "axis"), LAYOUTS.values(), ids=LAYOUTS
)


def sample(rng, row, positions, classes, axis, masking, dtype=np.float32):
    """With junk behind the mask, and in the logits of each excluded class."""
    (x, y), options = row.sample(rng, positions, dtype, classes, axis)
    kept = rng.random(positions) < 0.7
    kept.flat[960:-2] = False  # so that one tile keeps too few rows to transpose
    if masking:
        along = np.expand_dims(np.arange(classes) % 3 != 1, (0, 2) if axis == 1 else 0)
        allowed = (
            np.broadcast_to(along, x.shape) if masking == "vector" else rng.random(x.shape) < 0.7
        )
        if y.ndim < x.ndim and masking == "vector":
            y[y % 3 == 1] = 0
        elif masking == "full":
            first = np.expand_dims(y if y.ndim < x.ndim else np.zeros(positions, int), axis)
            np.put_along_axis(allowed, first, True, axis)
        x[~allowed] = np.nan
        if y.ndim == x.ndim:
            y[~allowed] = 0
        options["class_mask"] = along.ravel() if masking == "vector" else allowed
    return spoiled((x, y), kept, axis), options | {"mask": kept}


@each_layout
@pytest.mark.parametrize(
    ("row", "masking"),
    [
        (CROSS_ENTROPY, "vector"),
        (SMOOTHED, "full"),
        (Row("soft_cross_entropy", {}), "full"),
        (DISTILLATION, "vector"),
        (CAPPED_PAIR, None),
        (Row("cosine_loss", {}), None),
        (Row("nll_loss", {}), None),
    ],
    ids=str,
)
def test_every_pass(place, rng, row, masking, positions, classes, axis):
    arguments, options = sample(rng, row, positions, classes, axis, masking)
    options["sample_weight"] = rng.choice([0, 0.5, 2], positions)
    check(place, row.name, *arguments, **options)
    assert not place.emulator or place.emulator.kernels[-1] == "tiles"
    upstream = rng.normal(size=positions).astype(np.float32)
    check(place, row.name, *arguments, tape=True, reduction="none", upstream=upstream, **options)

    x = place.array(arguments[0].copy())
    in_place = place.run(row.name, x, arguments[1], grad_out=x, **options)
    assert_agrees(in_place, compute(row.name, *arguments, **options), np.float32)

    by_index = place.run(row.name, *arguments, by_axis=0, reduction="sum", **options)
    values = compute(row.name, *arguments, reduction="none", **options).value
    np.testing.assert_allclose(by_index.value, values.reshape(len(values), -1).sum(1), 1e-5, 1e-6)


@each_layout
def test_operands_of_other_types(place, rng, positions, classes, axis):
    (x, y), options = sample(rng, KL, positions, classes, axis, "full", BFLOAT16)
    check(place, KL.name, x, y.astype(np.float32), **options)
    if place.on_host:
        options["class_mask"] = options["class_mask"].astype(float)
        check(place, KL.name, x, np.asfortranarray(y), **options)


@each_layout
@pytest.mark.parametrize("row", [SMOOTHED, KL], ids=str)
def test_an_excluded_label_is_bad_data(place, rng, row, positions, classes, axis):
    arguments, options = sample(rng, row, positions, classes, axis, "full")
    position = tuple(np.argwhere(options["mask"])[300].tolist())
    label = arguments[1][position] if row is SMOOTHED else 0
    np.moveaxis(options["class_mask"], axis, -1)[position][label] = False
    if place.on_host:
        with pytest.raises(rm.DataError, match=rf"target\[{position[0]}.*class_mask"):
            place.run(row.name, *arguments, **options)
    else:
        assert place.run(row.name, *arguments, **options).invalid == 1
