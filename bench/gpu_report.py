"""Everything that needs a real GPU, in one offline command. The most valuable results come first.

Each job is a process with a time limit, so a crash or a hang costs only that job. The report is
rewritten while they run, so it holds all that was found whenever the command is stopped.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from bench import report
from bench.cases import GPU_SUITE, HEADLINE, KERNELS, Case
from bench.contenders import PEERS
from bench.measure import Result
from rawmask._arrays.device import working_device
from rawmask._arrays.errors import BackendError

ROOT = Path(__file__).parents[1]
CORES = min(12, os.cpu_count() or 1)
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_POLL_SECONDS = 0.1


class Job(NamedTuple):
    name: str
    command: list[str]  # a benchmark's ends with --out, to which a folder is added


class Step(NamedTuple):
    name: str
    log: str  # with the report and the JSON, six of these make 8 files
    share: float  # of the whole time. What a step leaves goes to the next.
    jobs: list[Job]
    at_once: int = 1  # jobs; only those that time nothing may share the GPU
    job_share: float = 1  # of the whole time, for each job


def steps(has_cupy: bool, is_rehearsal: bool) -> list[Step]:
    backends = ["cupy", "numba-cuda"] if has_cupy else ["cpu"]

    def bench(name: str, case: Case, *flags: str) -> Job:
        case = _shrunk(case) if is_rehearsal else case
        command = [sys.executable, "-m", "bench", *case.flags, "--backend", *backends, *flags]
        return Job(name, [*command, "--out"])

    kernels, suite = list(KERNELS.items()), GPU_SUITE
    pytest = [*PYTEST, "--at-once", *["--hardware"] * has_cupy]
    streams, others = ["tests/arrays/test_streams.py"], ["--ignore=tests/arrays/test_streams.py"]
    parallel = ["-n", str(CORES)] if find_spec("xdist") else []
    rounds, sanitizer = "5", shutil.which("compute-sanitizer")
    peers = {"": [x for x in PEERS if x != "compile"], ", torch.compile": ["compile"]}
    if is_rehearsal:
        kernels, suite, sanitizer, parallel = kernels[:2], suite[:1], None, []
        rounds, peers = "2", {"": ["torch", "cupy", "liger"]}
        streams += ["-k", "pointwise and cupy"]
        others = ["tests/losses/test_reported_faults.py", "-k", "micro-batch"]

    checks = [bench(name, case, "--rounds", "0", "--peers") for name, case in kernels]
    times = [bench(name, case, "--rounds", rounds, "--peers") for name, case in kernels]
    # A cold torch.compile takes longer than all other peers, so beyond the headline it comes last.
    compared = [
        bench(f"{case}{title}", case, "--rounds", rounds, "--peers", *names)
        for cases in (suite[:1], suite[1:])
        for title, names in peers.items()
        for case in cases
    ]
    swept = GPU_SUITE[1] if is_rehearsal else HEADLINE  # whose settings compile nothing
    sweep = [bench(str(swept), swept, "--rounds", rounds, "--sweep", "--peers")] if has_cupy else []
    tests = [
        Job("graphs and streams", [*pytest, *parallel, *streams]),
        Job("the others", [*pytest, *parallel, *others]),
    ]
    sample = "classes_on_an_outer_axis or very_long or backward"
    checked = [*pytest, "tests/losses/test_losses.py", "-k", sample]
    sanitized = [Job("memory", [sanitizer, "--error-exitcode=1", *checked])] if sanitizer else []
    ladder = [Job("the course's kernels", [sys.executable, "-m", "bench.ladder"])]
    return [
        Step("check each kernel", "kernels", 0.16, checks, at_once=CORES),
        Step("time each kernel", "kernels", 0.18, times, job_share=0.04),
        Step("peers", "peers", 0.30, compared, job_share=0.15),
        Step("sweep", "sweep", 0.12, sweep),
        Step("tests", "tests", 0.17, tests),
        Step("ladder", "ladder", 0.04, ladder),
        Step("sanitizer", "sanitizer", 0.03, sanitized),
    ]


def _shrunk(case: Case) -> Case:
    limits = (2**12,) if len(case.shape) == 1 else (8, 1000, 8, 8)
    return replace(case, shape=tuple(map(min, case.shape, limits)))


@dataclass
class Report:
    out: Path
    environment: dict[str, object]
    is_rehearsal: bool
    outcomes: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # by step and job
    results: list[Result] = field(default_factory=list)
    written: str = ""

    def failures(self) -> list[str]:
        logs = (x.read_text("utf-8", "replace") for x in sorted(self.out.glob("*.log")))
        return list(dict.fromkeys(x for log in logs for x in re.findall("^FAILED .*", log, re.M)))

    def save(self) -> None:
        title = "GPU report"
        if self.is_rehearsal:
            title = "Rehearsal without a GPU: no GPU result is in here"
        parts = [f"# {title}", f"```\n{json.dumps(self.environment, indent=1)}\n```"]
        rows = [[*names, *outcome] for names, outcome in self.outcomes.items()]
        parts.append(report.markdown([["Step", "Job", "Outcome", "Seconds"], *rows]))
        if failures := self.failures():
            parts.append("\n".join(["```", *failures, "```"]))
        if not report.gpu_is_emulated():
            parts += [report.details(x) for x in self.results if x["contenders"]]
        if (text := "\n\n".join(parts)) != self.written:
            results = self.environment | {
                "is_rehearsal": self.is_rehearsal,
                "results": self.results,
            }
            report.write(self.out / "results.json", json.dumps(results, indent=1))
            report.write(self.out / "report.md", text)
            self.written = text


class Running:
    def __init__(self, job: Job, log: Path, deadline: float) -> None:
        self.job, self.began, self.deadline = job, time.monotonic(), deadline
        self.folder = tempfile.TemporaryDirectory()
        command = [*job.command, self.folder.name] if job.command[-1] == "--out" else job.command
        with log.open("a") as output:
            print(f"\n$ {' '.join(command)}", file=output, flush=True)
            self.process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def outcome(self) -> str | None:
        if (status := self.process.poll()) is None:
            return "stopped at its time limit" if time.monotonic() > self.deadline else None
        return "passed" if status == 0 else f"failed with status {status}"

    def stop(self) -> list[Result]:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        with self.folder:
            saved = Path(self.folder.name).glob("?pu.json")
            return [x for path in saved for x in json.loads(path.read_text("utf-8"))["results"]]


def run(step: Step, deadline: float, job_seconds: float, found: Report) -> None:
    waiting, running = list(step.jobs), list[Running]()
    if not step.jobs:
        found.outcomes[step.name, ""] = ["not run: it needs a GPU and its tool", ""]
    try:
        while running or (waiting and time.monotonic() < deadline):
            if waiting and len(running) < step.at_once and time.monotonic() < deadline:
                limit, job = min(deadline, time.monotonic() + job_seconds), waiting.pop(0)
                running.append(Running(job, found.out / f"{step.log}.log", limit))
                found.outcomes[step.name, job.name] = ["started, and not finished", ""]
            for each in [x for x in running if x.outcome()]:
                outcome, seconds = each.outcome() or "", time.monotonic() - each.began
                running.remove(each)
                found.results += [x | {"step": step.name} for x in each.stop()]
                found.outcomes[step.name, each.job.name] = [outcome, f"{seconds:.0f}"]
                print(f"{step.name}: {each.job.name}: {outcome}", flush=True)
            found.save()
            time.sleep(_POLL_SECONDS)
    finally:
        for each in running:
            each.stop()
    found.outcomes |= {(step.name, x.name): ["not run: no time was left", ""] for x in waiting}
    found.save()


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu_report", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for the results")
    parser.add_argument("--minutes", type=float, default=8, help="when it stops, at the latest")
    options = parser.parse_args(arguments)
    out, seconds, deadline = options.out.resolve(), 59 * options.minutes, time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped. The report has what was found."))
    has_cupy = True
    try:
        working_device()
    except BackendError as error:
        has_cupy = False
        print(f"Rehearsing on the CPU and the emulator, because {error}")
    if report.gpu_is_emulated():
        print("Rehearsing on an emulated GPU. Its times say nothing about a real one.")
    is_rehearsal = not has_cupy or report.gpu_is_emulated()
    planned = steps(has_cupy, is_rehearsal)
    out.mkdir(parents=True, exist_ok=True)
    for step in planned:
        (out / f"{step.log}.log").unlink(missing_ok=True)  # an earlier run's

    found = Report(out, report.environment(on_gpu=has_cupy), is_rehearsal)
    for step in planned:
        deadline += step.share * seconds
        run(step, deadline, step.job_share * seconds, found)
    print(f"Wrote {out / 'report.md'}")
    has_failed = any(x.startswith("failed") for x, _ in found.outcomes.values())
    are_checked = all(
        found.outcomes[planned[0].name, x.name][0] == "passed" for x in planned[0].jobs
    )
    return int(has_failed or bool(found.failures()) or not are_checked)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
