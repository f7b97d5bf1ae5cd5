"""Who is timed: rawmask, a plain copy, and every peer that is installed."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import numba
import numpy as np

import rawmask as rm
from bench.cases import LOSSES, Case, Data
from bench.graphs import Run, captured_by_cupy
from rawmask._arrays.device import get_device
from rawmask._arrays.placement import namespace, to_host
from rawmask._autodiff.variable import value_of

_PLAIN = {"token_stats": "cross_entropy", "fused_mse": "mse_loss"}  # what they are compared with
_FORMULAS = {
    "fused_mse": lambda input, target: (input - target) ** 2,
    "fused_poisson": lambda input, target: rm.exp(input) - target * input,
}


class Contender(NamedTuple):
    name: str
    role: str  # "rawmask", "peer", "copy", a sweep's "variant", or "plain": without the option
    run: Run  # gives the loss, then its gradients, freshly allocated
    to_numpy: Callable[[Any], np.ndarray] = to_host
    capture: Callable[[Run], Run] | None = captured_by_cupy  # None if it makes the host wait


def everyone(
    case: Case,
    data: Data,
    backends: list[str],
    peers: list[str],
    kernel: Callable[..., Any] | None = None,
) -> Iterator[Contender]:
    on_gpu = backends != ["cpu"]
    if on_gpu:
        upload = get_device().upload
        placed = Data([upload(x) for x in data.inputs], upload(data.target), upload(data.mask))
    else:
        placed = data
    for backend in backends:
        name = f"rawmask {backend}" if on_gpu else "rawmask"
        ours = Contender(name, "rawmask", _rawmask(case, placed, backend, int(data.mask.sum())))
        # CuPy cannot capture cuBLAS.
        yield ours._replace(capture=None) if case.loss == "linear_cross_entropy" else ours
    if kernel:
        arguments = placed.inputs[0], placed.target, *[placed.mask] * (not case.has_labels)
        # It may make the host wait, which a capture would find out the hard way.
        yield Contender(kernel.__name__, "peer", lambda: kernel(*arguments), _as_numpy, None)
    if case.option or case.loss in _PLAIN:
        plain = replace(case, loss=_PLAIN.get(case.loss, case.loss))
        yield Contender(
            "rawmask, plain", "plain", _rawmask(plain, placed, backends[0], 0, case.option)
        )
    if case.loss != "linear_cross_entropy":  # which is bound by arithmetic, not by memory
        source = placed.inputs[0]
        yield Contender("copy", "copy", lambda: (source.copy() if on_gpu else _copy(source),))

    if {"torch", "compile", "liger", "quack", "cce"} & set(peers) and find_spec("torch"):
        from bench import torch_peers

        yield from torch_peers.contenders(case, data, on_gpu, peers)
    if "jax" in peers and find_spec("jax") and find_spec("optax"):
        from bench import jax_peer

        yield from jax_peer.contenders(case, data, on_gpu)
    if "cupy" in peers and on_gpu and case.loss in LOSSES[:3] and not case.option:
        yield Contender("CuPy", "peer", lambda: array_expressions(get_device().xp, case, placed))
    if case.loss == "confusion_matrix":
        yield Contender(
            "CuPy" if on_gpu else "NumPy", "peer", lambda: (_bincount(placed),), capture=None
        )


def _bincount(data: Data) -> Any:
    (x,), y, kept, n = data.inputs, data.target, data.mask, data.inputs[0].shape[1]
    return namespace(x).bincount(n * y[kept] + x.argmax(1)[kept], minlength=n * n).reshape(n, n)


def _as_numpy(result: Any) -> np.ndarray:
    return to_host(result if np.isscalar(result) else get_device().xp.asarray(result))


def objective(
    library: Any, case: Case, kept: int, without: str = "", **more: Any
) -> Callable[..., Any]:
    """`(*inputs, target, mask, **keywords) -> loss`, with rawmask or its adapter."""
    formula = _FORMULAS.get(case.loss)
    function = library.fused_loss(formula) if formula else getattr(library, case.loss)
    options = {name: x for name, x in case.options.items() if name != without} | more
    options |= {"max_kept": kept} if "linear" in case.loss else {}

    def call(*arguments: Any, **keywords: Any) -> Any:
        *arrays, mask = arguments
        if case.loss == "gaussian_nll_loss":  # whose variance comes after its target
            arrays.append(arrays.pop(1))
        result = function(
            *arrays, **options, **keywords, **({"mask": mask} if case.needs_mask else {})
        )
        if case.loss == "token_stats":
            return (0.1 * result.entropy + result.log_prob).mean()
        return getattr(result, "matrix", result)

    return call


def _rawmask(case: Case, data: Data, backend: str, kept: int, without: str = "") -> Run:
    function = objective(rm, case, kept, without, backend=backend)

    def loss_only() -> tuple[Any, ...]:
        return (value_of(function(*data.inputs, data.target, data.mask)),)

    def fused() -> tuple[Any, ...]:
        loss = function(*data.inputs, data.target, data.mask, grad=True)
        return loss.value, loss.grad

    def through_tape() -> tuple[Any, ...]:
        tape = rm.Tape()
        variables = [tape.watch(x) for x in data.inputs]
        loss = function(*variables, data.target, data.mask)
        return loss.value, *tape.gradient(loss.sum() if loss.ndim else loss, variables)

    if case.mode == "loss":
        return loss_only
    can_fuse = len(data.inputs) == 1 and case.loss != "token_stats"
    return fused if case.mode == "fused" and can_fuse else through_tape


_pool = ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS)


def _copy(source: np.ndarray) -> np.ndarray:
    """With as many threads as the others have. One thread alone does not reach the limit."""
    if source.nbytes < 2**22:
        return source.copy()
    copy = np.empty_like(source)
    parts = (
        np.array_split(x.reshape(-1).view(np.uint8), numba.config.NUMBA_NUM_THREADS)
        for x in (copy, source)
    )
    list(_pool.map(np.copyto, *parts))
    return copy


def array_expressions(xp: Any, case: Case, data: Data) -> tuple[Any, ...]:
    """The loss and its gradient by hand, as someone with only CuPy would write them."""
    (input,), mask, count = data.inputs, data.mask, data.mask.sum().astype(np.float32)
    x = input.astype(np.promote_types(input.dtype, np.float32), copy=False)
    if case.has_labels:
        shifted = x - x.max(axis=1, keepdims=True)
        terms = xp.exp(shifted)
        sums = terms.sum(axis=1, keepdims=True)
        classes = xp.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
        is_label, mask = classes == data.target[:, None], mask[:, None]
        losses = xp.log(sums) - xp.where(is_label, shifted, 0).sum(axis=1, keepdims=True)
        grads = lambda: terms / sums - is_label  # noqa: E731
    elif case.loss == "mse_loss":
        error = x - data.target.astype(x.dtype)
        losses, grads = error * error, lambda: 2 * error
    else:
        y = data.target.astype(x.dtype)
        losses = xp.maximum(x, 0) - x * y + xp.log(1 + xp.exp(-abs(x)))
        grads = lambda: 1 / (1 + xp.exp(-x)) - y  # noqa: E731
    value = xp.where(mask, losses, 0).sum() / count
    return (
        (value,)
        if case.mode == "loss"
        else (value, xp.where(mask, grads() / count, 0).astype(input.dtype))
    )
