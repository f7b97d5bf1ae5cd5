"""The tape itself, `primitive`, `value_and_grad` and `check_grad`."""

import gc
import weakref

import numpy as np
import pytest

import rawmask as rm


@pytest.fixture
def tape():
    return rm.Tape()


def test_losses_are_nodes(place, rng):
    x, labels = place.array(rng.normal(size=(6, 4))), place.array(np.array([0, 1, 2, -100, 1, 0]))

    def objective(parameters):
        w, b = parameters["w"], parameters["b"]
        return rm.cross_entropy(x @ w + b, labels) + 0.1 * rm.masked_mean(w * w, mask=w > -1)

    rm.check_grad(
        objective, {"w": place.array(rng.normal(size=(4, 3))), "b": place.array(np.zeros(3))}
    )


def test_a_training_step_never_reads_the_device(emulated, rng):
    x, w = (emulated.array(rng.normal(size=(4, 4)).astype(np.float32)) for _ in range(2))
    step = rm.value_and_grad(
        lambda w: rm.mse_loss(rm.relu(x @ w) @ w.T, x, mask=x < 0.5, backend=emulated.name)
    )
    loss, _ = step(w)
    assert "GPU" in repr(loss) and emulated.emulator.host_reads == 0


def test_a_variable_is_a_view_of_its_array(tape):
    array = np.array([1.5], np.float32)
    x = tape.watch(array)
    assert x.value is array and (x.shape, x.dtype, x.ndim, float(x)) == ((1,), np.float32, 1, 1.5)
    assert repr(x) == "Variable([1.5], shape=(1,), dtype=float32, watched)"
    assert isinstance(rm.masked_mean(x), rm.Variable) and f"{rm.masked_mean(x):.2f}" == "1.50"
    assert (
        repr(rm.masked_mean(x)) == "Loss(1.5, shape=(), dtype=float32, count=1, reduction='mean')"
    )


def test_gradient_can_be_repeated_and_results_are_not_shared(tape):
    a, b, unused = (tape.watch(np.ones(3)) for _ in range(3))
    output, upstream = a + b, np.array([1.0, 2, 3])
    for _ in range(2):
        gradients = tape.gradient(output, [a, b, unused, a, output], upstream)
        assert [x.tolist() for x in gradients] == [[1, 2, 3]] * 2 + [[0, 0, 0]] + [[1, 2, 3]] * 2
        for gradient in gradients:
            gradient += 1
        assert gradients[0].tolist() == upstream.__add__(1).tolist() == [2, 3, 4]
    spread = tape.gradient(a.sum(), a)
    spread[0] = 5
    assert spread.tolist() == [5, 1, 1]


def test_a_loss_gives_the_same_gradient_twice(tape, rng):
    x = tape.watch(rng.normal(size=(3, 200)))
    loss = rm.cross_entropy(x, [0, 1, 2])
    first = tape.gradient(loss, x)
    loss.weight[...] = 99
    np.testing.assert_array_equal(tape.gradient(loss, x), first)
    np.testing.assert_allclose(tape.gradient(loss, x, upstream=2), 2 * first)


def test_no_recursion_limit_and_no_cycles(tape):
    gc.disable()
    try:
        x = y = tape.watch(np.ones(()))
        constant = np.ones(())
        probe = weakref.ref(constant)
        for _ in range(30_000):
            y = y * constant
        assert tape.gradient(rm.masked_mean(y), x) == 1
        del y, constant
        assert probe() is None
    finally:
        gc.enable()


def test_a_variable_as_a_mask_is_used_by_value(tape):
    x, mask = tape.watch([1.0, 3.0]), tape.watch([0.0, 1.0])
    gradients = tape.gradient(rm.masked_mean(x, mask=mask) + rm.where(mask, x, 0).sum(), [x, mask])
    assert [g.tolist() for g in gradients] == [[0, 2], [0, 0]]


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (TypeError, r"\.value", lambda tape, x: np.asarray(x)),
        (TypeError, r"numpy.sum", lambda tape, x: np.sum(x)),
        (TypeError, "ufunc", lambda tape, x: np.exp(x)),
        (TypeError, "truth value", lambda tape, x: bool(x)),
        (TypeError, "one number", lambda tape, x: float(x)),
        (TypeError, r"mask=.*rm.where", lambda tape, x: x[x > 0]),
        (TypeError, r"mask=.*rm.where", lambda tape, x: x[..., [True, False]]),
        (TypeError, "no gradient", lambda tape, x: x.astype(int)),
        (TypeError, r"\.value", lambda tape, x: rm.masked_mean([x, x])),
        (ValueError, "different tapes", lambda tape, x: x + rm.Tape().watch(1.0)),
        (ValueError, "on a tape already", lambda tape, x: rm.Tape().watch(x)),
        (ValueError, "needs upstream", lambda tape, x: tape.gradient(x, x)),
        (ValueError, "output.*not on this tape", lambda tape, x: rm.Tape().gradient(x.sum(), x)),
        (
            ValueError,
            "output.*not on this tape",
            lambda tape, x: tape.gradient(rm.masked_mean(x.value), x),
        ),
        (
            ValueError,
            "variable 0.*not on this tape",
            lambda tape, x: tape.gradient(x.sum(), [x.value]),
        ),
        (rm.ShapeError, "upstream has shape", lambda tape, x: tape.gradient(x, x, np.ones(3))),
    ],
)
def test_nothing_silently_loses_a_gradient(tape, error, message, action):
    with pytest.raises(error, match=message):
        action(tape, tape.watch(np.ones(2)))


@rm.primitive
def my_relu(x):
    def backward(grad):
        grad[x < 0] = 0
        return grad

    return x.clip(min=0), backward


def test_a_backward_may_write_to_its_argument(tape):
    x, upstream = tape.watch([-1.0, 0.0, 2.0]), np.ones(3)
    assert tape.gradient(my_relu(x) + x, x, upstream).tolist() == [1, 2, 2]
    assert (
        tape.gradient(my_relu(x).sum(), x).tolist()
        == tape.gradient(x.clip(min=0).sum(), x).tolist()
    )
    assert upstream.all() and type(my_relu(x.value)) is np.ndarray


def test_a_primitive_of_several_arguments(tape):
    @rm.primitive
    def scaled(x, factor, *, offset):
        return x * factor + offset, lambda grad: (grad * factor, None)

    x, factor = tape.watch([1.0, 2.0]), tape.watch(3.0)
    assert [g.tolist() for g in tape.gradient(scaled(x, factor, offset=1).sum(), [x, factor])] == [
        [3, 3],
        0,
    ]
    with pytest.raises(TypeError, match="only positional"):
        scaled(x, 2, offset=factor)


@pytest.mark.parametrize(
    ("error", "message", "backward"),
    [
        (rm.ShapeError, r"faulty: .*shape \(1,\).*\(2,\)", lambda grad: grad[:1]),
        (ValueError, "faulty: backward returned 2", lambda grad: (grad, grad)),
        (TypeError, "faulty returned", None),
    ],
)
def test_a_faulty_primitive_is_named(tape, error, message, backward):
    @rm.primitive
    def faulty(x):
        return x, backward

    x = tape.watch(np.ones(2))
    with pytest.raises(error, match=message):
        tape.gradient(faulty(x).sum(), x)


def test_a_primitives_gradient_lives_where_its_output_does(gpu):
    def gradient_of(returned):
        total = rm.primitive(lambda x: (x.sum(), lambda grad: returned))
        return rm.value_and_grad(lambda x: total(x) + x.sum())(gpu.array(np.zeros(2)))[1]

    assert gpu.numpy(gradient_of([1.0, 2.0])).tolist() == [2, 3]
    with pytest.raises(rm.BackendError, match="the gradient from <lambda> is on the host"):
        gradient_of(np.ones(2))


def test_argnums_are_any_integers():
    assert rm.value_and_grad(lambda a, b: a * b, np.int64(1))(2.0, 3.0)[1] == 2
    with pytest.raises(TypeError, match="argnums is 'w'; expected an integer"):
        rm.value_and_grad(lambda w: w, "w")


def test_value_and_grad_keeps_structure_and_fields():
    def objective(parameters, scale, offset, *, mask):
        x = parameters["layers"][0] * parameters["layers"][1][0] * scale + offset
        return rm.masked_mean(x, mask=mask), {"x": x}

    parameters = {"layers": [np.array([1.0, 2.0]), (np.array(3.0),)]}
    function = rm.value_and_grad(objective, argnums=(0, 2), has_aux=True)
    (loss, aux), (gradients, d_offset) = function(parameters, 2, 0.5, mask=[False, True])
    assert isinstance(loss, rm.Loss) and (float(loss), loss.count) == (12.5, 1)
    assert aux["x"].tolist() == [6.5, 12.5] and d_offset == 1
    assert gradients["layers"][0].tolist() == [0, 6] and gradients["layers"][1] == (4,)
    assert float(loss * rm.Tape().watch(2.0)) == 25  # so it is off its tape


def test_value_and_grad_of_a_vector():
    with pytest.raises(TypeError, match="expected a scalar"):
        rm.value_and_grad(lambda x: x)(np.ones(2))


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_check_grad_names_the_worst_element(wrong):
    @rm.primitive
    def square(x):
        return x * x, lambda grad: grad * 2 * x * [1, 1.001, wrong]

    with pytest.raises(AssertionError, match=r"index \(2,\).*finite differences give 6"):
        rm.check_grad(lambda x: square(x).sum(), np.float32([1, 2, 3]))


def test_an_output_that_is_not_on_the_tape_is_refused():
    with pytest.raises(TypeError, match="not on the tape"):
        rm.value_and_grad(lambda x: rm.masked_mean(x).value / 2)(np.ones(2))
