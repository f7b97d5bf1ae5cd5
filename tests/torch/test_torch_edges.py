"""The adapter against PyTorch in float64 on random calls, and the faults of that kind."""

import math

import numpy as np
import pytest

import rawmask as rm
from tests.backends.test_processes import python
from tests.torch.test_torch_adapter import F, labels, ours, torch, unit, value_and_gradients

POINTWISE = [
    "mse_loss",
    "l1_loss",
    "huber_loss",
    "smooth_l1_loss",
    "gaussian_nll_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
]
CLASSES = ["cross_entropy", "probabilities", "nll_loss", "linear_cross_entropy"]


def random_call(rng, name):
    """Differentiated tensors, other arguments and keywords. The first axis holds the positions."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def weights(*shape):
        return torch.randint(0, 200, shape).to(pick(torch.uint8, torch.float16, torch.float64))

    rows, classes = int(pick(1, 5, 40)), int(pick(2, 9, 130))
    dtype, keywords = pick(torch.float32, torch.float32, torch.bfloat16), {}
    if name in POINTWISE:
        x, y = (
            unit(rows) if name == "binary_cross_entropy" else torch.randn(rows),
            unit(rows).to(pick(dtype, torch.float64)),
        )
        if name not in ("smooth_l1_loss", "gaussian_nll_loss") and pick(True, False):
            keywords["weight"] = weights(rows)
        if name.endswith("logits") and pick(True, False):
            keywords["pos_weight"] = weights(rows)
        inputs, rest = [x.to(dtype)], [y]
        if name == "gaussian_nll_loss":
            keywords["var"] = unit(rows)
    else:
        x, rest = 3 * torch.randn(rows, classes), [labels(rows, classes=classes)]
        if name == "probabilities":
            rest = [unit(rows, classes).to(pick(dtype, torch.float16, torch.float64))]
        inputs = [
            x.to(dtype),
            *[torch.randn(classes, classes).to(dtype) / classes] * ("linear" in name),
        ]
        if pick(True, False):
            keywords["weight"] = weights(classes)
        if name != "nll_loss":
            keywords["label_smoothing"] = pick(0.0, 0.1)
    if pick(True, False) and not ("weight" in keywords and name in ("mse_loss", "l1_loss")):
        keywords["sample_weight"] = weights(rows)
    return inputs, rest, keywords | {"reduction": pick("mean", "sum", "none")}


def in_float64(name, kept, x, *rest, reduction, sample_weight=None, **keywords):
    """PyTorch on the kept positions alone."""

    def wide(a, is_by_position):
        if not torch.is_tensor(a):
            return a
        return (
            (a[kept] if is_by_position else a)
            if a.dtype == torch.int64
            else (a[kept] if is_by_position else a).double()
        )

    *weight, y = rest
    keywords = {key: wide(a, name in POINTWISE) for key, a in keywords.items()}
    function = getattr(F, "cross_entropy" if name == "probabilities" else name)
    losses = function(
        wide(x, True), *(a.double() for a in weight), wide(y, True), reduction="none", **keywords
    )
    factors = counted = (
        torch.ones(len(losses)) if sample_weight is None else wide(sample_weight, True)
    )
    if name in ("mse_loss", "l1_loss") and "weight" in keywords:
        counted = keywords["weight"]
    elif y.dtype == torch.int64 and "weight" in keywords:
        counted = counted * keywords["weight"][y[kept]]
    if reduction == "none":
        return losses.new_zeros(len(kept)).masked_scatter(kept, losses * factors)
    return (losses * factors).sum() / (counted.sum() if reduction == "mean" else 1)


def check_random_call(seed):
    rng, name = np.random.default_rng(seed), (POINTWISE + CLASSES)[seed % 11]
    torch.manual_seed(seed)
    inputs, (y,), keywords = random_call(rng, name)
    mask = torch.rand(len(y)) < rng.choice([0, 0.7, 0.7, 1])
    kept = mask & (y != -100) if y.dtype == torch.int64 else mask
    wide = [x.double().requires_grad_() for x in inputs]
    expected = in_float64(name, kept, *wide, y, **keywords)
    # What arrives at a masked position, or at the sum of nothing, may be anything too.
    upstream = unit(*expected.shape or (1,)).view(expected.shape).bfloat16().double()
    is_live = kept if expected.dim() else kept.any()
    gradients = (
        torch.autograd.grad(expected, wide, upstream)
        if expected.isfinite().all()
        else [x * 0 for x in wide]
    )

    def spoiled(x):
        junk = rng.choice([math.nan, math.inf, -math.inf]) if x.is_floating_point() else 77
        x = x.masked_fill(~mask.view(-1, *[1] * (x.dim() - 1)), junk)
        return x if rng.random() < 0.5 else torch.stack([x, x], -1)[..., 1]  # strided

    inputs = [spoiled(inputs[0]).requires_grad_(), *(x.requires_grad_() for x in inputs[1:])]
    for key in keywords.keys() & {
        "sample_weight",
        "var",
        "pos_weight",
        "weight" * (name in POINTWISE),
    }:
        keywords[key] = spoiled(keywords[key])
    value = getattr(ours, "cross_entropy" if name == "probabilities" else name)(
        *inputs, spoiled(y), mask=mask, **keywords
    )
    actual = torch.autograd.grad(
        value, inputs, upstream.where(is_live, rng.choice([math.nan, math.inf])).to(value.dtype)
    )
    for ours_, right in zip((value, *actual), (expected, *gradients), strict=True):
        tolerance = 2e-5 + torch.finfo(ours_.dtype).eps
        scale = right.detach().nan_to_num().abs().max().item()
        torch.testing.assert_close(
            ours_.double(), right, rtol=tolerance, atol=2e-5 * scale, equal_nan=True
        )
    assert not actual[0][~kept].any()


@pytest.mark.parametrize("first", range(0, 440, 110))
def test_random_calls(first):
    for seed in range(first, first + 110):
        check_random_call(seed)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_sum_of_nothing_over_a_count_of_zero(compiled):
    def objective(x, w, b, y):
        return ours.linear_cross_entropy(x, w, y, linear_bias=b, reduction="sum") / (y >= 0).sum()

    objective = torch.compile(objective, backend="aot_eager") if compiled else objective
    factors, y = [torch.randn(3, 4), torch.randn(5, 4), unit(5)], torch.full((3,), -100)
    assert not any(x.any() for x in value_and_gradients(objective, factors, y)[1:])
    tape = rm.Tape()
    x, w = (tape.watch(x.numpy()) for x in factors[:2])
    assert not any(x.any() for x in tape.gradient(rm.linear_cross_entropy(x, w, y), [x, w], np.nan))


def test_weights_and_smoothing_are_not_applied_in_their_own_dtype():
    sixteen = torch.tensor([16], dtype=torch.uint8)
    value = ours.binary_cross_entropy_with_logits(
        torch.zeros(1), torch.ones(1), sixteen, sample_weight=sixteen
    )
    assert value.item() == pytest.approx(11.0904, 1e-5)
    target = F.one_hot(torch.tensor([0]), 256_000).half()
    with torch.autocast("cpu", torch.float16):
        assert ours.cross_entropy(20 * target, target, label_smoothing=0.1).item() == pytest.approx(
            2.0005, 1e-4
        )
    minus = -torch.ones(1)
    with pytest.raises(rm.DataError):
        ours.huber_loss(minus, minus, weight=minus, sample_weight=minus)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda f: lambda x: torch.func.jvp(f, (x,), (x,))[1], "no forward-mode derivative"),
        (lambda f: torch.func.jacfwd(f), "no forward-mode derivative"),
        (lambda f: torch.func.grad(f), "with functorch transforms"),
    ],
)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_transform_is_refused_for_its_cause(transform, cause, fullgraph):
    x, y = torch.randn(4, 5), torch.arange(4)
    torch.compiler.reset()
    compiled = torch.compile(
        transform(lambda x: ours.cross_entropy(x, y)), fullgraph=fullgraph, backend="aot_eager"
    )
    with pytest.raises(RuntimeError, match=cause):
        compiled(x)


@pytest.mark.parametrize("name", ["denominator", "label_smoothing", "logit_scale", "empty"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_number_that_changes_needs_no_new_graph(name, backend):
    def objective(x, y, number):
        return ours.cross_entropy(x, y, **{name: number})

    torch.compiler.reset()
    compiled, x, y = (
        torch.compile(objective, fullgraph=True, backend=backend),
        torch.randn(4, 5),
        torch.arange(4),
    )
    for step in range(1, 13):
        actual, expected = (
            value_and_gradients(f, [x], y, step / 16) for f in (compiled, objective)
        )
        torch.testing.assert_close(actual, expected)


def test_one_row_with_a_label_of_shape_one():
    x, y = torch.randn(5), torch.tensor([2])
    torch.testing.assert_close(ours.cross_entropy(x, y), F.cross_entropy(x, y))


def test_lazy_tensors_give_their_values():
    negated, zeros, ones = (
        torch.tensor([1j, 2j]).conj().imag,
        torch._efficientzerotensor(2),
        torch.ones(2),
    )
    for library in (rm, ours):
        assert (
            float(library.mse_loss(negated, ones)) == 6.5
            and float(library.mse_loss(ones, zeros)) == 1
        )
    assert rm.relu(negated).tolist() == [0, 0]
    with pytest.raises(ValueError, match="grad_out"):
        rm.mse_loss(ones, ones, grad_out=negated)


def test_tensors_on_the_tape():
    x, mask = rm.Tape().watch([1.0, 2.0]), torch.tensor([True, False])
    assert rm.where(mask, x, torch.zeros(2)).value.tolist() == [1, 0]
    assert (x > torch.ones(2)).tolist() == [False, True]
    with pytest.raises(TypeError, match="input cannot be read"):
        rm.masked_mean(torch.ones(2).to_sparse())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: ours.mse_loss(x, x, weight=-x), r"mse_loss: weight\[0, 0\] is -"),
        (lambda x, y: ours.l1_loss(x, x, weight=x[0]), r"l1_loss: weight has shape"),
        (lambda x, y: ours.binary_cross_entropy(x, x, -x[0]), r": weight\[0, 0\] is -"),
        (lambda x, y: ours.binary_cross_entropy(x, x, x[:, 0]), r": weight has shape"),
        (lambda x, y: ours.cross_entropy(x, y, x[:, 0]), r"^cross_entropy: weight has shape"),
        (lambda x, y: ours.cross_entropy(x, x, x[:, 0]), r"^cross_entropy: weight has shape"),
        (lambda x, y: ours.cross_entropy(x, -x), r"^cross_entropy: target"),
        (lambda x, y: ours.cross_entropy(x, y, x[0].requires_grad_()), r": weight requires"),
        (lambda x, y: ours.linear_cross_entropy(x, x, y, weight=x[0]), r": weight has shape"),
        (lambda x, y: rm.cross_entropy(x, y, weight=x[0]), "Did you mean class_weight"),
    ],
)
def test_messages_use_the_callers_names(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(unit(2, 3), torch.arange(2))


def test_a_number_on_the_cpu_may_stand_beside_tensors_elsewhere():
    x, y = torch.empty(4, 5, device="meta"), torch.empty(4, dtype=torch.long, device="meta")
    assert ours.cross_entropy(x, y, denominator=torch.tensor(3)).is_meta


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_channels_last_tensors_keep_their_layout(compiled, reduction):
    x, y = (torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last) for _ in range(2))
    function = torch.compile(ours.mse_loss, fullgraph=True) if compiled else ours.mse_loss
    results = []
    for each in (function, F.mse_loss):
        inputs = [a.clone().requires_grad_() for a in (x, y)]
        value = each(*inputs, reduction=reduction)
        results.append((value, *torch.autograd.grad(value.square().sum(), inputs)))
    torch.testing.assert_close(*results)
    assert all(a.stride() == x.stride() for a in results[0] if a.dim())


@pytest.mark.parametrize("option", ["logit_scale", "softcap", "label_smoothing", "z_loss", "empty"])
def test_a_learnable_option_is_refused_by_name(option):
    x, y, number = torch.randn(2, 3), torch.tensor([0, 1]), torch.nn.Parameter(torch.tensor(0.5))
    for call in (
        lambda: ours.cross_entropy(x, y, **{option: number}),
        lambda: ours.linear_cross_entropy(x, x, y, **{option: number}),
        lambda: ours.CrossEntropyLoss(**{option: number})(x, y),
    ):
        with pytest.raises(TypeError, match=f"{option} requires a gradient"):
            call()
        with torch.no_grad():
            assert call().isfinite()


@pytest.mark.parametrize("key", ["mask", "sample_weight", "class_mask"])
def test_a_numpy_argument_may_be_reused_before_the_backward_pass(key):
    x, y = torch.randn(2, 4, 3, requires_grad=True), torch.zeros(2, 4, dtype=torch.long)
    array, gradients = torch.ones((2, 3, 4) if key == "class_mask" else (2, 4)).numpy(), []
    for is_reused in (False, True):
        loss = ours.cross_entropy(x.transpose(1, 2), y, **{key: array})
        array[:, 1] = not is_reused
        gradients += torch.autograd.grad(loss, x)
    assert torch.equal(*gradients)


def test_an_additive_attention_mask_is_refused():
    with pytest.raises(rm.DataError, match="additive"):
        ours.next_token_labels(torch.tensor([1, 2]), torch.tensor([-torch.inf, 0]))


def test_the_linear_module_is_like_pytorchs():
    options = {"weight": torch.rand(5), "bias": True, "label_smoothing": 0.1}
    theirs = torch.nn.LinearCrossEntropyLoss(3, 5, **options)
    module = ours.LinearCrossEntropyLoss(3, 5, class_mask=torch.ones(5, dtype=bool), **options)
    for name in (*theirs.__constants__, "options"):
        assert getattr(module, name) == getattr(theirs, name)
    assert ours.LinearCrossEntropyLoss(3, 5).weight is None
    module.load_state_dict(theirs.state_dict()), theirs.load_state_dict(module.state_dict())
    x, y = torch.randn(4, 3), torch.tensor([0, 4, -100, 1])
    torch.testing.assert_close(module(x, y), theirs(x, y))
    module.load_state_dict(theirs.state_dict() | {"class_mask": torch.arange(5) > 0})  # as released
    assert module.class_mask.tolist() == [False] + [True] * 4


@pytest.mark.parametrize(("dtype", "budget"), [("float32", 1.3), ("bfloat16", 3.3)])
def test_the_memory_of_a_linear_step_and_a_second_backward_pass(dtype, budget):
    code = f"""
import re, torch, rawmask.torch as F
def megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
def factors(classes):
    x, w = (torch.rand(n, 1024, dtype=torch.{dtype}, requires_grad=True) for n in (16, classes))
    return x, w, torch.arange(16)
F.linear_cross_entropy(*factors(999)).backward()
x, w, y = factors(50_000)
open("/proc/self/clear_refs", "w").write("5")
before, loss = megabytes("VmRSS"), F.linear_cross_entropy(x, w, y)
(3 * loss).backward(retain_graph=True)
print((megabytes("VmHWM") - before) * 2**20 / w.nbytes)
first, w.grad = w.grad, None
(3 * loss).backward()
assert torch.equal(first, w.grad)
"""
    assert float(python(code)) <= budget
