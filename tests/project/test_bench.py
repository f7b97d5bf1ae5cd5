"""The benchmarks run and report what they should. No test looks at a speed."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from bench import __main__ as command
from bench import contenders, gpu_report, host_path, measure
from bench.cases import CPU_SUITE, GPU_SUITE, Case
from tests import backends

SMALL = [
    Case("cross_entropy", (20, 130), 0.5),
    Case("cross_entropy", (2, 5, 4, 4), 0.9, "tape"),
    Case("mse_loss", (300,), 0.5, "loss"),
    Case("binary_cross_entropy_with_logits", (300,), 0.5),
    Case("linear_cross_entropy", (20, 8, 130), 0.5),
]


class OneCall:
    def seconds(self, run, calls):
        run()
        return 1.0

    def peak_bytes(self, run):
        return None


@pytest.mark.parametrize(
    "case",
    [
        Case("cross_entropy", (20, 130), 0.5, option="softcap"),
        Case("token_stats", (20, 130), 0.5),
        Case("distillation_loss", (20, 130), 0.5),
        Case("dice_loss", (2, 5, 4, 4), 0.9),
        Case("mse_loss", (2, 5, 4), 0.9, option="by_axis"),
        Case("gaussian_nll_loss", (300,), 0.5),
    ],
    ids=str,
)
def test_the_peers_written_by_hand_agree_with_rawmask(case):
    pytest.importorskip("torch")
    result = measure.measure(case, ["cpu"], ["torch"], 2, OneCall())
    assert "PyTorch" in {row["name"] for row in result["contenders"]} and not result["left_out"]


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_pytorch_and_array_expressions_agree_with_rawmask(case):
    pytest.importorskip("torch")
    result = measure.measure(case, ["cpu"], ["torch"], 2, OneCall())
    assert {"PyTorch", "rawmask.torch"} <= {row["name"] for row in result["contenders"]}
    assert not result["left_out"]
    if case.loss != "linear_cross_entropy":
        ours = next(contenders.everyone(case, case.data(), ["cpu"], [])).run()
        for actual, expected in zip(
            contenders.array_expressions(np, case, case.data()), ours, strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
@pytest.mark.parametrize("case", [*SMALL, replace(SMALL[0], dtype="bfloat16")], ids=str)
def test_the_gpu_contenders_under_the_emulator(case):
    with backends.opened("cupy@emulator"):
        result = measure.measure(case, ["cupy", "numba-cuda"], ["cupy"], 2, OneCall())
    assert len(result["contenders"]) == (2 if case.loss == "linear_cross_entropy" else 4)


@pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
def test_a_sweep_replays_a_graph_for_each_setting():
    with backends.opened("cupy@emulator") as backend:
        case = Case("mse_loss", (5000,), 0.5)
        result = measure.measure(case, ["cupy"], [], 2, OneCall(), sweep=True)
        threads = {grid.threads for grid in backend.emulator.grids}
    names = [row["name"] for row in result["contenders"]]
    assert len(names) == 8 and "pointwise: threads=512" in names and not result["left_out"]
    assert threads == {128, 256, 512, 1024} and "graph replay" in result["title"]


def test_the_host_path_is_measured(capsys):
    host_path.main(repeats=1)
    assert capsys.readouterr().out.count("µs") == 2


def test_a_peer_that_disagrees_is_not_timed(monkeypatch):
    real = measure.everyone
    wrong = contenders.Contender("wrong", "peer", lambda: (np.float32(99),))
    monkeypatch.setattr(measure, "everyone", lambda *arguments: [*real(*arguments), wrong])
    result = measure.measure(SMALL[2], ["cpu"], [], 2, OneCall())
    assert len(result["contenders"]) == 2 and "off by" in result["left_out"]["wrong"]


def test_the_options_choose_the_cases():
    assert (
        command.parse([])[1] == CPU_SUITE and command.parse(["--backend", "cupy"])[1] == GPU_SUITE
    )
    chosen = command.parse("--loss mse_loss --shape 3 4 --dtype float16 --kept 0.5".split())[1]
    assert chosen == [Case("mse_loss", (3, 4), 0.5, dtype="float16")]


@pytest.mark.skipif(bool(backends.REAL) or not backends.EMULATED, reason="this is the rehearsal")
def test_the_gpu_report_rehearses(tmp_path):
    assert gpu_report.main(["--out", str(tmp_path)]) == 0
    report = (tmp_path / "report.md").read_text("utf-8")
    assert "no GPU result" in report and report.count("| passed") == 4
    assert len(list(tmp_path.iterdir())) <= 8
    assert len(json.loads((tmp_path / "cpu.json").read_text())["results"]) == 2
    rungs = [line.split("|") for line in (tmp_path / "ladder.log").read_text().splitlines()[2:]]
    assert [float(rung[3]) for rung in rungs] == pytest.approx(
        [5 / 3, 5 / 3, 4 / 3, 4 / 3, 1], abs=0.02
    )
    assert [rung[4].strip() for rung in rungs[:2]] == ["13%", "100%"]


@pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
def test_the_ladder_refuses_a_rung_that_multiplies_by_its_mask():
    from bench.ladder import __main__ as ladder

    rung = ladder.program("thread_per_row")
    with pytest.raises(SystemExit, match="masking fault"):
        ladder.checked(rung._replace(code=rung.code.replace("g[j] = 0;", "g[j] = 0 * x[j];")))


@pytest.mark.hardware
def test_a_users_kernel_enters_the_benchmark(tmp_path):
    kernel = "examples/kernels/raw_cross_entropy.py:cross_entropy"
    flags = "--shape 8 200 --kept 0.5 --rounds 2 --peers cupy"
    command.main(["--kernel", kernel, "--out", str(tmp_path), *flags.split()])
    (result,) = json.loads((tmp_path / "gpu.json").read_text())["results"]
    assert "cross_entropy" in {row["name"] for row in result["contenders"]}


@pytest.mark.hardware
@pytest.mark.skipif(not backends.REAL_IS_EMULATED, reason="this is the rehearsal on real CuPy")
def test_the_gpu_report_rehearses_on_the_stand_in_driver(tmp_path):
    assert gpu_report.main(["--out", str(tmp_path)]) == 0
    report = (tmp_path / "report.md").read_text("utf-8")
    assert "no GPU result" in report and report.count("| passed") == 4 and " ms" not in report
    for result in json.loads((tmp_path / "gpu.json").read_text())["results"]:
        assert {"PyTorch", "CuPy"} < {row["name"] for row in result["contenders"]}


def test_the_gpu_report_carries_on_past_a_failure(tmp_path, monkeypatch):
    codes = {
        "crash": "import os; os.abort()",
        "hang": "import time; time.sleep(99)",
        "fine": "pass",
    }
    steps = [
        gpu_report.Step(name, [sys.executable, "-c", code], 2 if name == "hang" else 60)
        for name, code in codes.items()
    ]
    assert len(gpu_report.steps(tmp_path, has_cupy=True, rehearsal=False)) == 5
    monkeypatch.setattr(gpu_report, "steps", lambda *_: steps)
    assert gpu_report.main(["--out", str(tmp_path)]) == 1
    lines = (tmp_path / "report.md").read_text().splitlines()[-3:]
    assert [line.split("|")[2].split()[0] for line in lines] == ["failed", "stopped", "passed"]
