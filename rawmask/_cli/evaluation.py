"""`rawmask eval`, from checked flags to the printed result."""

import contextlib
import functools
import inspect
import json
import math
import sys
from typing import Any

import click
import numpy as np

import rawmask as rm
from rawmask._arrays.device import get_device
from rawmask._arrays.dtypes import FLOAT32, arithmetic_dtype
from rawmask._arrays.placement import float_dtype
from rawmask._cli.dataset import Dataset
from rawmask._cli.formats import open_array, split_key
from rawmask._cli.outputs import Output, check_paths
from rawmask._cli.scoring import Score, Scorer
from rawmask._problem.catalogue import CATALOGUE
from rawmask._problem.options import ALL_OPTIONS, check_options
from rawmask._problem.record import PARAMETER_ARRAYS

_STREAMED = ("input", "target", "mask", "sample_weight", *PARAMETER_ARRAYS)
_WHOLE = ("class_weight", "linear_weight", "linear_bias")
_REDUCING = ("reduction", "denominator", "empty", "grad_scale")


def evaluate_files(loss: str, flags: dict[str, Any]) -> None:
    """`flags` holds only those that were given."""
    shift, as_json = flags.pop("shift", False), flags.pop("json", False)
    paths: dict[str, str] = {
        name: flags.pop(name) for name in ("grad", "per_position") if name in flags
    }
    accepted = inspect.signature(getattr(rm, loss)).parameters
    _check_flags(loss, flags, paths, accepted)
    backend = flags.pop("backend", None) or _best_backend()
    reducing = {name: flags.pop(name) for name in _REDUCING if name in flags}
    check_options(reducing | {"grad": "grad" in paths}, ALL_OPTIONS, {})

    with contextlib.ExitStack() as cleanup:
        named = {
            name: x
            for name, x in flags.items()
            if name in _STREAMED + _WHOLE and isinstance(x, str)
        }
        arrays = {name: open_array(argument, cleanup) for name, argument in named.items()}
        check_paths(list(paths.values()), [split_key(argument)[0] for argument in named.values()])
        parameters = {name: x for name, x in flags.items() if name not in arrays}
        for name in arrays.keys() & _WHOLE:
            whole = arrays.pop(name).read()
            parameters[name] = whole if name == "linear_weight" else np.atleast_1d(whole.squeeze())
        axis = flags.get("axis", -1) if {"axis", "linear_weight"} & accepted.keys() else None
        try:
            dataset = Dataset(arrays, axis, "ignore_index" in accepted, shift)
        except rm.ShapeError as error:
            raise rm.ShapeError(f"{', '.join(x.label for x in arrays.values())}: {error}") from None

        scorer = Scorer(loss, dataset, parameters, backend, **reducing)
        outputs = _open_outputs(paths, dataset, cleanup)
        steps, hidden = len(scorer.blocks), not sys.stderr.isatty()
        with click.progressbar(length=steps, file=sys.stderr, hidden=hidden) as bar:
            advance = functools.partial(bar.update, 1)
            score = scorer.run(outputs.get("grad"), outputs.get("per_position"), advance)
        for output in outputs.values():
            output.complete()
        for output in outputs.values():
            output.publish()
    _report(scorer, score, as_json)


def _check_flags(loss: str, flags: dict[str, Any], paths: dict[str, str], accepted: Any) -> None:
    def spelled(name: str) -> str:
        return "TARGET" if name == "target" else f"--{name.replace('_', '-')}"

    for name in flags.keys() - accepted.keys() - ALL_OPTIONS:
        raise ValueError(f"{loss} takes no {spelled(name)}.")
    for name in ("target", "linear_weight"):
        if name in accepted and name not in flags:
            raise ValueError(f"{loss} needs {spelled(name)}.")
    if flags.get("reduction") == "none" and not paths:
        raise ValueError("--reduction none needs --per-position FILE.npy for its values.")
    if "grad_scale" in flags and "grad" not in paths:
        raise ValueError("--grad-scale needs --grad FILE.npy.")


def _best_backend() -> str:
    try:
        get_device()
    except rm.BackendError:
        return "cpu"
    return "cupy"


def _open_outputs(
    paths: dict[str, str], dataset: Dataset, cleanup: contextlib.ExitStack
) -> dict[str, Output]:
    input = dataset.arrays["input"]
    dtype = float_dtype(input, input.label)
    layouts = {
        "grad": (input.shape, FLOAT32 if dtype.name == "bfloat16" else dtype),  # .npy has none
        "per_position": (dataset.positions, arithmetic_dtype(dtype)),
    }
    return {name: Output(path, *layouts[name], cleanup) for name, path in paths.items()}


def _report(scorer: Scorer, score: Score, as_json: bool) -> None:
    positions = math.prod(scorer.dataset.positions)
    result = {
        "loss": scorer.loss,
        **vars(score),
        "positions": positions,
        "backend": scorer.backend,
    }
    formula = CATALOGUE[scorer.loss]
    is_plain = not any(scorer.parameters.get(x.name) for x in formula.parameters)
    if formula.has_perplexity and is_plain and score.weight:
        with np.errstate(over="ignore"):
            result["perplexity"] = float(np.exp(score.total / score.weight))
    if not score.count:
        click.echo(
            "rawmask: warning: no position is kept. Check the mask and the ignored values.",
            err=True,
        )
    if as_json:  # which has no NaN or infinity
        unwritable = [k for k, x in result.items() if isinstance(x, float) and not math.isfinite(x)]
        click.echo(json.dumps(result | dict.fromkeys(unwritable)))
        return
    lines = {
        scorer.loss: f"{score.total:.7g} in total" if score.value is None else f"{score.value:.7g}",
        "perplexity": f"{result['perplexity']:.7g}" if "perplexity" in result else None,
        "kept": f"{score.count:,} of {positions:,} ({score.count / max(positions, 1):.1%})",
        "backend": scorer.backend,
    }
    for name, text in lines.items():
        if text:
            click.echo(f"{name:{max(map(len, lines))}}  {text}")
