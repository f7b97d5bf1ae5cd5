"""The report needs few packages, and keeps what it found however it ends."""

import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import time
import venv
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import rawmask as rm
from bench import contenders, gpu_report
from bench.cases import KERNELS
from bench.gpu_report import _shrunk
from rawmask._arrays.device import get_device
from tests import backends

ROOT = Path(__file__).parents[2]
# All that a machine with a GPU must have, besides CUDA's tools on its PATH.
PACKAGES = [
    *("numpy", "numba", "numba-cuda[cu13]", "cupy-cuda13x", "click", "ml_dtypes", "safetensors"),
    *("pytest", "pytest-xdist", "hypothesis", "matplotlib", "torch", "triton", "jax"),
]


def with_their_needs(requirements):
    found, waiting = {}, list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        for package in importlib.metadata.distributions(name=wanted.name):
            key = package.name, frozenset(wanted.extras)
            for need in map(Requirement, () if key in found else package.requires or ()):
                extras = ({"extra": x} for x in ("", *wanted.extras))
                waiting += [need] * (not need.marker or any(map(need.marker.evaluate, extras)))
            found[key] = package
    return found.values()


@pytest.fixture
def rehearse(tmp_path):
    """In an environment of links to those packages, without rawmask's own extras."""
    venv.create(environment := tmp_path / "environment", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    for package in with_their_needs(PACKAGES):
        shared = ("nvidia", "cuda")  # folders that many packages fill
        for path in {x if x.parts[0] in shared else Path(x.parts[0]) for x in package.files}:
            if not os.path.lexists(site / path):
                (site / path).parent.mkdir(parents=True, exist_ok=True)
                (site / path).symlink_to(package.locate_file(path))
    for tool in ("cuobjdump", "nvdisasm"):
        (file,) = (x for x in importlib.metadata.files(f"nvidia-cuda-{tool}") if x.name == tool)
        (environment / "bin" / tool).symlink_to(file.locate())
    variables = os.environ | {"PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    def run(*arguments):
        command = [environment / "bin/python", *map(str, arguments)]
        return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)

    assert run("-c", "import pandas").returncode

    def rehearse():
        ended = run("-m", "bench.gpu_report", "--out", out := tmp_path / "out", "--minutes", 60)
        logs = "".join(x.read_text() for x in out.glob("*.log"))
        assert ended.returncode == 0, ended.stdout + ended.stderr + logs
        report = (out / "report.md").read_text("utf-8")
        assert "no GPU result" in report and len(list(out.iterdir())) <= 8
        assert "no time" not in report and "stopped" not in report
        selection = ["--hardware"] * bool(backends.REAL)
        assert run("-m", "pytest", "--collect-only", "-q", *selection).returncode == 0
        return out, report, json.loads((out / "results.json").read_text())["results"]

    return rehearse


@pytest.mark.skipif(bool(backends.REAL) or not backends.EMULATED, reason="this is the rehearsal")
def test_it_rehearses_without_cupy(rehearse):
    out, report, results = rehearse()
    assert report.count("| passed") == 8 and len(results) == 5
    rungs = [line.split("|") for line in (out / "ladder.log").read_text().splitlines()[4:]]
    floors = [float(rung[3]) for rung in rungs]
    assert floors == pytest.approx([5 / 3, 5 / 3, 4 / 3, 4 / 3, 1], abs=0.02)
    assert [rung[4].strip() for rung in rungs[:2]] == ["13%", "100%"]


@pytest.mark.hardware
@pytest.mark.skipif(not backends.REAL_IS_EMULATED, reason="this is the rehearsal on real CuPy")
def test_it_rehearses_on_the_stand_in_driver(rehearse):
    _, report, results = rehearse()
    assert report.count("| passed") == 9 and " ms" not in report
    assert all({"rawmask cupy", "rawmask numba-cuda"} <= set(x["right"]) for x in results[:-1])
    (compared,) = (x for x in results if x["step"] == "peers")
    assert {"PyTorch", "CuPy", "copy"} < {row["name"] for row in compared["contenders"]}
    assert "not installed" in compared["left_out"]["Liger-Kernel"]


def test_the_steps_fit_the_time_and_start_with_every_kernel():
    steps = gpu_report.steps(has_cupy=True, is_rehearsal=False)
    assert sum(x.share for x in steps) == pytest.approx(1) and len({x.log for x in steps}) <= 6
    assert [x.name for x in steps[0].jobs] == [x.name for x in steps[1].jobs] == list(KERNELS)
    named = {"count", *", ".join(KERNELS).split(", ")}
    assert named == {x.stem for x in (ROOT / "cuda").glob("*.cu")}


@pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
@pytest.mark.parametrize("names", KERNELS)
def test_each_case_runs_the_kernels_that_it_is_named_after(names, monkeypatch):
    case, launched = KERNELS[names], []
    # The number of positions decides nothing, as long as it fills a tile.
    case = replace(case, shape=(64, case.shape[1])) if len(case.shape) == 2 else _shrunk(case)
    with backends.opened("cupy@emulator") as backend:
        data = contenders.uploaded(case.data())
        monkeypatch.setattr(get_device(), "launch", lambda x, *_: launched.append(x.name))
        monkeypatch.setattr(backend.emulator.driver, "finish", lambda *_: None)
        monkeypatch.setattr(get_device(), "multiply", lambda *_, **__: None)
        options = {"grad": True} if case.mode == "fused" and not case.is_linear else {}
        contenders.objective(rm, case, 4)(*data.inputs, *data[1:], **options)
    assert set(names.split(", ")) <= set(launched)


FAILING = """
import time
def test_fails(): assert 1 + 1 == 3
def test_hangs(): time.sleep(99)
"""
STEPS = """
import sys
from bench import gpu_report
from bench.gpu_report import Job, Step

def python(name, code):
    return Job(name, [sys.executable, "-c", code])

timed = gpu_report.steps(False, True)[1].jobs[1]
first = [python("crash", "import os; os.abort()"), python("hang", "import time; time.sleep(99)")]
tests = Job("tests", [*gpu_report.PYTEST, "-p", "tests.conftest", "--at-once", sys.argv.pop()])
gpu_report.steps = lambda *_: [
    Step("first", "a", 0.1, first, job_share=0.002),
    Step("second", "b", 0.8, [timed, tests]),
    Step("third", "c", 0.1, [python("never", "")]),
]
gpu_report.main(sys.argv[1:])
"""


def test_a_killed_run_has_saved_its_results_and_named_its_failures(tmp_path):
    (tmp_path / "test_it.py").write_text(FAILING)
    command = [sys.executable, "-c", STEPS, "--out", tmp_path, tmp_path / "test_it.py"]
    report = tmp_path / "report.md"
    with subprocess.Popen(command, cwd=ROOT) as process:
        while process.poll() is None and not (report.exists() and "FAILED" in report.read_text()):
            time.sleep(0.1)
        process.terminate()
    lines = [x.split("|") for x in report.read_text().splitlines() if x.startswith("| ")]
    assert [x[3].split()[0] for x in lines[2:6]] == ["failed", "stopped", "passed", "started,"]
    assert "test_fails" in report.read_text() and "1 + 1" in (tmp_path / "b.log").read_text()
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [x["name"] for x in result["contenders"]] == ["rawmask", "copy"]
