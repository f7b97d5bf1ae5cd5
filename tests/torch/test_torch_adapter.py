"""`rawmask.torch`: changing the import is enough."""

import inspect
import itertools
import multiprocessing
import os

import numpy as np
import pytest

import rawmask as rm
from rawmask._backends import load_backend
from rawmask._problem.catalogue import CATALOGUE
from tests import backends, reference
from tests.table import LOSSES, each

torch = pytest.importorskip("torch")
ours = pytest.importorskip("rawmask.torch")
operators = pytest.importorskip("rawmask.torch._operators")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
F = torch.nn.functional

DEVICES = ["cpu"] + ["cuda@gpu"] * bool(backends.REAL and torch.cuda.is_available())


@pytest.fixture(params=DEVICES)
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param.partition("@")[0]) as chosen:
        yield chosen


def pytorchs(name):
    def function(*arguments, **keywords):
        # Under a mode, as `torch.device` is, PyTorch's l1_loss loses its `weight`.
        with torch._C.DisableTorchFunction():
            return getattr(F, name)(*arguments, **keywords)

    return function


def labels(*shape, classes=5):
    target = torch.randint(classes, shape)
    return target.masked_fill(torch.rand(shape) < 0.3, -100)


def unit(*shape):
    return torch.rand(shape) * 0.98 + 0.01


# name -> functions that make (differentiated tensors, other positional arguments, keywords)
CALLS = {
    "cross_entropy": [
        lambda: ([torch.randn(9, 5)], [labels(9)], {}),
        lambda: ([torch.randn(5)], [torch.tensor(2)], {}),
        lambda: ([torch.randn(3, 5)], [unit(3, 5)], {"ignore_index": -1}),
        lambda: (
            [torch.randn(3, 1100)],
            [unit(3, 1100) / 550, unit(1100)],
            {"label_smoothing": 0.2},
        ),
        lambda: ([torch.randn(3, 5, 4, 2)], [labels(3, 4, 2), unit(5)], {"label_smoothing": 0.1}),
        lambda: (
            [torch.randn(3, 4, 5).transpose(1, 2)],
            [labels(3, 4).abs() % 5],
            {"ignore_index": 0},
        ),
        lambda: (
            [torch.randn(3, 5, 4)],
            [unit(3, 5, 4).softmax(1), unit(5)],
            {"label_smoothing": 0.2},
        ),
        lambda: ([torch.randn(3, 4, 5).transpose(1, 2)], [unit(3, 5, 4)], {}),
        lambda: ([torch.randn(2, 5)], [torch.full((2,), -100)], {}),
        lambda: ([torch.randn(0, 5)], [labels(0)], {}),
        lambda: ([torch.randn(4, 301)[1:, 1:]], [labels(3)], {}),
        lambda: ([torch.randn(2, 4, 4, 5).permute(0, 3, 1, 2)], [labels(2, 4, 4)], {}),
        lambda: ([torch.randn(2, 130, 4)], [labels(2, 4)], {}),
    ],
    "nll_loss": [
        lambda: ([torch.randn(3, 5, 4)], [labels(3, 4), unit(5)], {}),
    ],
    "smooth_l1_loss": [lambda: ([torch.randn(4, 3), unit(4, 3)], [], {"beta": 0.5})],
    "gaussian_nll_loss": [
        lambda: ([torch.randn(4, 3)], [unit(4, 3), unit(4)], {"full": True, "eps": 0.3}),
        lambda: ([torch.randn(4, 3)], [unit(4, 3), 2.0], {}),
    ],
    "linear_cross_entropy": [
        lambda: (
            [torch.randn(9, 4), torch.randn(5, 4)],
            [labels(9)],
            {"linear_bias": unit(5), "weight": unit(5)},
        ),
    ],
    **{
        name: [
            lambda: ([unit(4, 3)], [unit(4, 3)], {}),
            lambda: ([unit(4, 3)], [unit(4, 3)], {"weight": unit(4, 3) * (unit(4, 3) > 0.3)}),
        ]
        for name in ("mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy")
    },
    "binary_cross_entropy_with_logits": [
        lambda: ([torch.randn(4, 3)], [unit(4, 3), unit(3)], {"pos_weight": unit(3)}),
        lambda: ([torch.randn(2, 3, 4, 4)], [unit(2, 3, 4, 4)], {"pos_weight": unit(3, 1, 1)}),
    ],
}
each_call = pytest.mark.parametrize(
    ("name", "make"), [(name, make) for name in CALLS for make in CALLS[name]]
)


def value_and_gradients(function, inputs, *arguments, **keywords):
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs, *arguments, **keywords)
    upstream = torch.linspace(1, 2, value.numel(), dtype=value.dtype).view(value.shape)
    return value, *torch.autograd.grad(value, inputs, upstream)


@each_call
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_it_is_a_drop_in(device, name, make, reduction):
    inputs, arguments, keywords = make()
    actual, expected = (
        value_and_gradients(function, inputs, *arguments, reduction=reduction, **keywords)
        for function in (getattr(ours, name), pytorchs(name))
    )
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("name", CALLS)
def test_it_has_pytorchs_signature(name):
    mine = inspect.signature(getattr(ours, name)).parameters
    theirs = inspect.signature(getattr(F, name)).parameters.values()
    assert [(x.name, x.kind, x.default) for x in list(mine.values())[: len(theirs)]] == [
        (x.name, x.kind, x.default) for x in theirs
    ]


@pytest.mark.parametrize(
    "name",
    [
        "mse_loss",
        "l1_loss",
        "huber_loss",
        "binary_cross_entropy",
        "binary_cross_entropy_with_logits",
    ],
)
def test_each_divisor_is_taken_over_kept_positions(device, name):
    x, y, weight, kept = unit(20), unit(20), unit(20) * (unit(20) > 0.3), unit(20) > 0.5
    expected = value_and_gradients(
        lambda x: pytorchs(name)(x[kept], y[kept], weight=weight[kept]), [x]
    )
    spoiled = [x.masked_fill(~kept, np.nan)]
    for target, keywords in ((y, {"mask": kept}), (y.masked_fill(~kept, 7), {"ignore_value": 7})):
        actual = value_and_gradients(
            getattr(ours, name), spoiled, target, weight=weight, **keywords
        )
        torch.testing.assert_close(actual, expected)


@each(LOSSES)
def test_every_loss_with_rawmasks_keywords(device, rng, row):
    arguments, options = row.sample(rng, (3, 4))
    options |= {
        "mask": rng.random((3, 4)) < 0.7,
        "sample_weight": rng.random((1, 4)),
        "denominator": 5,
    }
    expected = reference.compute(row.name, *arguments, reduction="sequence_mean", **options)
    input, *rest = map(torch.tensor, arguments)
    options = {k: torch.tensor(x) if isinstance(x, np.ndarray) else x for k, x in options.items()}
    value, gradient = value_and_gradients(
        getattr(ours, row.name), [input], *rest, reduction="sequence_mean", **options
    )
    np.testing.assert_allclose(value.item(), expected.value, rtol=1e-5)
    np.testing.assert_allclose(gradient.cpu(), expected.grad, atol=1e-6)


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy", "mse_loss"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_and_autocast(device, name, autocast):
    inputs, arguments, keywords = CALLS[name][0]()
    keywords.pop("weight", None)
    if not autocast or name != "linear_cross_entropy":
        inputs = [x.bfloat16() for x in inputs]
        keywords = {k: x.bfloat16() for k, x in keywords.items()}
        arguments = [x.bfloat16() if x.is_floating_point() else x for x in arguments]
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        actual, expected = (
            value_and_gradients(getattr(x, name), inputs, *arguments, **keywords) for x in (ours, F)
        )
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.01)


def test_nothing_is_copied_and_the_backward_pass_counts_nothing(monkeypatch):
    passes, backend = [], load_backend("cpu")
    for name in ("forward", "backward"):
        real = getattr(backend, name)
        spy = lambda call, *k, real=real: passes.append(call.arrays) or real(call, *k)  # noqa: E731
        monkeypatch.setattr(backend, name, spy)
    logits = torch.randn(3, 5, 700, dtype=torch.bfloat16, requires_grad=True)
    view = logits[:, :-1].transpose(1, 2)
    loss = ours.cross_entropy(view, labels(3, 4))
    monkeypatch.setattr("rawmask._backends.cpu._count", None)
    (gradient,) = torch.autograd.grad(loss, view)
    forward, backward = (
        {k: x.data_ptr() for k, x in arrays.items() if torch.is_tensor(x)} for arrays in passes
    )
    assert forward["input"] == backward["input"] == logits.data_ptr()
    assert backward["gradient"] == gradient.data_ptr()
    assert forward["saved_rows"] == backward["saved_rows"]
    assert logits.untyped_storage().resizable()  # as FSDP needs


def test_an_input_that_changed_since_the_forward_pass_is_refused():
    x, y = torch.randn(4, 5, requires_grad=True), labels(4)
    loss = ours.cross_entropy(x, y)
    y += 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("classes", [5, 200])
def test_a_traced_loss_can_be_differentiated(classes):
    x, y = torch.randn(4, classes), torch.arange(4)
    traced = make_fx(lambda x: ours.cross_entropy(x, y))(x)
    assert "rawmask.loss" in traced.code
    torch.testing.assert_close(
        value_and_gradients(traced, [x]), value_and_gradients(F.cross_entropy, [x], y)
    )


def test_it_compiles_as_one_graph(device):
    def objective(x, w, y, mask):
        logits = x @ w.T
        return (
            ours.cross_entropy(logits, y, mask=mask, label_smoothing=0.1)
            + ours.linear_cross_entropy(x, w, y, mask=mask)
            + ours.linear_cross_entropy(x, w, y, reduction="none").sum()
            + ours.huber_loss(
                x, x.detach() * 2, weight=x.detach().abs(), ignore_value=(float("nan"), 3)
            )
            + ours.masked_mean(logits, mask=mask[:, None], denominator=4)
        )

    runs_triton = device == "cpu" or not backends.REAL_IS_EMULATED
    compiled = torch.compile(
        objective, fullgraph=True, backend="inductor" if runs_triton else "aot_eager"
    )
    for rows in (9, 12):  # the second makes the shapes dynamic
        inputs = [torch.randn(rows, 4), torch.randn(5, 4)]
        arguments = (labels(rows), unit(rows) > 0.2)
        actual, expected = (
            value_and_gradients(f, inputs, *arguments) for f in (compiled, objective)
        )
        torch.testing.assert_close(actual, expected)


def test_a_compiled_graph_follows_changing_numbers():
    def objective(x, y, smoothing, bound, divisor):
        options = {"label_smoothing": smoothing, "max_kept": bound, "denominator": divisor}
        return ours.linear_cross_entropy(x, x[:5], y, **options)

    compiled = torch.compile(objective, fullgraph=True, backend="aot_eager")
    x = torch.randn(9, 4)
    y = labels(9)
    for numbers in ((0.1, 9, 2), (0.2, 10, 3), (0.3, 11, 4)):
        torch.testing.assert_close(compiled(x, y, *numbers), objective(x, y, *numbers))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_opcheck(device, reduction):
    x = torch.randn(9, 5, requires_grad=True)
    w = torch.randn(5, 5, requires_grad=True)
    y = labels(9)
    tensors = {"target": y, "mask": unit(9) > 0.2}
    plain, with_axis = (
        operators.encode(tensors, {"reduction": reduction} | extra) for extra in ({}, {"axis": 1})
    )
    upstream = torch.ones(9 if reduction == "none" else ())
    wide = torch.randn(9, 200, requires_grad=True)
    saved = operators.loss("cross_entropy", x.detach(), None, *with_axis, True)[1:]
    wanted = [reduction != "none"] * 2 + [False]
    bare = operators.encode({}, {"reduction": reduction})
    for operator, arguments in [
        (operators.loss, ("cross_entropy", x, None, *with_axis, True)),
        (operators.loss, ("cross_entropy", wide, None, *with_axis, True)),
        (operators.loss, ("mse_loss", x.T, unit(5, 9).requires_grad_(), *bare, True)),
        (operators.loss_backward, ("cross_entropy", x.detach(), None, *with_axis, saved, upstream)),
        (operators.denominator, (*plain, y)),
        (operators.linear_loss, (x, w, None, *plain, wanted, None, 9, "linear_cross_entropy")),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_what_it_does_not_support_raises():
    x, y = torch.randn(4, 5, requires_grad=True), torch.zeros(4, dtype=torch.long)
    with pytest.raises(TypeError, match="target requires a gradient"):
        ours.binary_cross_entropy_with_logits(x, x * 2)
    with pytest.raises(rm.ShapeError, match="Broadcasting"):
        ours.mse_loss(x[:, :1], y.float())
    with pytest.raises(TypeError, match="unknown option 'grad'"):
        ours.cross_entropy(x, y, grad=True)
    with pytest.raises(ValueError, match="options"):
        ours.linear_cross_entropy(x, x, y, options=object())
    with pytest.raises(rm.DataError, match=r"target\[0\] is 9"):
        ours.cross_entropy(x, y + 9)
    for loss in (ours.cross_entropy(x, y), ours.linear_cross_entropy(x, x, y)):
        with pytest.raises(RuntimeError, match=r"autograd formula|second derivative"):
            torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()


def test_forward_mode_raises_instead_of_giving_zero():
    x, y = torch.randn(4, 5), torch.zeros(4, dtype=torch.long)
    for function in (
        lambda dual: ours.cross_entropy(dual, y),
        lambda dual: ours.mse_loss(x, dual),
        lambda dual: ours.linear_cross_entropy(x, dual, y),
    ):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (x,), (x,))


@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_the_deprecated_reductions():
    x, y = torch.ones(3), torch.zeros(3)
    for flags in itertools.product([None, False, True, 0, 1], repeat=2):
        actual, expected = (module.mse_loss(x, y, *flags, "sum") for module in (ours, F))
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "huber_loss"])
def test_a_wider_weight_widens_the_result(name):
    x, y, weight = unit(9).bfloat16(), unit(9).bfloat16(), unit(9)
    actual, expected = (getattr(module, name)(x, y, weight=weight) for module in (ours, F))
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


def test_a_list_of_weights_keeps_its_precision():
    x, y, weights = torch.randn(3, 3, dtype=torch.float64), torch.arange(3), [0.1, 0.2, 0.3]
    expected = F.cross_entropy(x, y, x.new_tensor(weights))
    torch.testing.assert_close(ours.cross_entropy(x, y, weights), expected, rtol=1e-13, atol=0)


@each_call
def test_meta_tensors_give_the_shape(name, make):
    inputs, arguments, keywords = make()
    expected = getattr(F, name)(*inputs, *arguments, reduction="none", **keywords)
    keywords = {key: x.to("meta") if torch.is_tensor(x) else x for key, x in keywords.items()}
    arguments = [x.to("meta") if torch.is_tensor(x) else x for x in inputs + arguments]
    actual = getattr(ours, name)(*arguments, reduction="none", **keywords)
    assert (actual.is_meta, actual.shape, actual.dtype) == (True, expected.shape, expected.dtype)


@pytest.mark.parametrize("name", CATALOGUE)
def test_what_is_no_tensor_is_named(name):
    parameters = inspect.signature(getattr(ours, name)).parameters
    tensors = {
        key: unit(2, 2)
        for key, x in parameters.items()
        if x.default is x.empty and x.kind != x.VAR_KEYWORD
    }
    for key, tensor in tensors.items() - {("var", tensors.get("var"))}:
        for other in (tensor.numpy(), tensor.tolist()):
            with pytest.raises(TypeError, match=f"{name}: {key} is .*expected a tensor"):
                getattr(ours, name)(**tensors | {key: other})


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_probabilities_without_classes_are_refused(shape):
    with pytest.raises(rm.ShapeError, match=r"no such axis|0 classes"):
        ours.cross_entropy(torch.rand(shape), torch.rand(shape), unit(0), label_smoothing=0.1)


@pytest.mark.parametrize("number", [-1, -1.0, np.float32(-1)])
def test_a_negative_denominator_is_refused(number):
    with pytest.raises(ValueError, match="denominator is -1"):
        ours.masked_mean(unit(3), denominator=number)


def test_weights_that_add_up_to_zero_give_no_gradient():
    value, gradient = value_and_gradients(
        ours.cross_entropy, [torch.randn(2, 3)], torch.tensor([0, 0]), torch.tensor([0.0, 1, 1])
    )
    assert value.isnan() and not gradient.any()


def gradients_of_rank(rank, store):
    """The model's gradients for each objective. Rank None is one process with the whole batch."""
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(4, 5), torch.randn(2, 3, 6, 4), torch.randint(5, (2, 3, 6))
    soft = unit(2, 3, 6, 5)
    weight = unit(5)
    uneven = unit(2, 3, 6) < torch.tensor([0.9, 0.2])[:, None, None]
    head, group, own = torch.randn(5, 5), None, lambda x: x.flatten(0, 1)
    if rank is not None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
        group = torch.distributed.group.WORLD
        own = lambda x: x[rank]  # noqa: E731
    results = []
    for mask in (own(uneven), own(uneven & torch.tensor([True, False])[:, None, None])):
        for reduction in ("mean", "sum", "sequence_mean"):
            options = {"mask": mask, "group": group, "reduction": reduction}
            model.zero_grad()
            logits = model(own(x))
            loss = ours.cross_entropy(logits.transpose(1, 2), own(y), weight, **options)
            loss = loss + ours.kl_divergence(logits, own(soft), **options)
            loss = loss + ours.linear_cross_entropy(logits, head, own(y), **options)
            loss = loss + ours.mse_loss(logits[..., 0], own(soft)[..., 0], **options)
            loss = loss + ours.distillation_loss(logits, own(soft), **options)
            loss = loss + ours.huber_loss(
                logits[..., 0], own(x)[..., 0], weight=own(soft)[..., 0], **options
            )
            if reduction != "sum":
                loss = loss + ours.dice_loss(logits, own(y), axis=-1, **options)
            if reduction != "sequence_mean":
                loss = loss + ours.focal_loss(logits, own(y), by_axis=1, **options).sum()
            loss.backward()
            results.append([loss.item(), *next(model.parameters()).grad.flatten().tolist()])
    if rank is not None:
        torch.distributed.destroy_process_group()
    return np.array(results)


def test_two_processes_give_the_gradient_of_one(tmp_path):
    whole = gradients_of_rank(None, None)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        ranks = pool.starmap_async(
            gradients_of_rank, [(0, tmp_path / "store"), (1, tmp_path / "store")], 1
        ).get(300)
    for rank in ranks:
        np.testing.assert_allclose(rank[:, 1:], whole[:, 1:], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(np.mean(ranks, axis=0)[:, 0], whole[:, 0], rtol=1e-5)
