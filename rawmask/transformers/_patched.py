"""The subclass that a patched model becomes. It has no copy of any architecture's `forward`.

While the model's own `forward` runs, its head returns `DeferredLogits`, which turn the model's own
`F.cross_entropy` into a `linear_cross_entropy`.
"""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from rawmask._arrays.errors import warn
from rawmask.transformers._deferred import DeferredHead, DeferredLogits

# `max_kept`; whether the patched `forward` `is_running`; and the last `reason` for saving nothing.
Options = dict[str, Any]


def is_sharded(head: Any) -> bool:
    """By FSDP2, alone or in one unit with other modules."""
    return any(map(_is_fsdps, head._forward_hooks.values()))


def _is_fsdps(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def obstacle(head: Any) -> str | None:
    """Why a head's logits must be built, as far as can be seen without running it."""
    if head is None:
        return "it has no language-model head"
    if type(head).forward is not nn.Linear.forward or (
        type(head.weight) is not nn.Parameter and not is_sharded(head)
    ):
        return f"its head is a {type(head).__name__}, which is adapted, quantised or sharded"
    hooks = [*head._backward_hooks, *head._backward_pre_hooks]
    if "forward" in vars(head) or hooks or not all(map(_is_fsdps, head._forward_hooks.values())):
        return "its head has hooks, which may need the logits"
    return None


def _saves_nothing(options: Options, reason: str) -> None:
    if "reason" not in options:
        warn(f"rawmask: patch saves nothing here, because {reason}.")
    options["reason"] = reason


def notice_bypass(options: Options, backbone: nn.Module, arguments: Any) -> None:
    """A hook on the model without its head."""
    if backbone.training and torch.is_grad_enabled() and not options.get("is_running"):
        _saves_nothing(
            options,
            "the model's own forward is bypassed, as TRL's SFTTrainer does for a head of its own",
        )


class Patched:
    """Goes before the model's class."""

    _rawmask_options: Options | None  # None if it is switched off

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle would look this class up by its name, and find the unpatched one."""
        return _new, (type(self).__bases__[-1],), vars(self)


def _new(base: type) -> Any:
    return object.__new__(patched_class(base))


@functools.cache
def patched_class(base: Any) -> type:
    names = list(inspect.signature(base.forward).parameters)[1:]

    @functools.wraps(base.forward)  # Trainer reads the signature
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        run = functools.partial(base.forward, self, *arguments, **keywords)
        options = getattr(self, "_rawmask_options", None)  # a wrapper may keep this for longer
        if options is None:
            return run()
        options["is_running"] = True
        try:
            given = dict(zip(names, arguments, strict=False)) | keywords
            return _train(self, run, given, options) if self.training else run()
        finally:
            options["is_running"] = False

    own = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base.__name__, (Patched, base), own | {"forward": forward})


def _train(model: Any, run: Any, given: dict[str, Any], options: Options) -> Any:
    if given.get("labels") is None:
        wants_few = isinstance(kept := given.get("logits_to_keep", 0), torch.Tensor) or kept
        if torch.is_grad_enabled() and not wants_few:
            advice = "as Trainer does with label_smoothing_factor or compute_loss_func"
            _saves_nothing(options, f"the model builds its logits if it gets no labels, {advice}")
        return run()
    if reason := obstacle(model.get_output_embeddings()):
        _saves_nothing(options, f"{reason}, so the model builds its logits")
        return run()
    head = DeferredHead(model.get_output_embeddings(), options["max_kept"])
    with head.deferring():
        output = _without_logits(run())
    if head.needed_by:
        use = f"its forward or loss_function calls {head.needed_by} on the head's output"
        _saves_nothing(options, f"{use}, so the model builds its logits")
    elif not head.gave_loss:
        _saves_nothing(options, "its loss is no cross_entropy of its head's output")
    return output


def _without_logits(output: Any) -> Any:
    def resolved(x: Any) -> Any:
        if not isinstance(x, DeferredLogits):
            return x
        return x.tensor("return") if x.head.needed_by or not x.head.gave_loss else None

    if isinstance(output, tuple):
        return tuple(map(resolved, output))
    return type(output)(**{name: resolved(x) for name, x in output.items()})
