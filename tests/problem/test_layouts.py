"""Any strides, byte order and alignment; 0-d and empty arrays; and `grad_out`."""

import numpy as np
import pytest

import rawmask as rm
from tests.memory import extra_bytes
from tests.reference import assert_agrees, check, compute
from tests.table import BFLOAT16, CROSS_ENTROPY, KL, LOSSES, MSE, each


def shifted(x, offset):
    raw = np.zeros(x.nbytes + offset, np.uint8)
    view = raw[offset:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def sliced(x, axis):
    padded = np.concatenate([x, x.take([0], axis)], axis)
    return padded[(*[slice(None)] * (axis % x.ndim), slice(-1))]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


LAYOUTS = {
    "transposed": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "every other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "without its last step": lambda x: sliced(x, 1),
    "without its last column": lambda x: sliced(x, -1),
    "one element in": lambda x: shifted(x, x.itemsize),
    "one byte in": lambda x: shifted(x, 1),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "read-only": read_only,
}


@each([CROSS_ENTROPY, KL, MSE])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, rng, row, layout):
    for classes, axis in ((131, -1), (5, 1), (1030, -1)):
        arguments, options = row.sample(rng, (3, 8), classes=classes, axis=axis)
        masks = {"mask": rng.random((3, 8)) < 0.8}
        check(backend, row.name, LAYOUTS[layout](arguments[0]), arguments[1], **masks, **options)
        masks["sample_weight"] = rng.random((3, 8))
        masks = {name: LAYOUTS[layout](x) for name, x in masks.items()}
        check(backend, row.name, *map(LAYOUTS[layout], arguments), **masks, **options)


@pytest.mark.parametrize("offset", range(1, 8))
def test_input_and_gradient_of_different_alignment(backend, rng, offset):
    logits = shifted(rng.normal(size=(3, 2501)).astype(BFLOAT16), 2 * offset)
    check(backend, "cross_entropy", logits, np.array([0, 1200, 2500]))


@pytest.mark.parametrize("classes", [5, 200, 1100])
def test_channels_last(backend, rng, classes):
    image = rng.normal(size=(2, 3, 4, classes)).astype(np.float32).transpose(0, 3, 1, 2)
    labels = rng.integers(0, classes, (2, 3, 4))
    labels[0, 1] = -100
    check(backend, "cross_entropy", image, labels, axis=1)
    check(backend, "cross_entropy", image, labels, axis=1, tape=True)
    result = backend.run(
        "cross_entropy", image, labels, axis=1, grad_out=np.ones(image.shape, np.float32)
    )
    assert_agrees(result, compute("cross_entropy", image, labels, axis=1), np.float32)


def test_more_axes_than_a_kernel_takes(place, rng):
    x, y = rng.normal(size=(2,) * 11).astype(np.float32)
    check(place, "mse_loss", x.T, y, mask=(y > 0).T)


def test_memory_mapped_files(rng, tmp_path):
    logits, labels = rng.normal(size=(50, 9)).astype(np.float32), rng.integers(0, 9, 50)
    np.save(tmp_path / "logits.npy", logits)
    mapped = np.load(tmp_path / "logits.npy", mmap_mode="r")
    grad_out = np.memmap(tmp_path / "grad", np.float32, "w+", shape=logits.shape)
    assert_agrees(
        rm.cross_entropy(mapped, labels, grad_out=grad_out),
        compute("cross_entropy", logits, labels),
        np.float32,
    )
    assert grad_out.any()


@each(LOSSES[:4])
@pytest.mark.parametrize("positions", [(), (0,), (3, 0), (0, 3)])
def test_scalar_and_empty_positions(backend, rng, row, positions):
    arguments, options = row.sample(rng, positions)
    for reduction in ("mean", "none", "sequence_mean")[: 2 + bool(positions)]:
        check(backend, row.name, *arguments, reduction=reduction, **options)
        check(
            backend,
            row.name,
            *arguments,
            reduction=reduction,
            mask=np.ones(positions, bool),
            **options,
        )
    check(backend, row.name, *arguments, tape=True, **options)


def test_lists_and_integers_become_float64(place):
    for input in (
        [1, 2],
        place.array(np.array([1, 2], np.int8)),
        place.array(np.array([True, True])),
    ):
        result = place.run("mse_loss", input, [0, 0], mask=[True, False])
        assert result.value.dtype == result.grad.dtype == np.float64
        assert (result.value, result.grad.tolist()) == (1, [2, 0])


def test_a_big_endian_input_gets_a_gradient_of_its_dtype():
    x = np.array([1, 2], ">f4")
    assert rm.mse_loss(x, [0, 0], grad=True).grad.dtype == x.dtype
    assert rm.mse_loss(x, [0, 0], grad_out=x).grad is x and x.tolist() == [1, 2]


@each([CROSS_ENTROPY, KL, MSE])
@pytest.mark.parametrize(
    ("classes", "axis"), [(5, -1), (5, 1), (300, -1), (3000, -1), (70_001, -1)]
)
def test_grad_out_may_be_the_input(backend, rng, row, classes, axis):
    (input, target), options = row.sample(
        rng, (2, 4 if row.has_classes else classes), classes=classes, axis=axis
    )
    options["mask"] = np.array([[True], [False]])
    expected, overwritten = compute(row.name, input, target, **options), backend.array(input.copy())
    loss = backend.call(row.name, overwritten, target, grad_out=overwritten, **options)
    assert loss.grad is overwritten
    assert_agrees(backend.fields(loss), expected, np.float32)


def test_masked_mean_in_place(place):
    x = place.array(np.float32([1, 9, 3, 9]))
    assert float(rm.masked_mean(x, ignore_value=9, grad_out=x)) == 2
    assert place.numpy(x).tolist() == [0.5, 0, 0.5, 0]


def test_a_misaligned_grad_out(place):
    grad_out = place.array(shifted(np.zeros(4, np.float32), 1))
    place.call("mse_loss", np.float32([2, 4, 6, 8]), np.zeros(4, np.float32), grad_out=grad_out)
    assert place.numpy(grad_out).tolist() == [1, 2, 3, 4]


def test_any_other_overlap_is_refused(place):
    memory, other = place.array(np.ones(12, np.float32)), place.array(np.ones((2, 2), np.float32))
    out, later = memory[:4].reshape(2, 2), memory[1:5].reshape(2, 2)
    for name, arguments, options in [
        ("input", (later, other), {}),
        ("input", (out.T, other), {}),
        ("target", (other, out), {}),
        ("target", (out, out), {}),
        ("mask", (other, other), {"mask": later}),
        ("sample_weight", (other, other), {"sample_weight": out[:1]}),
        ("denominator", (other, other), {"denominator": memory[3:4].reshape(())}),
    ]:
        with pytest.raises(ValueError, match=f"grad_out overlaps {name}"):
            rm.mse_loss(*arguments, grad_out=out, **options)
    assert (place.numpy(memory) == 1).all()
    between = memory.reshape(2, 6)[:, :2]  # surrounds this grad_out without touching it
    assert float(rm.mse_loss(between, other, grad_out=memory[2:6].reshape(2, 2))) == 0


def test_common_layouts_and_broadcast_masks_are_not_copied():
    logits, labels = np.zeros((8, 65, 5000), np.float32), np.zeros((8, 65), int)
    image, mask = logits.transpose(0, 2, 1), np.ones((8, 65, 1), ">f4")
    assert logits.nbytes > 10**7
    for call in (
        lambda: rm.cross_entropy(logits[:, :-1], labels[:, 1:]),
        lambda: rm.cross_entropy(image, labels, axis=1),
        lambda: rm.cross_entropy(logits, labels, grad_out=logits),
        lambda: rm.mse_loss(
            logits[:, :-1], logits[:, 1:], mask=mask[:, 1:], sample_weight=mask[:, 1:]
        ),
        lambda: rm.mse_loss(image, image, mask=np.broadcast_to(mask[:, :1], image.shape)),
    ):
        assert extra_bytes(call) < 10**5


def test_scratch_is_within_32_bytes_a_row():
    logits, labels, weights = np.zeros((10**6, 2), np.float32), np.zeros(10**6, int), np.ones(10**6)
    options = {"sample_weight": weights, "reduction": "sequence_mean"}
    assert (
        extra_bytes(lambda: rm.cross_entropy(rm.Tape().watch(logits), labels, **options))
        < 32 * 10**6
    )


ORDERS = [(0, 2, 3, 1), (3, 1, 0, 2)]


def stored_in(order, array):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"reduction": "sequence_mean"}, {"by_axis": 1}, {"by_axis": -1}],
    ids=str,
)
def test_a_pointwise_loss_follows_its_inputs_order_of_axes(backend, rng, order, options):
    name, x = "binary_cross_entropy_with_logits", rng.normal(size=(3, 4, 5, 6)).astype("f4")
    y = rng.random(x.shape, "f4")
    options = options | {"mask": rng.random((3, 1, 5, 6)) < 0.7, "pos_weight": rng.random(6)}
    expected, arguments = backend.run(name, x, y, **options), [stored_in(order, a) for a in (x, y)]
    upstream, reused = np.ones(expected.value.shape, "f4"), stored_in(order, np.zeros_like(x))
    in_place = backend.array(stored_in(order, x.copy()))
    for actual in (
        backend.run(name, *arguments, **options),
        backend.through_tape(name, *arguments, upstream=upstream, **options),
        backend.run(name, *arguments, grad_out=np.zeros_like(x), **options),
        backend.run(name, *arguments, grad_out=reused, **options),
        backend.run(name, in_place, y, grad_out=in_place, **options),
    ):
        np.testing.assert_allclose(actual.value, expected.value, 1e-6)
        np.testing.assert_allclose(actual.grad, expected.grad, 1e-6)


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_other_results_in_another_order_of_axes(place, rng, order):
    x, y = rng.random((2, 3, 4, 5, 6), "f4")
    for name, options in (
        ("sigmoid_dice_loss", {"reduction": "sequence_mean"}),
        ("sigmoid_dice_loss", {}),
        ("soft_cross_entropy", {}),
    ):
        expected, reused = place.run(name, x, y, axis=1, **options), stored_in(order, x.copy())
        for more in ({}, {"grad_out": reused}):
            actual = place.run(name, stored_in(order, x), y, axis=1, **options, **more)
            np.testing.assert_allclose(actual.grad, expected.grad, 1e-4, 1e-9)
    step = rm.value_and_grad(rm.mse_loss, (0, 1))
    _, gradients = step(*(place.array(stored_in(order, a)) for a in (x, y)))
    np.testing.assert_allclose(place.numpy(gradients[1]), 2 * (y - x) / x.size, 1e-5)
    y[2, 1, 4, 3] = 7
    with pytest.raises(rm.DataError, match=r"target\[2, 1, 4, 3\] is 7"):
        rm.binary_cross_entropy(stored_in(order, x), stored_in(order, y))
