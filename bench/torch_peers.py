"""PyTorch's ways to the same answer. The fastest of them counts as the peer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import rawmask.torch
from bench.cases import Case, Data
from bench.contenders import PEERS, Contender
from bench.contenders import objective as rawmasks
from bench.graphs import captured_by_pytorch

Objective = Callable[..., Tensor]  # (*inputs, target, mask, extra) -> loss
ADAPTER = "rawmask.torch"
_WAIT_FOR_THE_GPU = ("PyTorch, kept rows first", "Liger-Kernel", "Cut Cross-Entropy")


def _tensor(array: np.ndarray, device: str) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def _token_stats(x: Tensor, y: Tensor, mask: Tensor, _: Tensor) -> Tensor:
    log_p = x.log_softmax(1)
    stats = log_p.gather(1, y.clamp(0)[:, None])[:, 0] - 0.1 * (log_p.exp() * log_p).sum(1)
    return torch.where(mask, stats, 0).mean()


def _dice_of(p: Tensor, y: Tensor) -> Tensor:
    axes = (0, *range(2, p.dim()))
    return 1 - ((2 * (p * y).sum(axes) + 1e-5) / (p.sum(axes) + y.sum(axes) + 1e-5)).mean()


def _dice(x: Tensor, y: Tensor, mask: Tensor, _: Tensor) -> Tensor:
    log_p = x.log_softmax(1)
    one_hot = y[:, None] == torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.dim() - 2))
    return _dice_of(log_p.exp() * mask[:, None], one_hot) + functional.nll_loss(log_p, y)


def _gaussian(x: Tensor, var: Tensor, y: Tensor, mask: Tensor, _: Tensor) -> Tensor:
    """By hand, since PyTorch's function checks the variances on the host, which splits a graph."""
    var = var.clamp(min=1e-6)
    return torch.where(mask, var.log() + (x - y).square() / var, 0).sum() / (2 * mask.sum())


def _by_channel(x: Tensor, y: Tensor, mask: Tensor, _: Tensor) -> Tensor:
    kept, axes = y == y, (0, *range(2, x.dim()))
    return torch.where(kept, x - y, 0).square().sum(axes) / kept.sum(axes)


def _weighted(x: Tensor, y: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    return (torch.where(mask, x - y, 0).square() * weight).sum() / (weight * mask).sum()


def _allowed(x: Tensor, y: Tensor, mask: Tensor, allowed: Tensor) -> Tensor:
    allowed = allowed.view(-1, *[1] * (x.dim() - 2)) if allowed.dim() == 1 else allowed
    return functional.cross_entropy(torch.where(allowed, x, -torch.inf), y)


def _confusion(x: Tensor, y: Tensor, mask: Tensor, _: Tensor) -> Tensor:
    n = x.shape[1]  # `max` finds the first maximum too, and on a CPU far sooner than `argmax`
    return torch.bincount((n * y + x.max(1).indices)[mask], minlength=n * n).view(n, n)


def _kl(log_s: Tensor, log_t: Tensor) -> Tensor:
    return functional.kl_div(log_s, log_t, reduction="none", log_target=True).sum(1)


def _jensen_shannon(x: Tensor, y: Tensor) -> Tensor:
    log_s, log_t = x.log_softmax(1), y.log_softmax(1)
    log_m = ((log_s.exp() + log_t.exp()) / 2).log()
    return (_kl(log_m, log_s) + _kl(log_m, log_t)) / 2


def _focal(x: Tensor, y: Tensor) -> Tensor:
    nll = functional.cross_entropy(x, y, reduction="none")
    return (1 - (-nll).exp()).square() * nll


def _sigmoid_focal(x: Tensor, y: Tensor) -> Tensor:
    p, cost = x.sigmoid(), functional.binary_cross_entropy_with_logits(x, y, reduction="none")
    return (0.25 * y + 0.75 * (1 - y)) * (p * (1 - y) + (1 - p) * y).square() * cost


def _squared_error(x: Tensor, y: Tensor, mask: Tensor, _: Tensor) -> Tensor:
    return torch.where(mask, x - y, 0).square().sum() / mask.sum()


# By option or loss.
_WHOLE: dict[str, Objective] = {
    "cross_entropy": lambda x, y, *_: functional.cross_entropy(x, y),
    "softcap": lambda x, y, *_: functional.cross_entropy(30 * (x / 30).tanh(), y),
    "logit_scale": lambda x, y, *_: functional.cross_entropy(0.3 * x, y),
    "label_smoothing": lambda x, y, *_: functional.cross_entropy(x, y, label_smoothing=0.1),
    "class_weight": lambda x, y, _, weight: functional.cross_entropy(x, y, weight),
    "class_mask": _allowed,
    "full_class_mask": _allowed,
    "linear_cross_entropy": lambda x, w, y, *_: functional.cross_entropy(x @ w.T, y),
    "nll_loss": lambda x, y, *_: functional.nll_loss(x, y),
    "no_reduction": lambda x, y, *_: functional.nll_loss(x, y, reduction="none"),
    "token_stats": _token_stats,
    "dice_loss": _dice,
    "confusion_matrix": _confusion,
    "mse_loss": _squared_error,
    "fused_mse": _squared_error,
    "by_axis": _by_channel,
    "sample_weight": _weighted,
    "gaussian_nll_loss": _gaussian,
    "sigmoid_dice_loss": lambda x, y, mask, _: _dice_of(x.sigmoid() * mask, y * mask),
}
# Each position's loss. For the others, PyTorch has a function of the same name.
_UNREDUCED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "focal_loss": _focal,
    "soft_cross_entropy": lambda x, y: functional.cross_entropy(x, y, reduction="none"),
    "kl_divergence": lambda x, y: functional.kl_div(x.log_softmax(1), y, reduction="none").sum(1),
    "distillation_loss": lambda x, y: _kl(x.log_softmax(1), y.log_softmax(1)),
    "beta": _jensen_shannon,
    "cosine_loss": lambda x, y: 1 - functional.cosine_similarity(x, y),
    "sigmoid_focal_loss": _sigmoid_focal,
    "masked_mean": lambda x, y: x,
    "fused_poisson": lambda x, y: x.exp() - y * x,
    "fused_tanh": lambda x, y: (x.tanh() - y).abs() ** 1.5,
}


def _plain(case: Case) -> Objective:
    if whole := _WHOLE.get(name := case.option or case.loss):
        return whole
    losses = _UNREDUCED.get(name) or functools.partial(getattr(functional, name), reduction="none")
    return lambda x, y, mask, _: torch.where(mask, losses(x, y), 0).sum() / mask.sum()


def _kept_rows_first(plain: Objective) -> Objective:
    def objective(x: Tensor, *rest: Tensor) -> Tensor:
        *weights, y, mask, extra = rest
        rows = mask.nonzero()[:, 0]  # on a GPU, this makes the host wait
        extra = extra[rows] if extra.dim() == 2 else extra
        return plain(x.index_select(0, rows), *weights, y[rows], mask[rows], extra)

    return objective


def _eager(case: Case, kept: int) -> Iterator[tuple[str, Objective]]:
    yield ADAPTER, rawmasks(rawmask.torch, case, kept)
    yield "PyTorch", _plain(case)
    has_rows = case.is_linear or (case.has_classes and len(case.shape) == 2)
    is_unreduced = case.loss == "token_stats" or case.option == "no_reduction"
    if has_rows and case.kept < 1 and not is_unreduced:
        yield "PyTorch, kept rows first", _kept_rows_first(_plain(case))
    if case.is_linear and hasattr(functional, "linear_cross_entropy"):
        chunked: Any = functional.linear_cross_entropy
        options = torch.nn.LinearCrossEntropyOptions()
        yield "PyTorch linear_cross_entropy", lambda x, w, y, *_: chunked(x, w, y, options=options)


def _objective(peer: str, case: Case) -> Objective:
    if peer == "compile":
        torch.compiler.reset()
        return torch.compile(_plain(case), dynamic=False)
    if peer == "quack":
        import quack

        return lambda x, y, *_: quack.cross_entropy(x, y)
    if peer == "cce":
        import cut_cross_entropy as cce

        # By default it leaves the small terms out of its gradient.
        return lambda x, w, y, *_: cce.linear_cross_entropy(x, w, y, impl="cce_exact")
    from liger_kernel.transformers import functional as liger

    if case.is_linear:
        return lambda x, w, y, *_: liger.liger_fused_linear_cross_entropy(x, w, y)
    return lambda x, y, *_: liger.liger_cross_entropy(x, y)


def contenders(peer: str, case: Case, data: Data, on_gpu: bool) -> Iterator[Contender]:
    """Each peer has tensors of its own on a GPU, where Liger overwrites its logits."""
    if on_gpu and not torch.cuda.is_available():
        raise RuntimeError("this build of PyTorch has no CUDA")
    torch.set_num_threads(numba.config.NUMBA_NUM_THREADS)
    device, differentiates = "cuda" if on_gpu else "cpu", case.mode != "loss"
    inputs = [_tensor(x, device).requires_grad_(differentiates) for x in data.inputs]
    constants = [_tensor(x, device) for x in data[1:]]
    if peer == "torch":
        objectives = dict(_eager(case, int(data.mask.sum())))
    else:
        objectives = {PEERS[peer][0]: _objective(peer, case)}
    for name, objective in objectives.items():

        def run(objective: Objective = objective) -> tuple[Any, ...]:
            loss = objective(*inputs, *constants)
            return (
                (loss, *torch.autograd.grad(loss.sum() if loss.dim() else loss, inputs))
                if differentiates
                else (loss,)
            )

        waits = name in _WAIT_FOR_THE_GPU or (case.loss == "confusion_matrix" and name != ADAPTER)
        capture = None if waits else captured_by_pytorch
        yield Contender(name, "rawmask" if name == ADAPTER else "peer", run, _to_numpy, capture)
