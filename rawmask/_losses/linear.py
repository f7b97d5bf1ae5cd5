"""The linear forms: a loss of `input @ linear_weight.T + linear_bias`, without holding that."""

from typing import Any, Unpack

from rawmask._arrays.device import Array, on_device
from rawmask._arrays.dtypes import FLOAT64
from rawmask._autodiff.tape import new_node
from rawmask._autodiff.variable import is_watched, value_of
from rawmask._losses.classes import TokenStats, as_token_stats, takes_logit_options
from rawmask._losses.layer import FACTORS, TEACHERS
from rawmask._losses.linear_call import LinearCall
from rawmask._losses.result import Loss
from rawmask._problem.catalogue import CATALOGUE, task_for
from rawmask._problem.options import IgnoreIndex, ValueOptions, present


@takes_logit_options
def linear_cross_entropy(
    input: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    max_kept: int | None = None,
    ignore_index: IgnoreIndex = -100,
    class_weight: Any = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Any = None,
    **options: Unpack[ValueOptions],
) -> Loss:
    """`cross_entropy(input @ linear_weight.T + linear_bias, target)`, without the logits.

    Only kept rows are multiplied, a chunk at a time. A GPU can skip the others only if it is
    given `max_kept`, an upper bound on their number. Gradients come through the tape, not
    from `grad`. It takes `mask`, `sample_weight`, `reduction`, `denominator`, `empty`, `backend`.

    >>> loss = linear_cross_entropy([[1.0], [float("nan")]], [[2.0], [2.0]], [0, -100])
    >>> round(float(loss), 4)
    0.6931
    """
    given = {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "z_loss": z_loss}
    given |= {"logit_scale": logit_scale, "softcap": softcap}
    operands = {"input": input, "linear_weight": linear_weight, "target": target}
    operands |= present(linear_bias=linear_bias, class_weight=class_weight, class_mask=class_mask)
    return _run("cross_entropy", operands, given, options, max_kept)


@takes_logit_options
def linear_token_stats(
    input: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    max_kept: int | None = None,
    ignore_index: IgnoreIndex = -100,
    mask: Any = None,
    backend: str | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Any = None,
) -> TokenStats:
    """`token_stats` of a linear layer, on the kept rows alone. See `linear_cross_entropy`.

    >>> linear_token_stats([[1.0]], [[2.0], [2.0]], [0]).log_prob.value.round(4).tolist()
    [-0.6931]
    """
    given = {"ignore_index": ignore_index, "logit_scale": logit_scale, "softcap": softcap}
    operands = {"input": input, "linear_weight": linear_weight, "target": target}
    operands |= present(linear_bias=linear_bias, class_mask=class_mask)
    options = {"mask": mask, "backend": backend, "reduction": "none"}
    return as_token_stats(_run("token_stats", operands, given, options, max_kept))


@takes_logit_options
def linear_distillation_loss(
    input: Any,
    linear_weight: Any,
    teacher_input: Any,
    teacher_weight: Any,
    *,
    linear_bias: Any = None,
    teacher_bias: Any = None,
    max_kept: int | None = None,
    temperature: float = 1.0,
    beta: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    class_mask: Any = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    **options: Unpack[ValueOptions],
) -> Loss:
    """`distillation_loss` of two linear layers, which may differ in width.

    It works on the kept rows alone, and has the options of `linear_cross_entropy`.

    >>> float(linear_distillation_loss([[1.0]], [[0.0], [2.0]], [[1.0, 1.0]], [[0, 0], [1, 1]]))
    0.0
    """
    given = {
        "temperature": temperature,
        "beta": beta,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "teacher_logit_scale": teacher_logit_scale,
        "teacher_softcap": teacher_softcap,
    }
    operands = {"input": input, "linear_weight": linear_weight}
    operands |= {"teacher_input": teacher_input, "teacher_weight": teacher_weight}
    operands |= present(linear_bias=linear_bias, teacher_bias=teacher_bias, class_mask=class_mask)
    return _run("distillation_loss", operands, given, options, max_kept)


def _run(
    name: str, operands: dict[str, Any], given: Any, options: Any, max_kept: int | None
) -> Loss:
    factors = {key: x for key, x in operands.items() if key in FACTORS}
    plain = {key: value_of(x) if key in FACTORS + TEACHERS else x for key, x in operands.items()}
    call = LinearCall(task_for(CATALOGUE[name], given), plain, options, max_kept)
    wanted = [key for key, x in factors.items() if is_watched(x)]
    # A reduced loss has one number upstream, so its gradients can be computed now, while each
    # chunk's logits exist, and be scaled later. That saves a product.
    is_reduced = call.settings.reduction != "none"
    loss, gradients = call.run(wanted if is_reduced else [])
    unclaimed, names, finish = [gradients], list(factors), call.projection.finish
    dtypes = {key: factors[key].dtype for key in wanted}

    def backward(upstream: Array) -> list[Array | None]:
        if is_reduced:  # the first call takes the stored gradients; a later one recomputes
            found = finish(unclaimed.pop() if unclaimed else call.run(wanted)[1], dtypes, upstream)
        else:
            found = finish(call.run(wanted, upstream)[1], dtypes)
        return [found.get(key) for key in names]

    def of_total(upstream: Array) -> list[Array | None]:
        if not on_device(divisor) and divisor:  # only the host can tell that nothing was lost
            return backward(upstream if call.settings.reduction == "sum" else upstream * divisor)
        found = finish(call.run(wanted, of_total=True)[1], dtypes, upstream)
        return [found.get(key) for key in names]

    divisor = loss._divisor
    loss._node = new_node(list(factors.values()), loss.dtype, backward)
    loss._total_node = new_node(list(factors.values()), FLOAT64, of_total)
    return loss
