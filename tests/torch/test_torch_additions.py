"""The adapter's losses that PyTorch lacks, its helpers, and its modules."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rawmask as rm
from rawmask._problem.catalogue import CATALOGUE
from tests.torch.test_torch_adapter import CALLS, F, labels, ours, torch, unit, value_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore:size_average and reduce")


def rows(*shape):
    return torch.randn(shape)


def both(stats):
    return (stats.log_prob + 2 * stats.entropy * stats.correct) * stats.kept


# (differentiated tensors, a function of a library and those). The labels come from a fixed seed.
Y, KEPT = torch.arange(24).view(3, 8) % 5, torch.arange(24).view(3, 8) % 7 > 0
TEACHER = torch.linspace(-3, 3, 120).view(3, 8, 5).sin()
OBJECTIVES = {
    "token_stats": (
        [(3, 8, 130)],
        lambda f, c, x: both(f.token_stats(x, c(Y), mask=c(KEPT), softcap=3.0)),
    ),
    "linear_token_stats": (
        [(3, 8, 4), (5, 4)],
        lambda f, c, x, w: both(f.linear_token_stats(x, w, c(Y), mask=c(KEPT))),
    ),
    "distillation": (
        [(3, 8, 5)],
        lambda f, c, x: f.distillation_loss(x, c(TEACHER), beta=0.5, mask=c(KEPT)),
    ),
    "linear distillation": (
        [(3, 8, 4), (5, 4)],
        lambda f, c, x, w: f.linear_distillation_loss(
            x, w, c(TEACHER), c(TEACHER[0, :5]), temperature=2.0
        ),
    ),
    "class_mask": (
        [(3, 8, 6)],
        lambda f, c, x: f.cross_entropy(
            x.swapaxes(1, 2), c(Y), axis=1, class_mask=c(torch.arange(6).view(1, 6, 1) < 5)
        ),
    ),
    "dice": (
        [(3, 5, 8)],
        lambda f, c, x: f.dice_loss(x, c(Y), axis=1, mask=c(KEPT), cross_entropy_weight=1.0),
    ),
    "sigmoid dice": (
        [(3, 8)],
        lambda f, c, x: f.sigmoid_dice_loss(
            x, c(Y % 3), axis=1, ignore_value=2, reduction="sequence_mean"
        ),
    ),
    "by_axis": ([(3, 8), (3, 8)], lambda f, c, x, y: f.mse_loss(x, y, mask=c(KEPT), by_axis=-1)),
    "class loss by_axis": (
        [(3, 8, 5)],
        lambda f, c, x: f.focal_loss(x, c(Y), by_axis=0, denominator=c(torch.tensor([[10]]))),
    ),
    "cosine": (
        [(3, 5, 8), (3, 5, 8)],
        lambda f, c, x, y: f.cosine_loss(x, y, axis=1, mask=c(KEPT)),
    ),
    "variance": (
        [(3, 8), (3, 1)],
        lambda f, c, x, v: f.gaussian_nll_loss(x, c(Y * 0.5), v * v + 1, mask=c(KEPT)),
    ),
}


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("compiled", [False, True])
def test_it_equals_the_tape(name, compiled):
    shapes, objective = OBJECTIVES[name]
    inputs = [rows(*shape) for shape in shapes]

    def function(*x):
        return objective(ours, lambda constant: constant, *x)

    torch.compiler.reset()
    function = (
        torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    )
    value, *gradients = value_and_gradients(function, inputs)
    tape = rm.Tape()
    watched = [tape.watch(x.numpy()) for x in inputs]
    output = objective(rm, lambda constant: constant.numpy(), *watched)
    upstream = np.linspace(1, 2, value.numel(), dtype=np.float32).reshape(value.shape)
    expected = [output.value, *tape.gradient(output, watched, upstream)]
    torch.testing.assert_close([value, *gradients], list(map(torch.tensor, expected)))


def test_a_users_loss():
    @ours.pointwise_loss
    def cubic(x, y):
        return (x - y) ** 3, 3 * (x - y) ** 2

    x, y = torch.tensor([2.0, np.nan]), torch.tensor([0.0, -1.0])
    for function in (cubic, torch.compile(cubic, fullgraph=True, backend="aot_eager")):
        value, gradient = value_and_gradients(function, [x], y, ignore_value=-1)
        assert (value.item(), gradient.tolist()) == (8, [12, 0])


def test_the_helpers_equal_their_namesakes():
    tokens = torch.tensor([[0, 0, 5, 6, 7], [4, 5, 1, 6, 0]], dtype=torch.uint8)
    steps = torch.tensor([[0, 1, 2, 0, 1]])
    for name, arguments in {
        "length_mask": (tokens[:, 2], 6),
        "eos_mask": (tokens, [1, 6, 300]),
        "next_token_labels": (tokens, tokens > 0, steps),
        "denominator": (labels(9),),
    }.items():
        function, expected = getattr(ours, name), torch.tensor(getattr(rm, name)(*arguments))
        for f in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
            torch.testing.assert_close(f(*arguments), expected)


@pytest.mark.parametrize(
    ("name", "function", "arguments"),
    [
        ("CrossEntropyLoss", "cross_entropy", (unit(5), None, -100, None, "sum", 0.1)),
        ("NLLLoss", "nll_loss", (unit(5), False)),
        ("MSELoss", "mse_loss", ()),
        ("L1Loss", "l1_loss", (None, False)),
        ("HuberLoss", "huber_loss", ("sum", 0.2)),
        ("SmoothL1Loss", "smooth_l1_loss", (None, None, "mean", 0.3)),
        ("GaussianNLLLoss", "gaussian_nll_loss", ()),
        ("BCELoss", "binary_cross_entropy", (unit(3),)),
        (
            "BCEWithLogitsLoss",
            "binary_cross_entropy_with_logits",
            (unit(3), None, None, "mean", unit(3)),
        ),
        ("LinearCrossEntropyLoss", "cross_entropy", (5, 5)),
    ],
)
def test_a_module_replaces_pytorchs(name, function, arguments):
    theirs, mine = (getattr(x, name)(*arguments) for x in (torch.nn, ours))
    mine.load_state_dict(theirs.state_dict())
    inputs, rest, _ = CALLS[function][0]()
    rest = rest if name == "GaussianNLLLoss" else rest[:1]
    expected = value_and_gradients(theirs, inputs, *rest)
    for module in (mine, copy.deepcopy(mine), pickle.loads(pickle.dumps(mine))):
        torch.testing.assert_close(value_and_gradients(module, inputs, *rest), expected)


def test_modules_take_rawmasks_keywords():
    modules = [getattr(ours, x) for x in ours.__all__ if x[0].isupper()]
    assert {x._function[0].__name__ for x in modules} == {
        x for x in CATALOGUE if not x.endswith(("stats", "matrix"))
    }
    x, options = rows(3, 5, 8), {"mask": KEPT, "sample_weight": unit(3, 8)}
    criterion = ours.DiceLoss(ignore_index=0, alpha=0.3)
    expected = ours.dice_loss(x, Y, ignore_index=0, alpha=0.3, **options)
    for module in (criterion, torch.compile(criterion, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(module(x, Y, **options), expected)
    criterion = ours.CrossEntropyLoss(z_loss=0.1, class_mask=torch.ones(5, dtype=bool))
    assert not criterion.state_dict()
    assert criterion(x, Y, denominator=2) == ours.cross_entropy(
        x, Y, z_loss=0.1, denominator=2, class_mask=[1] * 5
    )
    with pytest.raises(TypeError, match="Did you mean smooth"):
        ours.DiceLoss(smoth=1)


@pytest.mark.parametrize(
    "name",
    ["kl_divergence", "soft_cross_entropy", "focal_loss", "distillation_loss", "token_stats"],
)
def test_an_image_needs_an_axis(name):
    x, loss = rows(2, 4, 4, 4), getattr(ours, name)
    target = torch.zeros(2, 4, 4, dtype=int) if CATALOGUE[name].has_labels else x.softmax(1)
    with pytest.raises(rm.ShapeError, match="axis=1 for images"):
        loss(x, target)
    loss(x, target, axis=1)
    torch.testing.assert_close(loss(x[0], target[0]), loss(x[0], target[0], axis=-1))


def test_the_other_traps_are_refused_here_too():
    with pytest.raises(rm.ShapeError, match="one class"):
        ours.cross_entropy(rows(3, 1), torch.zeros(3, dtype=int))
    with pytest.raises(TypeError, match="as a mask does"):
        ours.sigmoid_dice_loss(KEPT, KEPT)
    with pytest.raises(rm.DataError, match=r": weight\[1\] is -1"):
        ours.cross_entropy(rows(3, 2), torch.zeros(3, dtype=int), torch.tensor([1.0, -1]))
    for weights in (unit(3, 1), unit(3, 1) * KEPT):
        with pytest.raises(ValueError, match="cancels"):
            ours.masked_mean(rows(3, 8), sample_weight=weights, reduction="sequence_mean")


def test_no_nan_gradient_from_a_missing_measurement():
    x, y, var = rows(9), rows(9).masked_fill(torch.arange(9) > 5, np.nan), unit(9)
    actual = value_and_gradients(
        lambda x, v: ours.gaussian_nll_loss(x, y, v, ignore_value=np.nan), [x, var]
    )
    expected = value_and_gradients(lambda x, v: F.gaussian_nll_loss(x[:6], y[:6], v[:6]), [x, var])
    torch.testing.assert_close(actual, expected)


def test_a_mean_of_nothing_is_0_only_where_autograd_records_it():
    x, y = torch.ones(2, 3, requires_grad=True), torch.full((2,), -100)
    for loss in (ours.focal_loss, ours.dice_loss, ours.FocalLoss()):
        assert loss(x, y) == 0 and loss(x.detach(), y).isnan()
        with torch.no_grad():
            assert loss(x, y).isnan() and loss(x, y, empty=2.0) == 2


SCALED = """
import sys, torch, rawmask.torch as F
made = {k: F.fused_loss((lambda k: lambda x, y: k * (x - y))(k)) for k in eval(sys.argv[1])}
x, y = torch.tensor([2.0]), torch.tensor([0.0])
"""
SAVE = """
import cloudpickle
class Model(torch.nn.Module):
    def forward(self, x, y):
        return made[10](x, y)
torch.export.save(torch.export.export(Model(), (x, y)), "loss.pt2")
cloudpickle.dump(made[10], open("loss.pickle", "wb"))
"""
LOAD = """
import pickle
try:
    torch.export.load("loss.pt2").module()(x, y)
except Exception as error:
    print("refused" * ("Apply fused_loss" in f"{error} {error.__cause__} {error.__context__}"))
print(pickle.load(open("loss.pickle", "rb"))(x, y).item())
print(torch.export.load("loss.pt2").module()(x, y).item())
"""


def test_a_saved_formula_goes_by_its_code(tmp_path):
    pytest.importorskip("cloudpickle")
    for code, factors in ((SAVE, "1, 10"), (LOAD, "2, 1")):
        command = [sys.executable, "-c", SCALED + code, factors]
        environment = os.environ | {"PYTHONPATH": str(Path(rm.__file__).parents[1])}
        ended = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert ended.stdout.split() == ["refused", "20.0", "20.0"], ended.stderr
