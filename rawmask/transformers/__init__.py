"""One line that makes a transformers language model train without building its logits."""

import functools
from typing import Any, TypeVar

import torch

from rawmask._arrays.errors import integer
from rawmask.transformers._patched import (
    Options,
    Patched,
    is_sharded,
    notice_bypass,
    obstacle,
    patched_class,
)

__all__ = ["patch"]

Model = TypeVar("Model")


def patch(model: Model, enabled: bool = True, *, max_kept: int | None = None) -> Model:
    """Make a language model compute its training loss with `linear_cross_entropy`.

    The model may be causal, masked or an encoder-decoder. Patch it before it is wrapped or sharded.
    In training mode with labels it then returns `logits=None`; otherwise it behaves as before.
    `enabled=False` undoes this. A model that cannot be served raises `ValueError`, unchanged.

    On a GPU each step reads one number, the count of labels, so that the other rows are skipped.
    `max_kept`, an upper bound on that count in any batch, avoids the wait.
    """
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT
    if not enabled:
        _restore(inner)
        return model
    head = inner.get_output_embeddings() if hasattr(inner, "get_output_embeddings") else None
    is_wrapped = hasattr(getattr(inner, "module", None), "get_output_embeddings")
    is_split = head is not None and (
        is_sharded(head) or hasattr(getattr(head, "weight", None), "device_mesh")
    )
    if (
        is_wrapped
        or is_split
        or ("_original_forward" in vars(inner) and not isinstance(inner, Patched))
    ):
        raise ValueError(
            f"patch: this {type(model).__name__} is already wrapped or sharded. Patch it first, "
            "before accelerator.prepare, fully_shard or DistributedDataParallel."
        )
    if not hasattr(inner, "get_output_embeddings"):
        raise ValueError(f"patch: got a {type(model).__name__}; expected a transformers model.")
    if max_kept is not None and integer("max_kept", max_kept) < 0:
        raise ValueError(f"patch: max_kept is {max_kept}; expected 0 or more.")

    before = vars(inner).get("_rawmask_options")
    if not isinstance(inner, Patched):
        _set_class(inner, patched_class(inner.__class__))
    _set_options(inner, None)
    try:
        if reason := obstacle(head) or _disagreement(inner):
            raise ValueError(f"patch: cannot serve this {type(inner).__name__}, because {reason}.")
    except BaseException:
        _set_options(inner, before)
        if before is None:
            _restore(inner)
        raise
    _set_options(inner, {"max_kept": max_kept})
    return model


def _set_options(model: Any, options: Options | None) -> None:
    model._rawmask_options, backbone = options, getattr(model, "base_model", model)
    for key, hook in list(backbone._forward_pre_hooks.items()):
        if getattr(hook, "func", None) is notice_bypass:
            del backbone._forward_pre_hooks[key]
    if options is not None and backbone is not model:
        backbone.register_forward_pre_hook(functools.partial(notice_bypass, options))


def _set_class(model: Any, new: type) -> None:
    """accelerate's hooks for a `device_map` hold on to the bound `forward`."""
    held = getattr(vars(model).get("_old_forward"), "__func__", None) is type(model).forward
    model.__class__ = new
    if held:
        model._old_forward = new.forward.__get__(model)  # type: ignore[attr-defined]


def _restore(model: Any) -> None:
    if isinstance(model, Patched):
        _set_options(model, None)
    if type(model).__bases__[0] is Patched:  # unless FSDP, for one, has subclassed it again
        _set_class(model, type(model).__bases__[1])
        del model._rawmask_options


def _disagreement(model: Any) -> str | None:
    """Compare the two ways on a few tokens. No part trains, so nothing in the model changes."""
    modes = {module: module.training for module in model.modules()}
    embedding, weight = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    tokens = (torch.arange(3, 11, device=embedding.device) % min(len(embedding), len(weight)))[None]
    inputs, outputs = {"input_ids": tokens}, []
    trial: Options = {"max_kept": None, "reason": None}  # with a reason, it does not warn
    try:
        if getattr(model, "main_input_name", None) == "input_features":  # Whisper's spectrogram
            shape = 1, model.config.num_mel_bins, 2 * model.config.max_source_positions
            inputs = {"input_features": embedding.new_zeros(shape)}
        for module in modes:
            module.training = module is model
        for options in (None, trial):
            model._rawmask_options = options
            with torch.no_grad(), torch.random.fork_rng([weight.device] * weight.is_cuda):
                outputs.append(model(**inputs, labels=tokens, return_dict=True))
        own, ours = (float(x["loss"]) for x in outputs)
    except Exception as error:
        return f"it gives no loss for {next(iter(inputs))} and labels alone ({error!r})"
    finally:
        for module, mode in modes.items():
            module.training = mode
    if trial["reason"]:
        return trial["reason"]
    is_coarse = weight.element_size() < 4 or torch.is_autocast_enabled(weight.device.type)
    if not abs(ours - own) <= (2e-2 if is_coarse else 1e-3) * max(abs(own), 1):
        return (
            f"its own loss on a few tokens is {own:.6g}, but linear_cross_entropy gives {ours:.6g}"
        )
    return None
