"""Who is timed: rawmask, a plain copy, and the peers."""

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
    "fused_tanh": lambda input, target: abs(rm.tanh(input) - target) ** 1.5,
}
# Each peer's name, and the packages that it needs. The last three serve only a GPU.
PEERS = {
    "torch": ("PyTorch", "torch"),
    "compile": ("torch.compile", "torch"),
    "jax": ("JAX", "jax"),
    "cupy": ("CuPy",),
    "liger": ("Liger-Kernel", "torch", "liger_kernel"),
    "quack": ("QuACK", "torch", "quack"),
    "cce": ("Cut Cross-Entropy", "torch", "cut_cross_entropy"),
}


class Contender(NamedTuple):
    name: str
    role: str  # "rawmask", "peer", "copy", a sweep's "variant", or "plain": without the option
    run: Run  # gives the loss, then its gradients, freshly allocated
    to_numpy: Callable[[Any], np.ndarray] = to_host
    capture: Callable[[Run], Run] | None = captured_by_cupy  # None if it makes the host wait


def ours(
    case: Case, data: Data, backends: list[str], kernel: Callable[..., Any] | None = None
) -> Iterator[Contender]:
    """rawmask, a copy, and the user's `kernel`. `data` is where the backends need it."""
    on_gpu, kept = backends != ["cpu"], int(to_host(data.mask).sum()) if case.is_linear else 0
    for backend in backends:
        name = f"rawmask {backend}" if on_gpu else "rawmask"
        contender = Contender(name, "rawmask", _rawmask(case, data, backend, kept))
        # CuPy cannot capture cuBLAS.
        yield contender._replace(capture=None) if case.is_linear else contender
    if kernel:
        arguments = data.inputs[0], data.target, *[data.mask] * (not case.has_labels)
        # It may make the host wait, which a capture would find out the hard way.
        yield Contender(kernel.__name__, "peer", lambda: kernel(*arguments), _as_numpy, None)
    if case.option or case.loss in _PLAIN:
        plain = replace(case, loss=_PLAIN.get(case.loss, case.loss))
        yield Contender("rawmask, plain", "plain", _rawmask(plain, data, backends[0], 0, False))
    if not case.is_linear:  # which is bound by arithmetic, not by memory
        source = data.inputs[0]
        yield Contender("copy", "copy", lambda: (source.copy("K") if on_gpu else _copy(source),))


def uploaded(data: Data) -> Data:
    def upload(x: np.ndarray) -> Any:
        order = np.argsort([-stride for stride in x.strides], kind="stable")
        return get_device().upload(x.transpose(order)).transpose(np.argsort(order).tolist())

    return Data([upload(x) for x in data.inputs], *map(upload, data[1:]))


def serves(peer: str, case: Case, on_gpu: bool) -> bool:
    is_plain_rows = case.loss == "cross_entropy" and len(case.shape) == 2 and not case.option
    has_expressions = on_gpu and case.loss in LOSSES[:3] and not case.option
    return {
        "cupy": has_expressions or case.loss == "confusion_matrix",
        "liger": on_gpu and (is_plain_rows or case.is_linear),
        "quack": on_gpu and is_plain_rows,
        "cce": on_gpu and case.is_linear,
    }.get(peer, True)


def theirs(peer: str, case: Case, data: Data, placed: Data) -> list[Contender]:
    """A peer's ways to the answer. `placed` is the data where rawmask has it."""
    on_gpu = placed is not data
    for package in PEERS[peer][1:]:
        if not find_spec(package):
            raise ModuleNotFoundError(f"{package} is not installed")
    if peer == "cupy" and case.loss == "confusion_matrix":
        name = "CuPy" if on_gpu else "NumPy"
        return [Contender(name, "peer", lambda: (_bincount(placed),), capture=None)]
    if peer == "cupy":
        return [Contender("CuPy", "peer", lambda: array_expressions(get_device().xp, case, placed))]
    if peer == "jax":
        from bench import jax_peer

        return [jax_peer.contender(case, data, on_gpu)]
    from bench import torch_peers

    return list(torch_peers.contenders(peer, case, data, on_gpu))


def _bincount(data: Data) -> Any:
    (x,), y, kept, n = data.inputs, data.target, data.mask, data.inputs[0].shape[1]
    return namespace(x).bincount(n * y[kept] + x.argmax(1)[kept], minlength=n * n).reshape(n, n)


def _as_numpy(result: Any) -> np.ndarray:
    return to_host(result if np.isscalar(result) else get_device().xp.asarray(result))


def objective(
    library: Any, case: Case, kept: int, with_option: bool = True, **more: Any
) -> Callable[..., Any]:
    """`(*inputs, target, mask, extra, **keywords) -> loss`, with rawmask or its adapter."""
    formula = _FORMULAS.get(case.loss)
    function = library.fused_loss(formula) if formula else getattr(library, case.loss)
    more |= {"max_kept": kept} if case.is_linear else {}

    def call(*arguments: Any, **keywords: Any) -> Any:
        *arrays, mask, extra = arguments
        if case.loss == "gaussian_nll_loss":  # whose variance comes after its target
            arrays.append(arrays.pop(1))
        elif case.loss == "masked_mean":
            arrays.pop()
        keywords |= case.keywords(extra, with_option) | more
        if library is not rm and "class_weight" in keywords:
            keywords["weight"] = keywords.pop("class_weight")
        result = function(*arrays, **keywords, **({"mask": mask} if case.needs_mask else {}))
        if case.loss == "token_stats":
            return (0.1 * result.entropy + result.log_prob).mean()
        return getattr(result, "matrix", result)

    return call


def _rawmask(case: Case, data: Data, backend: str, kept: int, with_option: bool = True) -> Run:
    function = objective(rm, case, kept, with_option, backend=backend)

    def loss_only() -> tuple[Any, ...]:
        return (value_of(function(*data.inputs, *data[1:])),)

    def fused() -> tuple[Any, ...]:
        loss = function(*data.inputs, *data[1:], grad=True)
        return loss.value, loss.grad

    def through_tape() -> tuple[Any, ...]:
        tape = rm.Tape()
        variables = [tape.watch(x) for x in data.inputs]
        loss = function(*variables, *data[1:])
        return loss.value, *tape.gradient(loss.sum() if loss.ndim else loss, variables)

    if case.mode == "loss":
        return loss_only
    can_fuse = len(data.inputs) == 1 and case.loss != "token_stats"
    return fused if case.mode == "fused" and can_fuse else through_tape


_pool = ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS)


def _copy(source: np.ndarray) -> np.ndarray:
    """With as many threads as the others have. One thread alone does not reach the limit."""
    if source.nbytes < 2**22:
        return source.copy("K")
    copy = np.empty_like(source)
    parts = (
        np.array_split(x.ravel("K").view(np.uint8), numba.config.NUMBA_NUM_THREADS)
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
