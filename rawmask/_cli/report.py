"""Printing a score: as lines, as a table, or as JSON."""

import json
import math

import click
import numpy as np

from rawmask._cli.job import Job
from rawmask._cli.scoring import Score
from rawmask._cli.wording import printable


def warn(message: str) -> None:
    click.echo(f"rawmask: warning: {printable(message)}", err=True)


def report(job: Job, score: Score, as_json: bool) -> None:
    positions, formula = sum(map(math.prod, job.shards.positions)), job.formula
    result = {"loss": job.loss, **score, "positions": positions, "backend": job.backend}
    kept, correct = int(np.sum(score["count"])), result.pop("correct", None)
    is_plain = not any(job.parameters.get(x.name) for x in formula.parameters)
    if formula.has_perplexity and is_plain and np.any(score["weight"]):
        result["perplexity"] = np.exp(np.divide(score["total"], score["weight"]))
    if correct is not None and kept:
        result["accuracy"] = np.divide(correct, score["count"])

    if not kept:
        warn("no position is kept. Check the mask and the ignored values.")
    elif (unscored := np.flatnonzero(np.equal(score["weight"], 0))).size:
        where = f" at index {', '.join(map(str, unscored[:20]))}" * bool(np.ndim(score["weight"]))
        where += ", ..." * (unscored.size > 20)
        warn(f"nothing is left to score{where}, so the value means nothing there.")
    if np.isnan(score["total"]).any() and (cause := job.first_nan or job.first_infinity):
        warn(f"the result is NaN. The first kept position that causes it is {cause}.")
    if as_json:
        click.echo(json.dumps({name: _for_json(x) for name, x in result.items()}))
        return
    columns: dict[str, str] = {
        job.loss: "value",
        **{x: x for x in ("perplexity", "entropy", "accuracy") if x in result},
    }
    lines = {}
    if np.ndim(score["total"]):
        cells = [[title, *(f"{x:.7g}" for x in result[key])] for title, key in columns.items()]
        cells = [
            ["index", *map(str, range(len(score["total"])))],
            *cells,
            ["kept", *(f"{x:,}" for x in score["count"])],
        ]
        widths = [max(map(len, column)) for column in cells]
        for row in zip(*cells, strict=True):
            click.echo("  ".join(map(str.rjust, row, widths)))
    else:
        for title, key in columns.items():
            lines[title] = (
                f"{score['total']:.7g} in total" if result[key] is None else f"{result[key]:.7g}"
            )
    lines["kept"] = f"{kept:,} of {positions:,} ({kept / max(positions, 1):.1%})"
    lines["backend"] = job.backend
    for name, text in lines.items():
        click.echo(f"{name:{max(map(len, lines))}}  {text}")


def _for_json(value: object) -> object:
    """JSON has no NaN or infinity."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return [_for_json(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
