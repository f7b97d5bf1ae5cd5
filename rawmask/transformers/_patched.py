"""The subclass that a patched model becomes. It has no copy of any architecture's `forward`.

While the model's own `forward` runs, its head returns `DeferredLogits`, and its `loss_function`
turns those into a `linear_cross_entropy`.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from rawmask._arrays.errors import warn
from rawmask.torch import next_token_labels
from rawmask.torch._conventions import NAN_IF_EMPTY
from rawmask.torch._dispatch import run
from rawmask.transformers._deferred import DeferredLogits


def obstacle(model: Any) -> str | None:
    """Why this model's logits must be built, as far as can be seen without running it."""
    head = model.get_output_embeddings()
    if head is None:
        return "it has no language-model head"
    if type(head).forward is not nn.Linear.forward or type(head.weight) is not nn.Parameter:
        return f"its head is a {type(head).__name__}, which is adapted, quantised or sharded"
    if (
        "forward" in vars(head)
        or head._forward_hooks
        or head._backward_hooks
        or head._backward_pre_hooks
    ):
        return "its head has hooks, which may need the logits"
    if model.loss_function is not ForCausalLMLoss:
        return "its loss_function is not transformers' own for causal models"
    return None


class Patched:
    """Goes before the model's class."""

    _rawmask_options: dict[str, Any] | None  # None if it is switched off

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle would look this class up by its name, and find the unpatched one."""
        return _new, (type(self).__bases__[-1],), vars(self)


def _new(base: type) -> Any:
    return object.__new__(patched_class(base))


@functools.cache
def patched_class(base: Any) -> type:
    signature = inspect.signature(base.forward)

    @functools.wraps(base.forward)  # Trainer reads the signature
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        labels = keywords.get(
            "labels",
            dict(zip(list(signature.parameters)[1:], arguments, strict=False)).get("labels"),
        )
        options = getattr(
            self, "_rawmask_options", None
        )  # a wrapper may keep this method for longer
        if not self.training or labels is None or options is None:
            return base.forward(self, *arguments, **keywords)
        if reason := obstacle(self):
            warn(f"rawmask: this model builds its logits after all, because {reason}.")
            return base.forward(self, *arguments, **keywords)
        head, had_own = self.get_output_embeddings(), hasattr(self, "_loss_function")
        vars(head)["forward"] = functools.partial(DeferredLogits.of, head)
        self._loss_function = functools.partial(_loss, **options)
        try:
            return _without_logits(base.forward(self, *arguments, **keywords))
        finally:
            del vars(head)["forward"], self._loss_function
            if had_own:
                self._loss_function = ForCausalLMLoss

    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base.__name__, (Patched, base), names | {"forward": forward})


def _without_logits(output: Any) -> Any:
    def resolved(x: Any) -> Any:
        return x.computed if isinstance(x, DeferredLogits) else x

    if isinstance(output, tuple):
        return tuple(map(resolved, output))
    return type(output)(**{name: resolved(x) for name, x in output.items()})


def _loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    *,
    max_kept: int | None,
    **keywords: Any,
) -> Tensor:
    """`ForCausalLMLoss`, with its arguments."""
    if (
        not isinstance(logits, DeferredLogits)
        or logits.computed is not None
        or logits.shape[-1] != vocab_size
    ):
        logits = logits.tensor() if isinstance(logits, DeferredLogits) else logits
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **keywords
        )
    if shift_labels is None:
        shift_labels = next_token_labels(labels, ignore_index=ignore_index)
    hidden, head = logits.hidden, logits.head
    target = shift_labels.to(hidden.device).reshape(hidden.shape[:-1])
    if max_kept is None and not hidden.is_cpu:
        max_kept = int((target != ignore_index).sum())  # the one place where the host waits
    if torch.is_tensor(num_items_in_batch):
        num_items_in_batch = num_items_in_batch.to(hidden.device)
    own = {
        "linear_weight": head.weight,
        "linear_bias": head.bias,
        "target": target,
        "ignore_index": ignore_index,
        "reduction": "mean",
        "max_kept": max_kept,
        "logit_scale": logits.inner * (logits.outer or 1),
        "softcap": logits.outer,
    }
    # Not the public function, which would round the loss to the model's dtype.
    return run(
        "linear_cross_entropy", hidden, own, NAN_IF_EMPTY | {"denominator": num_items_in_batch}
    )
