"""The public losses over an axis of classes. Each hands its arguments to its catalogue entry."""

from typing import Any, NamedTuple, Unpack

from rawmask._arrays.placement import beside, namespace
from rawmask._autodiff.variable import Variable, value_of
from rawmask._losses.evaluate import evaluate, takes_options
from rawmask._losses.result import Loss
from rawmask._problem.catalogue import CATALOGUE, Task, task_for
from rawmask._problem.options import IgnoreIndex, Options, documenting, present, remembered
from rawmask._problem.record import CORRECT

takes_logit_options = documenting("""
    Options of the losses on logits:
        logit_scale: multiplies the logits; 1 / temperature.
        softcap: then each logit z becomes `softcap * tanh(z / softcap)`.
        class_mask: True allows a class. The others are deleted from the softmax.
    """)


@remembered
def _task(name: str, keys: str, *values: Any) -> Task:
    return task_for(CATALOGUE[name], dict(zip(keys.split(), values, strict=True)))


def _run(
    name: str, input: Any, target: Any, class_weight: Any, class_mask: Any, given: Any, options: Any
) -> Loss:
    operands = {"input": input, "target": target}
    if class_weight is not None or class_mask is not None:
        operands |= present(class_weight=class_weight, class_mask=class_mask)
    return evaluate(_task(name, " ".join(given), *given.values()), operands, options)


@takes_options
@takes_logit_options
def cross_entropy(
    input: Any,
    target: Any,
    *,
    axis: int = -1,
    ignore_index: IgnoreIndex = -100,
    class_weight: Any = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Any = None,
    **options: Unpack[Options],
) -> Loss:
    """`-log softmax(input)[target]`, for logits and integer labels.

    `target` has the input's shape without `axis`. Labels equal to `ignore_index` are masked.
    `class_weight` and `label_smoothing` are as in PyTorch, and `z_loss` adds
    `class_weight[label] * z_loss * logsumexp(input)**2`.

    >>> loss = cross_entropy([[0.0, 0.0], [9.0, 9.0]], [1, -100], grad=True)
    >>> round(float(loss), 4), int(loss.count), loss.grad.tolist()
    (0.6931, 1, [[0.5, -0.5], [0.0, 0.0]])
    """
    given = {
        "axis": axis,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "logit_scale": logit_scale,
        "softcap": softcap,
    }
    return _run("cross_entropy", input, target, class_weight, class_mask, given, options)


@takes_options
@takes_logit_options
def focal_loss(
    input: Any,
    target: Any,
    *,
    axis: int = -1,
    ignore_index: IgnoreIndex = -100,
    class_weight: Any = None,
    gamma: float = 2.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Any = None,
    **options: Unpack[Options],
) -> Loss:
    """`-class_weight[target] * (1 - p)**gamma * log p`, with `p = softmax(input)[target]`.

    >>> round(float(focal_loss([[0.0, 0.0]], [1])), 4)
    0.1733
    """
    given = {"axis": axis, "ignore_index": ignore_index, "gamma": gamma}
    given |= {"logit_scale": logit_scale, "softcap": softcap}
    return _run("focal_loss", input, target, class_weight, class_mask, given, options)


@takes_options
def nll_loss(
    input: Any,
    target: Any,
    *,
    ignore_index: IgnoreIndex = -100,
    class_weight: Any = None,
    axis: int = -1,
    **options: Unpack[Options],
) -> Loss:
    """`-class_weight[target] * input[target]`, for log-probabilities. It reads nothing else.

    >>> float(nll_loss([[float("nan"), -2.0]], [1]))
    2.0
    """
    given = {"axis": axis, "ignore_index": ignore_index}
    return _run("nll_loss", input, target, class_weight, None, given, options)


@takes_options
@takes_logit_options
def soft_cross_entropy(
    input: Any,
    target: Any,
    *,
    axis: int = -1,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Any = None,
    **options: Unpack[Options],
) -> Loss:
    """`-sum(target * log softmax(input))`. `target` has the input's shape; it need not sum to 1.

    >>> round(float(soft_cross_entropy([[0.0, 0.0]], [[0.25, 0.75]])), 4)
    0.6931
    """
    given = {"axis": axis, "logit_scale": logit_scale, "softcap": softcap}
    return _run("soft_cross_entropy", input, target, None, class_mask, given, options)


@takes_options
@takes_logit_options
def kl_divergence(
    input: Any,
    target: Any,
    *,
    axis: int = -1,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Any = None,
    **options: Unpack[Options],
) -> Loss:
    """`sum(target * (log target - log softmax(input)))`, for logits and probabilities.

    >>> round(float(kl_divergence([[0.0, 0.0]], [[0.25, 0.75]])), 4)
    0.1308
    """
    given = {"axis": axis, "logit_scale": logit_scale, "softcap": softcap}
    return _run("kl_divergence", input, target, None, class_mask, given, options)


@takes_options
@takes_logit_options
def distillation_loss(
    input: Any,
    teacher: Any,
    *,
    temperature: float = 1.0,
    beta: float = 0.0,
    axis: int = -1,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Any = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    **options: Unpack[Options],
) -> Loss:
    """A divergence between the softmaxes s and t of two models' logits, at `temperature`.

    `beta=0` gives KL(t, s), and `beta=1` KL(s, t). Between them it is `beta KL(t, m) + (1 - beta)
    KL(s, m)`, with `m = beta t + (1 - beta) s`. There is no factor of `temperature**2`. The teacher
    is a constant, with a scale and a cap of its own.

    >>> round(float(distillation_loss([[0.0, 0.0]], [[0.0, 2.0]], temperature=2)), 4)
    0.1109
    """
    given = {
        "axis": axis,
        "temperature": temperature,
        "beta": beta,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "teacher_logit_scale": teacher_logit_scale,
        "teacher_softcap": teacher_softcap,
    }
    return _run("distillation_loss", input, value_of(teacher), None, class_mask, given, options)


@takes_options
def cosine_loss(
    input: Any, target: Any, *, axis: int = -1, eps: float = 1e-8, **options: Unpack[Options]
) -> Loss:
    """1 minus the cosine between the rows along `axis`, whose lengths count as at least `eps`.

    >>> float(cosine_loss([[2.0, 0.0], [0.0, 3.0]], [[1.0, 0.0], [1.0, 0.0]]))
    0.5
    """
    return _run("cosine_loss", input, target, None, None, {"axis": axis, "eps": eps}, options)


class TokenStats(NamedTuple):
    """Each field has the positions' shape, and is 0 or False where they are masked."""

    log_prob: Any  # of the label
    entropy: Any
    correct: Any  # no logit is above the label's
    kept: Any


TokenStats.__module__ = "rawmask"


@takes_logit_options
def token_stats(
    input: Any,
    target: Any,
    *,
    ignore_index: IgnoreIndex = -100,
    mask: Any = None,
    axis: int = -1,
    backend: str | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Any = None,
) -> TokenStats:
    """Each label's log-probability and each row's entropy, both differentiable, in one pass.

    >>> stats = token_stats([[0.0, 0.0], [0.0, 0.0]], [1, -100])
    >>> stats.entropy.value.round(4).tolist(), stats.correct.tolist()
    ([0.6931, 0.0], [True, False])
    """
    given = {
        "axis": axis,
        "ignore_index": ignore_index,
        "logit_scale": logit_scale,
        "softcap": softcap,
    }
    options = {"mask": mask, "backend": backend, "reduction": "none"}
    return as_token_stats(_run("token_stats", input, target, None, class_mask, given, options))


def as_token_stats(planes: Variable) -> TokenStats:
    """From the kernels' STATS."""
    outcome, xp = planes.value[-1, ...], namespace(planes.value)
    with beside(outcome):
        return TokenStats(
            planes[0], planes[1], xp.asarray(outcome == CORRECT), xp.asarray(outcome != 0)
        )
