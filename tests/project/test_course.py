"""The one-file program, the exercises and the pictures."""

import runpy
import shlex

import numpy as np
import pytest

import rawmask as rm
from tests.project.test_docs import ROOT, needs_the_lab, shell
from tests.project.test_structure import imports

pytestmark = needs_the_lab
SCRIPT = ROOT / "examples/from_scratch.py"
REASONS = {  # the first as given; the others after each of these partial answers
    "mean": ["Divide by", ("mask.size", "mask.sum()", "0 * NaN")],
    "backward": [
        "must select",
        ("2 * error * mask / count", "np.where(mask, 2 * error / count, 0)", "chain rule"),
    ],
    "count": ["value\n", ("pass ", "kept[0] += mask[i] ", "race: ")],
    "race": ["race: ", ("    if (t < half)", "__syncthreads(); if (t < half)", "sums[0] +=")],
    "online": ["value\n", ("sum = sum +", "sum = sum * expf(own - raised) +", "value\n")],
    "peel": ["Misaligned 16-byte access"],
}


@pytest.mark.parametrize("name", REASONS)
def test_an_exercise_fails_as_given_and_passes_as_solved(name, tmp_path):
    path, (reason, *attempts) = f"examples/exercises/{name}.py", REASONS[name]
    code = (ROOT / path).read_text()
    command = code.splitlines()[2]
    for old, new, why in [("", "", reason), *attempts]:
        (tmp_path / "mine.py").write_text(code.replace(old, new))
        result = shell(command.replace(path, shlex.quote(str(tmp_path / "mine.py"))))
        assert result.returncode == 1 and why in result.stdout, result
    result = shell(command.replace(path, f"examples/exercises/solutions/{name}_solved.py"))
    assert result.returncode == 0, result


@pytest.mark.parametrize("in_numba", [False, True])
def test_from_scratch_agrees_with_rawmask(rng, in_numba):
    from rawmask.lab import emulated_gpu

    logits, labels = (50 * rng.normal(size=(300, 45))).astype(np.float32), rng.integers(0, 45, 300)
    logits[::3], labels[::3] = np.nan, -100
    with emulated_gpu() as gpu:
        own = runpy.run_path(str(SCRIPT))
        for y in (labels, np.full(300, -100)):
            x = own["Variable"](gpu.array(logits))
            loss = own["cross_entropy"](x, gpu.array(y), in_numba)
            own["backward"](loss)
            expected = rm.cross_entropy(logits, y, grad=True)
            np.testing.assert_allclose(gpu.numpy(loss.value), expected.value, 1e-5)
            np.testing.assert_allclose(gpu.numpy(x.grad), expected.grad, 1e-4, 1e-9)
        assert gpu.host_reads == 0
        own["train"](in_numba)
        assert gpu.host_reads == 3  # one for each line that it prints


def test_from_scratch_is_an_ordinary_script():
    libraries = {name.split(".")[0] for name in imports(SCRIPT)}
    assert libraries == {"numpy", "cupy", "numba", "math", "collections", "typing"}
    lines = shell("rawmask emulate examples/from_scratch.py").stdout.splitlines()
    assert lines[1:4] == lines[5:] and float(lines[-1].split()[-1]) < 0.1


def looks_alike(first, second):
    """In every tile of 24 pixels. Releases of matplotlib differ in how they smooth edges."""
    from PIL import Image

    a, b = (np.array(Image.open(x).convert("RGB").reduce(24), int) for x in (first, second))
    return a.shape == b.shape and abs(a - b).max() <= 8


def test_the_pictures_are_drawn_from_real_traces(tmp_path):
    pytest.importorskip("matplotlib")
    from docs.tutorial import pictures

    for rung, times, asked in (("thread_per_row", 3, 16), ("vectors", 2, 128)):
        reads, first = pictures.trace(rung)
        assert (reads[0, 1], reads[4].max(), first.sum()) == (times, 0, asked)
    pictures.main(tmp_path)
    drawn, shipped = ({x.name for x in y.glob("*.png")} for y in (tmp_path, ROOT / "docs/tutorial"))
    assert drawn == shipped
    for name in drawn:
        assert looks_alike(tmp_path / name, ROOT / "docs/tutorial" / name), "run `make pictures`"


@pytest.mark.parametrize(
    ("learnt", "lucky", "baseline", "higher_is_better"),
    [(0.03, 0.065, 0.066, False), (0.99, 0.89, 0.88, True), (-0.8, -0.51, -0.5, False)],
)
def test_an_example_fails_if_its_model_learns_only_the_baseline(
    learnt, lucky, baseline, higher_is_better
):
    compare = runpy.run_path(str(ROOT / "examples/common.py"))["compare"]
    compare("score", learnt, baseline, "a constant", higher_is_better)
    for model in (lucky, np.nan):
        with pytest.raises(SystemExit):
            compare("score", model, baseline, "a constant", higher_is_better)
