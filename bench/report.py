"""A run's results as tables, as JSON with its hardware, and as a plot."""

import contextlib
import datetime
import importlib.metadata
import json
import platform
import re
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numba

from bench.cases import Case
from bench.measure import Result

_PACKAGES = (
    r"numpy|numba.*|ml.dtypes|torch|triton|jax|cupy.*|liger.kernel|quack.*|cut.cross.entropy"
)
_COLUMNS = "Case", "rawmask", "Fastest peer", "Times as fast", "Time over copy"


def gpu_is_emulated() -> bool:
    """Is it the one of `tests.real_cupy`, whose times mean nothing?"""
    return "tests.real_cupy" in sys.modules


def environment(on_gpu: bool) -> dict[str, Any]:
    processor = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {
        x.name: x.version
        for x in importlib.metadata.distributions()
        if re.fullmatch(_PACKAGES, x.name or "")
    }
    found = {
        "date": datetime.date.today().isoformat(),
        "cpu": f"{processor} ({numba.core.codegen.ll.get_host_cpu_name()})",
        "threads": numba.config.NUMBA_NUM_THREADS,
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }
    if on_gpu:
        from cupy.cuda import runtime

        name = runtime.getDeviceProperties(runtime.getDevice())["name"]
        found |= {"gpu": name.decode(), "cuda_driver": runtime.driverGetVersion()}
    return found


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def _fastest(result: Result, role: str) -> dict[str, Any] | None:
    rows = [row for row in result["contenders"] if row["role"] == role]
    return min(rows, key=lambda row: row["seconds"], default=None)


def _ratios(result: Result, row: dict[str, Any]) -> list[str]:
    peer, copy = _fastest(result, "peer"), _fastest(result, "copy")
    return [
        f"{peer['seconds'] / row['seconds']:.2f}x" if peer else "",
        f"{row['seconds'] / copy['seconds']:.2f}" if copy else "",
    ]


def markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def details(result: Result) -> str:
    lines = [["", "Median", "Spread", "GB/s", "Against fastest peer", "Time over copy", "Extra MB"]]
    for row in result["contenders"]:
        extra = "" if row["extra_bytes"] is None else f"{row['extra_bytes'] / 1e6:.0f}"
        figures = [
            _duration(row["seconds"]),
            f"{row['spread']:.0%}",
            f"{row['gigabytes_per_second']:.1f}",
        ]
        lines.append([row["name"], *figures, *_ratios(result, row), extra])
    notes = [f"Not timed: {name}. {why}" for name, why in result["left_out"].items()]
    return "\n".join([result["title"], "", markdown(lines), *notes, ""])


def _cells(result: Result) -> list[str]:
    ours = next((x for x in result["contenders"] if x["role"] == "rawmask"), None)
    if ours is None:
        return [result["title"], "", "", "", ""]
    peer = _fastest(result, "peer")
    theirs = f"{_duration(peer['seconds'])} ({peer['name']})" if peer else ""
    return [result["title"], _duration(ours["seconds"]), theirs, *_ratios(result, ours)]


def summary(results: list[Result]) -> str:
    lines = [[*_COLUMNS, "Over plain"]]
    for result in results:
        ours = next((x for x in result["contenders"] if x["role"] == "rawmask"), None)
        plain = _fastest(result, "plain")
        over_plain = f"{ours['seconds'] / plain['seconds']:.2f}" if ours and plain else ""
        lines.append([*_cells(result), over_plain])
    return markdown(lines)


def survey(results: list[Result]) -> str:
    """The worst first. The emulator's counts are of the C++ kernels."""

    def speed(result: Result) -> float:
        ours, peer = _fastest(result, "rawmask"), _fastest(result, "peer")
        return (peer or {"seconds": 0})["seconds"] / ours["seconds"] if ours else 0

    counts = {"bytes_over_floor": "GPU bytes over floor", "coalescing": "GPU coalescing"}
    counts = {key: title for key, title in counts.items() if key in results[0]}
    lines = [[*_COLUMNS, *counts.values()]]
    for result in sorted(results, key=speed):
        lines.append([*_cells(result), *(f"{result[key]:.2f}" for key in counts)])
    return markdown(lines)


def write(path: Path, text: str) -> None:
    """A run that is killed leaves the old file or the new one, whole."""
    draft = path.with_name(f".{path.name}")
    draft.write_text(f"{text}\n", encoding="utf-8")
    draft.replace(path)


def write_json(path: Path, results: list[Result], on_gpu: bool) -> None:
    write(path, json.dumps({**environment(on_gpu), "results": results}, indent=1))


def plot(path: Path, results: list[Result]) -> bool:
    """Time against kept fraction, for each case that was run with several. False if none was."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in (x for x in results if x["contenders"]):
        title = str(Case(**result["case"] | {"kept": 1.0})).replace(", 100% kept", "")
        groups[title].append(result)
    groups = {title: group for title, group in groups.items() if len(group) > 1}
    if not groups or not find_spec("matplotlib"):
        return False
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6 * len(groups), 4.6), layout="constrained")
    colours: dict[str, str] = {}
    (panels,) = figure.subplots(1, len(groups), squeeze=False)
    for axes, (title, group) in zip(panels, groups.items(), strict=True):
        curves = defaultdict(list)
        for result in group:
            for row in result["contenders"]:
                curves[row["name"]].append((100 * result["case"]["kept"], 1000 * row["seconds"]))
        for name, points in curves.items():
            axes.plot(
                *zip(*sorted(points), strict=True),
                ":" if name == "copy" else "o-",
                color=colours.setdefault(name, f"C{len(colours)}"),
                linewidth=3 if name.startswith("rawmask") else 1.3,
                label=name,
            )
        axes.set(title=title, xlabel="kept (%)", ylabel="time (ms)", xlim=(0, 105), ylim=(0, None))
        axes.legend(fontsize=8, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.15))
    figure.savefig(path, dpi=110)
    return True
