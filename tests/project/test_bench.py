"""The benchmarks run and report what they should. No test looks at a speed."""

import json
from dataclasses import replace

import numpy as np
import pytest

from bench import __main__ as command
from bench import contenders, host_path, measure
from bench.cases import CPU_SUITE, GPU_SUITE, LOSSES, OPTIONS, Case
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


def small(loss, option="", **more):
    shape = (20, 8, 130) if "linear" in loss else (3, 11, 4, 4)
    mode = "loss" if loss == "confusion_matrix" else "fused"
    return Case(loss, shape, 0.5, mode, option=option, **more)


EVERY_CASE = [*map(small, LOSSES), *(small(x[0], option) for option, x in OPTIONS.items())]


@pytest.mark.parametrize(
    "case", [*EVERY_CASE, small("distillation_loss", channels_last=True)], ids=str
)
def test_the_peers_agree_with_rawmask(case):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    result = measure.measure(case, ["cpu"], ["torch", "jax"], 2, OneCall())
    assert {"PyTorch", "JAX"} < {row["name"] for row in result["contenders"]}
    assert not result["left_out"] and command.parse(case.flags)[1] == [case]


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_pytorch_and_array_expressions_agree_with_rawmask(case):
    pytest.importorskip("torch")
    result = measure.measure(case, ["cpu"], ["torch"], 2, OneCall())
    assert {"PyTorch", "rawmask.torch"} <= {row["name"] for row in result["contenders"]}
    assert not result["left_out"]
    if case.loss != "linear_cross_entropy":
        ours = next(contenders.ours(case, case.data(), ["cpu"])).run()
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


@pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
def test_the_survey_lists_the_worst_case_first(tmp_path, capsys, monkeypatch):
    cases = [Case("mse_loss", (2, classes, 4, 4), 0.9) for classes in (3, 4, 5)]

    def with_a_peer(case, *arguments, **options):
        result = measure.measure(case, *arguments, **options)
        ours = next(row for row in result["contenders"] if row["role"] == "rawmask")
        seconds = ours["seconds"] * {3: 2, 4: 0.5, 5: 1}[case.shape[1]]
        result["contenders"].append(ours | {"name": "peer", "role": "peer", "seconds": seconds})
        return result

    monkeypatch.setattr(command, "SURVEY", cases)
    monkeypatch.setattr(command, "measure", with_a_peer)
    command.main(["--survey", "--peers", "--rounds", "2", "--out", str(tmp_path)])
    rows = [
        x.split("|") for x in capsys.readouterr().out.partition("GPU coalescing")[2].split("\n")
    ]
    assert [row[4].strip() for row in rows[2:5]] == ["0.50x", "1.00x", "2.00x"]
    for result in json.loads((tmp_path / "survey.json").read_text())["results"]:
        assert 0.9 < result["bytes_over_floor"] < 1.15 and result["coalescing"] > 0.75


def test_the_host_path_is_measured(capsys):
    host_path.main(repeats=1)
    assert capsys.readouterr().out.count("µs") == 2


def failing_after(calls, run):
    left = iter(range(calls))
    return lambda: (next(left), run())[1]


@pytest.mark.parametrize("role", ["peer", "rawmask"])
def test_a_contender_that_disagrees_or_fails_costs_no_other_its_time(monkeypatch, role):
    def with_others(*arguments, ours=measure.ours):
        right, copy = ours(*arguments)
        yield from (right, copy, contenders.Contender("wrong", role, lambda: (np.float32(99),)))
        for calls in range(4):
            yield contenders.Contender(f"after {calls}", role, failing_after(calls, right.run))

    monkeypatch.setattr(measure, "ours", with_others)
    monkeypatch.setattr(contenders, "find_spec", lambda _: None)
    result = measure.measure(SMALL[2], ["cpu"], ["jax"], 2, OneCall())
    assert [row["name"] for row in result["contenders"]] == ["rawmask", "copy"]
    assert "off by" in result["left_out"]["wrong"] and len(result["left_out"]) == 6
    assert "jax is not installed" in result["left_out"]["JAX"]
    assert len(result["failed"]) == 5 * (role == "rawmask")


@pytest.mark.hardware
def test_no_case_keeps_memory_from_the_next(tmp_path):
    cupy = pytest.importorskip("cupy")
    flags = "--backend cupy --loss mse_loss --shape 300000 --kept 1 --rounds 0 --peers"
    cupy.get_default_memory_pool().free_all_blocks()
    before = (
        cupy.get_default_memory_pool().total_bytes()
        + 2 * cupy.cuda.Device().attributes["L2CacheSize"]
    )
    command.main(["--out", str(tmp_path), *flags.split()])
    assert cupy.get_default_memory_pool().total_bytes() < before + 10**6


def test_the_options_choose_the_cases():
    assert (
        command.parse([])[1] == CPU_SUITE and command.parse(["--backend", "cupy"])[1] == GPU_SUITE
    )
    chosen = command.parse("--loss mse_loss --shape 3 4 --dtype float16 --kept 0.5".split())[1]
    assert chosen == [Case("mse_loss", (3, 4), 0.5, dtype="float16")]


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
