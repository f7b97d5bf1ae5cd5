"""Printing a score: as lines, as a table, or as JSON."""

import json
import math
from collections.abc import Iterable

import click
import numpy as np

from rawmask._arrays.placement import to_host
from rawmask._cli.job import Job
from rawmask._cli.scoring import Score
from rawmask._cli.wording import printable
from rawmask._losses.confusion import Confusion

_BY_CLASS, _OVERALL = ("precision", "recall", "iou", "dice"), ("accuracy", "mean_iou")
_NOTHING_KEPT = "no position is kept. Check the mask and the ignored values."


def warn(message: str) -> None:
    click.echo(f"rawmask: warning: {printable(message)}", err=True)


def is_a_score(score: Score, has_empty: bool) -> bool:
    """`has_empty`: the caller has said what a mean of nothing is."""
    value = score["total"] if score["value"] is None else score["value"]
    return bool(np.isfinite(value).all() and (has_empty or np.any(score["count"])))


def report(job: Job, score: Score, as_json: bool) -> None:
    result, formula = dict(score), job.formula
    kept, correct = int(np.sum(score["count"])), result.pop("correct", None)
    is_plain = not any(job.parameters.get(x.name) for x in formula.parameters)
    if formula.has_perplexity and is_plain and np.any(score["weight"]):
        result["perplexity"] = np.exp(np.divide(score["total"], score["weight"]))
    if correct is not None and kept:
        result["accuracy"] = np.divide(correct, score["count"])

    if not kept:
        warn(_NOTHING_KEPT)
    elif len(unscored := np.argwhere(np.equal(score["weight"], 0))):
        where = f" at index {', '.join(map(_index, unscored[:20]))}" * bool(unscored.size)
        where += ", ..." * (len(unscored) > 20)
        warn(f"nothing is left to score{where}, so there is no mean.")
    if np.isnan(score["total"]).any() and (cause := job.first_nan or job.first_infinity):
        warn(f"the result is NaN. The first kept position that causes it is {cause}.")
    if as_json:
        return _print_json(job, result)
    columns: dict[str, str] = {
        job.loss: "value",
        **{x: x for x in ("perplexity", "entropy", "accuracy") if x in result},
    }
    lines = {}
    if np.ndim(score["total"]):
        _print_table(
            {"index": map(_index, np.ndindex(score["total"].shape))}
            | {title: (f"{x:.7g}" for x in result[key].flat) for title, key in columns.items()}
            | {"kept": (f"{x:,}" for x in score["count"].flat)}
        )
    else:
        for title, key in columns.items():
            lines[title] = (
                f"{score['total']:.7g} in total" if result[key] is None else f"{result[key]:.7g}"
            )
    _print_lines(job, lines, kept)


def report_confusion(job: Job, confusion: Confusion, as_json: bool) -> None:
    names = "matrix", "count", "invalid", *_BY_CLASS, *_OVERALL
    result = {name: to_host(getattr(confusion, name)) for name in names}
    if not result["count"]:
        warn(_NOTHING_KEPT)
    if as_json:
        return _print_json(job, result)
    _print_table(
        {"class": map(str, range(len(result["matrix"])))}
        | {name: (f"{x:.4f}" for x in result[name]) for name in _BY_CLASS}
        | {"kept": (f"{x:,}" for x in result["matrix"].sum(1))}
    )
    _print_lines(job, {name: f"{result[name]:.7g}" for name in _OVERALL}, int(result["count"]))


def _positions(job: Job) -> int:
    return sum(map(math.prod, job.shards.positions))


def _print_json(job: Job, result: Score) -> None:
    result = {"loss": job.loss, **result, "positions": _positions(job), "backend": job.backend}
    click.echo(json.dumps({name: _for_json(x) for name, x in result.items()}))


def _print_lines(job: Job, lines: dict[str, str], kept: int) -> None:
    lines["kept"] = f"{kept:,} of {_positions(job):,} ({kept / max(_positions(job), 1):.1%})"
    lines["backend"] = job.backend
    for name, text in lines.items():
        click.echo(f"{name:{max(map(len, lines))}}  {text}")


def _index(index: Iterable[int]) -> str:
    text = ",".join(map(str, index))
    return f"({text})" if "," in text else text


def _print_table(columns: dict[str, Iterable[str]]) -> None:
    cells = [[title, *column] for title, column in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    for row in zip(*cells, strict=True):
        click.echo("  ".join(map(str.rjust, row, widths)))


def _for_json(value: object) -> object:
    """JSON has no NaN or infinity."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return [_for_json(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
