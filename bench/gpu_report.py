"""Everything that needs a real GPU, in one offline command of under 8 minutes.

Each step runs in a process of its own with a time limit, so a crash or a hang costs only that
step. `report.md` is rewritten after each.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from bench import report
from rawmask._arrays.device import working_device
from rawmask._arrays.errors import BackendError

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 460
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


class Step(NamedTuple):
    name: str  # of its log, too
    command: list[str] | None  # None if its tool is not installed
    seconds: float


def steps(out: Path, has_cupy: bool, rehearsal: bool) -> list[Step]:
    """In order of importance. With the report, the JSON and the plot, that makes 8 files."""
    bench = [sys.executable, "-m", "bench", "--out", str(out)]
    bench += ["--backend", "cupy", "numba-cuda"] * has_cupy
    pytest = [*PYTEST, *["--hardware"] * has_cupy]
    streams = [*pytest, "tests/arrays/test_streams.py"]
    if rehearsal:
        streams += ["-k", "pointwise and cupy"]
        tests = [*pytest, "tests/losses/test_reported_faults.py", "-k", "micro-batch"]
        bench += ["--shape", "64", "500", "--kept", "1", "0.5", "--rounds", "2", "--peers"]
        bench += ["torch", "cupy"] * has_cupy
    else:
        tests = [*pytest, "--ignore=tests/arrays/test_streams.py"]
        tests += ["-n", str(min(12, os.cpu_count() or 1))] if find_spec("xdist") else []
        bench += ["--rounds", "5"]
    sanitizer = shutil.which("compute-sanitizer")
    checked = [
        *PYTEST,
        "--hardware",
        "tests/losses/test_losses.py",
        "-k",
        "classes_on_an_outer_axis or very_long or backward",
    ]
    return [
        Step("graphs-and-streams", streams, 70),
        Step("tests", tests, 170),
        Step("benchmark", bench, 170),
        Step(
            "sanitizer",
            [sanitizer, "--error-exitcode=1", *checked] if sanitizer and not rehearsal else None,
            120,
        ),
        Step("ladder", [sys.executable, "-m", "bench.ladder"], 60),
    ]


def run(step: Step, log: Path, seconds: float) -> str:
    if step.command is None:
        return "not run: its tool is not installed"
    if seconds < 1:
        return "not run: no time was left"
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                step.command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            return f"failed: {error}"
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s; the log has what it reached"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if status == 5 and "pytest" in step.command:
        return "not run: no test applies here"
    return "passed" if status == 0 else f"failed with status {status}"


def write_report(
    out: Path, environment: dict[str, object], outcomes: list[list[str]], rehearsal: bool
) -> None:
    title = "Rehearsal without a GPU: no GPU result is in here" if rehearsal else "GPU report"
    parts = [f"# {title}", f"```\n{json.dumps(environment, indent=1)}\n```"]
    parts.append(report.markdown([["Step", "Outcome", "Seconds"], *outcomes]))
    with contextlib.suppress(OSError, ValueError):
        saved = out / ("gpu.json" if "gpu" in environment else "cpu.json")
        results = json.loads(saved.read_text())["results"]
        parts += () if report.gpu_is_emulated() else map(report.details, results)
    (out / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu_report", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for the results")
    out = parser.parse_args(arguments).out.resolve()
    deadline, has_cupy = time.monotonic() + TOTAL_SECONDS, True
    try:
        working_device()
    except BackendError as error:
        has_cupy = False
        print(f"Rehearsing on the CPU and the emulator, because {error}")
    if report.gpu_is_emulated():
        print("Rehearsing on an emulated GPU. Its times say nothing about a real one.")
    rehearsal = not has_cupy or report.gpu_is_emulated()
    out.mkdir(parents=True, exist_ok=True)
    (out / ("gpu.json" if has_cupy else "cpu.json")).unlink(missing_ok=True)  # an earlier run's

    environment, outcomes = report.environment(on_gpu=has_cupy), []
    for step in steps(out, has_cupy, rehearsal):
        began = time.monotonic()
        print(f"{step.name} ... ", end="", flush=True)
        outcome = run(step, out / f"{step.name}.log", min(step.seconds, deadline - began))
        print(outcome)
        outcomes.append([step.name, outcome, f"{time.monotonic() - began:.0f}"])
        write_report(out, environment, outcomes, rehearsal)
    print(f"Wrote {out / 'report.md'}")
    return int(any(outcome.startswith(("failed", "stopped")) for _, outcome, _ in outcomes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
