"""PyTorch's ways to the same answer. The fastest of them counts as the peer."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import numba
import numpy as np
import torch
from torch.nn import functional

import rawmask.torch
from bench.cases import Case, Data
from bench.contenders import Contender
from bench.contenders import objective as rawmasks
from bench.graphs import captured_by_pytorch

Objective = Callable[..., torch.Tensor]  # (*inputs, target, mask) -> loss
ADAPTER = "rawmask.torch"
_WAIT_FOR_THE_GPU = ("PyTorch, kept rows first", "Liger-Kernel", "Cut Cross-Entropy")


def _tensor(array: np.ndarray, device: str) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def _token_stats(x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    log_p = x.log_softmax(1)
    stats = log_p.gather(1, y.clamp(0)[:, None])[:, 0] - 0.1 * (log_p.exp() * log_p).sum(1)
    return torch.where(mask, stats, 0).mean()


def _distillation(x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    terms = functional.kl_div(x.log_softmax(1), y.log_softmax(1), reduction="none", log_target=True)
    return torch.where(mask, terms.sum(1), 0).sum() / mask.sum()


def _dice(x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    log_p, axes = x.log_softmax(1), (0, *range(2, x.dim()))
    p = log_p.exp() * mask[:, None]
    one_hot = y[:, None] == torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.dim() - 2))
    dice = (2 * (p * one_hot).sum(axes) + 1e-5) / (p.sum(axes) + one_hot.sum(axes) + 1e-5)
    return 1 - dice.mean() + functional.nll_loss(log_p, y)


def _gaussian(
    x: torch.Tensor, var: torch.Tensor, y: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """By hand, since PyTorch's function checks the variances on the host, which splits a graph."""
    var = var.clamp(min=1e-6)
    return torch.where(mask, var.log() + (x - y).square() / var, 0).sum() / (2 * mask.sum())


def _by_channel(x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    kept, axes = y == y, (0, *range(2, x.dim()))
    return torch.where(kept, x - y, 0).square().sum(axes) / kept.sum(axes)


def _confusion(x: torch.Tensor, y: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    n = x.shape[1]  # `max` finds the first maximum too, and on a CPU far sooner than `argmax`
    return torch.bincount((n * y + x.max(1).indices)[mask], minlength=n * n).view(n, n)


_BY_HAND: dict[str, Objective] = {
    "confusion_matrix": _confusion,
    "fused_poisson": lambda x, y, mask: torch.where(mask, x.exp() - y * x, 0).sum() / mask.sum(),
    "token_stats": _token_stats,
    "distillation_loss": _distillation,
    "dice_loss": _dice,
    "gaussian_nll_loss": _gaussian,
    "by_axis": _by_channel,
    "softcap": lambda x, y, mask: functional.cross_entropy(30 * (x / 30).tanh(), y),
}


def _plain(case: Case) -> Objective:
    if by_hand := _BY_HAND.get(case.option or case.loss):
        return by_hand
    if case.loss == "linear_cross_entropy":
        return lambda x, w, y, mask: functional.cross_entropy(x @ w.T, y)
    if case.has_labels:
        return lambda x, y, mask: functional.cross_entropy(x, y)
    if "mse" in case.loss:  # a masked element becomes its target, whose error is 0
        return lambda x, y, mask: torch.where(mask, x - y, 0).square().sum() / mask.sum()
    loss = getattr(functional, case.loss)
    return lambda x, y, mask: torch.where(mask, loss(x, y, reduction="none"), 0).sum() / mask.sum()


def _kept_rows_first(plain: Objective) -> Objective:
    def objective(x: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        *weights, y, mask = rest
        rows = mask.nonzero()[:, 0]  # on a GPU, this makes the host wait
        return plain(x.index_select(0, rows), *weights, y[rows], mask[rows])

    return objective


def _objectives(case: Case, on_gpu: bool, peers: list[str]) -> Iterator[tuple[str, Objective]]:
    plain, is_linear = _plain(case), case.loss == "linear_cross_entropy"
    has_rows = is_linear or (
        case.has_classes and len(case.shape) == 2 and case.loss != "token_stats"
    )
    if "torch" in peers:
        yield "PyTorch", plain
        if has_rows and case.kept < 1:
            yield "PyTorch, kept rows first", _kept_rows_first(plain)
        if is_linear and hasattr(functional, "linear_cross_entropy"):
            chunked: Any = functional.linear_cross_entropy
            options = torch.nn.LinearCrossEntropyOptions()
            yield (
                "PyTorch linear_cross_entropy",
                lambda x, w, y, mask: chunked(x, w, y, options=options),
            )
    if "compile" in peers:
        torch.compiler.reset()
        yield "torch.compile", torch.compile(plain, dynamic=False)
    has_rows &= case.loss.endswith("cross_entropy") and not case.option
    if "liger" in peers and on_gpu and has_rows and find_spec("liger_kernel"):
        from liger_kernel.transformers import functional as liger

        if is_linear:
            yield (
                "Liger-Kernel",
                lambda x, w, y, mask: liger.liger_fused_linear_cross_entropy(x, w, y),
            )
        else:
            yield "Liger-Kernel", lambda x, y, mask: liger.liger_cross_entropy(x, y)
    if "quack" in peers and on_gpu and has_rows and not is_linear and find_spec("quack"):
        import quack

        yield "QuACK", lambda x, y, mask: quack.cross_entropy(x, y)
    if "cce" in peers and on_gpu and is_linear and find_spec("cut_cross_entropy"):
        import cut_cross_entropy as cce

        yield "Cut Cross-Entropy", lambda x, w, y, mask: cce.linear_cross_entropy(x, w, y)


def contenders(case: Case, data: Data, on_gpu: bool, peers: list[str]) -> Iterator[Contender]:
    if on_gpu and not torch.cuda.is_available():
        return
    torch.set_num_threads(numba.config.NUMBA_NUM_THREADS)
    device, differentiates = "cuda" if on_gpu else "cpu", case.mode != "loss"
    shared = [_tensor(x, device).requires_grad_(differentiates) for x in data.inputs]
    constants = _tensor(data.target, device), _tensor(data.mask, device)
    adapter = [(ADAPTER, rawmasks(rawmask.torch, case, int(data.mask.sum())))] * ("torch" in peers)
    for name, objective in (*adapter, *_objectives(case, on_gpu, peers)):
        # Liger overwrites its logits with their gradient, so it gets its own.
        inputs = (
            [x.detach().clone().requires_grad_(differentiates) for x in shared]
            if "Liger" in name
            else shared
        )

        def run(
            objective: Objective = objective, inputs: list[torch.Tensor] = inputs
        ) -> tuple[Any, ...]:
            loss = objective(*inputs, *constants)
            return (
                (loss, *torch.autograd.grad(loss.sum() if loss.dim() else loss, inputs))
                if differentiates
                else (loss,)
            )

        waits = name in _WAIT_FOR_THE_GPU or (case.loss == "confusion_matrix" and name != ADAPTER)
        capture = None if waits else captured_by_pytorch
        yield Contender(name, "rawmask" if name == ADAPTER else "peer", run, _to_numpy, capture)
