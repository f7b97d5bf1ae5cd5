"""`rawmask eval`: shards, tables, language models, and what goes wrong around them."""

import json
import os
import re
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rawmask as rm
from rawmask._cli import dataset
from tests.cli.test_command import (  # noqa: F401 (two are fixtures)
    COMMAND,
    ENVIRONMENT,
    as_flags,
    check,
    clean,
    error_of,
    run,
    save,
    score,
    small_blocks_in_an_empty_folder,
)
from tests.losses.test_dice import TVERSKY, sample
from tests.reference import LABELLED, compute
from tests.table import CROSS_ENTROPY, DISTILLATION, LOSSES, spoiled


def assert_like_the_library(name, arguments, options, flags=None):
    expected = getattr(rm, name)(*arguments, **options, grad=True)
    result = score(*flags or as_flags(name, arguments, options), "--grad", "g.npy")
    for field in ("value", "total", "weight", "count"):
        np.testing.assert_allclose(result[field], getattr(expected, field), 2e-5, 1e-6)
    size = abs(expected.grad).max(initial=0)
    np.testing.assert_allclose(np.load("g.npy"), expected.grad, atol=1e-5 * size)
    return result


@pytest.mark.parametrize("seed", range(60))
def test_random_calls_give_the_librarys_result(seed):
    """Any loss, options, shape and way of saving, cut into any shards."""
    rng = np.random.default_rng(seed)
    positions = tuple(rng.choice([2, 3, 7, 23], rng.integers(2, 4)))
    axis, options = (
        int(rng.choice([1, -1])),
        {"reduction": rng.choice(["mean", "sequence_mean", "sum"])},
    )
    if seed % 4 == 0:
        name = rng.choice(["dice_loss", "sigmoid_dice_loss"])
        *arguments, _ = sample(rng, name, positions, axis=axis)
        positions, options = (
            arguments[1].shape,
            {"axis": axis, "reduction": options["reduction"].replace("sum", "mean")},
        )
        options |= TVERSKY | {"include_background": bool(seed % 8)}
    else:
        row = LOSSES[rng.integers(len(LOSSES))]
        name, (arguments, own) = row.name, row.sample(rng, positions, axis=axis)
        options |= own
        if options["reduction"] != "sequence_mean" and rng.random() < 0.5:
            options["by_axis"] = int(rng.integers(-2, 2))
        if options["reduction"] != "sum" and rng.random() < 0.3:
            options["denominator"] = 7.0
        if name in LABELLED:
            options["class_weight"] = rng.random(7)
        if "var" in options:
            options["var"] = rng.random(positions) + 0.1
    options["mask"] = rng.random(positions) < 0.7
    if rng.random() < 0.5:
        options["sample_weight"] = rng.random((1, *positions[1:]))
    arguments = spoiled(arguments, options["mask"], axis)

    flags, cuts = (
        as_flags(name, arguments, options),
        np.sort(rng.integers(0, positions[0], rng.integers(3))),
    )
    for index, path in enumerate(flags):
        if path in ("0.npy", "1.npy", "mask.npy", "var.npy"):
            for number, shard in zip((9, 10, 100), np.split(np.load(path), cuts), strict=False):
                write = [np.savez, np.savez_compressed][rng.integers(2)]
                write(
                    f"{path}-{number}.npz", a=np.asarray(shard, order=rng.choice(["C", "F"])), b=0
                )
            flags[index] = f"{path}-*.npz:a"
    assert_like_the_library(name, arguments, options, flags)


def test_shards_of_different_lengths(rng):
    parts = [CROSS_ENTROPY.sample(rng, shape)[0] for shape in ((3, 2), (2, 40))]
    for number, (x, y) in enumerate(parts):
        save(f"x{number}.npy", x), save(f"y{number}.npy", y)
    for reduction in ("mean", "sequence_mean"):
        expected = rm.merge(rm.cross_entropy(*x, reduction=reduction) for x in parts)
        assert score("cross_entropy", "x*.npy", "y*.npy", "--reduction", reduction)[
            "value"
        ] == pytest.approx(float(expected))
    assert "differ only in their first axis" in error_of("cross_entropy", "x*", "y*", "--grad", "g")
    assert "x1.npy, y1.npy: input" in error_of(
        "cross_entropy", "x*", save("y1.npy", y[:1]) and "y*"
    )


def test_accuracy_and_the_table(rng):
    (x, y), _ = CROSS_ENTROPY.sample(rng, (30, 3))
    weights = rng.choice([0, 2.0], (30, 3))
    correct = (x.argmax(-1) == y) & (weights > 0)
    for name, target in (("cross_entropy", y), ("dice_loss", y), ("kl_divergence", np.eye(7)[y])):
        result = score(*as_flags(name, (x, target), {"sample_weight": weights}))
        assert result["accuracy"] == pytest.approx(correct.sum() / (weights > 0).sum())
    lines = run(
        *as_flags("cross_entropy", (x, y), {"sample_weight": weights, "by_axis": 1})
    ).stdout.splitlines()
    assert lines[0].split() == ["index", "cross_entropy", "perplexity", "accuracy", "kept"]
    table = np.array([line.split() for line in lines[1:4]], float)
    np.testing.assert_allclose(table[:, 3], correct.sum(0) / (weights > 0).sum(0), 1e-6)


def test_the_attention_mask_checks_both_steps(rng):
    (x, tokens), _ = CROSS_ENTROPY.sample(rng, (1, 5))
    files, mask = as_flags("cross_entropy", (x, tokens), {}), np.array([[0, 0, 1, 1, 1]])
    assert score(*files, "--shift", "--mask", save("m.npy", mask))["count"] == 3
    result = score(*files, "--shift", "--attention-mask", "m.npy", "--grad", "g.npy")
    expected = rm.cross_entropy(x, rm.next_token_labels(tokens, mask), grad=True)
    assert (result["count"], result["value"]) == (2, pytest.approx(float(expected)))
    np.testing.assert_allclose(np.load("g.npy"), expected.grad, 1e-6)
    assert (
        score(
            *files,
            "--shift",
            "--attention-mask",
            "m.npy",
            "--mask",
            save("c.npy", np.arange(5)[None] < 4),
        )["count"]
        == 1
    )


def test_logit_options_and_teachers(rng):
    (x, teacher), options = DISTILLATION.sample(rng, (9, 5))
    options |= {"softcap": 3.0, "teacher_logit_scale": 0.5}
    for allowed in (np.arange(7) > 1, (rng.random((9, 1, 7)) < 0.5) | (np.arange(7) == 3)):
        check("distillation_loss", (x, teacher), options | {"class_mask": allowed})
    shifted = score(*as_flags("distillation_loss", (x, teacher), {}), "--shift")
    assert shifted["value"] == pytest.approx(
        float(rm.distillation_loss(x[:, :-1], teacher[:, :-1]))
    )
    weights = {
        "linear_weight": rng.normal(size=(11, 7)),
        "teacher_weight": rng.normal(size=(11, 3)),
    }
    result = score(*as_flags("linear_distillation_loss", (x, teacher[..., :3]), weights))
    logits = x @ weights["linear_weight"].T, teacher[..., :3] @ weights["teacher_weight"].T
    assert result["value"] == pytest.approx(compute("distillation_loss", *logits).value)


@pytest.mark.parametrize("name", ["token_stats", "linear_token_stats"])
def test_token_stats(place, rng, name):
    (x, y), _ = CROSS_ENTROPY.sample(rng, (9, 5))
    options = {"mask": rng.random((9, 5)) < 0.7}
    expected = rm.token_stats(x, y, **options)
    options |= {"linear_weight": np.eye(7, dtype=np.float32)} if "linear" in name else {}
    result = score(
        *as_flags(name, (x, y), options), "--per-position", "p.npy", "--backend", place.name
    )
    for field, values in expected._asdict().items():
        np.testing.assert_allclose(np.load("p.npy")[field], getattr(values, "value", values), 1e-5)
    means = [getattr(x, "value", x).sum() / expected.kept.sum() for x in expected[:3]]
    assert [result[x] for x in ("value", "entropy", "accuracy")] == pytest.approx(means, 1e-5)


def test_tables_on_a_gpu(gpu, rng):
    x, y, mask = sample(rng, "dice_loss", (3, 4, 50))
    assert_like_the_library("dice_loss", (x, y), {"axis": 1, "mask": mask})
    assert_like_the_library("mse_loss", (x, x * x), {"by_axis": 1})


@pytest.mark.parametrize("name", ["mse_loss", "cross_entropy", "dice_loss"])
def test_the_cause_of_a_nan_is_named(name):
    x, mask = (
        np.zeros((50, 4, 3), np.float32),
        np.ones((50, 4, 1) if name == "mse_loss" else (50, 4), bool),
    )
    x[[2, 31, 40], 1, 2], mask[2] = np.nan, False
    result = run(*as_flags(name, (x, x * 0 if name == "mse_loss" else mask * 0), {"mask": mask}))
    assert result.exit_code == 1 and re.search(r"NaN.* \[31, 1(, 2)?\] of 0.npy", result.stderr)
    assert ("--ignore-value nan" in result.stderr) == (name == "mse_loss")


def test_a_spare_axis_is_not_the_one_that_shifts():
    x, y = np.arange(6.0).reshape(2, 3), np.arange(6.0).reshape(2, 3) ** 2
    for a, b in ((x, y), (x[0], y[0])):
        expected = float(rm.l1_loss(a[..., :-1], b[..., 1:]))
        for pair in ((a[..., None], b), (a, b[..., None])):
            assert score(*as_flags("l1_loss", pair, {}), "--shift")["value"] == expected
    logits, labels = np.eye(3)[:, None], np.array([2, 0, 1])
    result = score(*as_flags("cross_entropy", (logits, labels), {}), "--shift")
    assert (result["count"], result["accuracy"]) == (2, 1)


def test_damage_is_found_where_no_block_reads(rng):
    (x, y), _ = CROSS_ENTROPY.sample(rng, (1, 3), classes=5000)
    np.savez("run.npz", x=x, y=y)
    damaged = bytearray(Path("run.npz").read_bytes())
    damaged[1000] ^= 1
    Path("run.npz").write_bytes(damaged)
    assert "CRC" in error_of(
        "cross_entropy", "run.npz:x", "run.npz:y", "--shift", "--grad", "g.npy"
    )
    assert os.listdir() == ["run.npz"]


def test_a_pytorch_file_is_read_whole():
    torch = pytest.importorskip("torch")
    torch.save(torch.ones(5000), "x.pt")
    Path("x.pt").write_bytes(Path("x.pt").read_bytes().replace(b"\x80?", b"\x80@", 1))
    assert "CRC" in error_of("masked_mean", "x.pt")
    for is_archive in (False, True):
        with open("y.pt", "wb") as file:
            for _ in range(2):
                torch.save(torch.ones(3), file, _use_new_zipfile_serialization=is_archive)
        assert "several" in error_of("masked_mean", "y.pt")


@pytest.mark.parametrize(
    ("block", "order", "passes"), [(2**17, "C", 1.2), (2**14, "C", 2.5), (2**17, "F", 3.5)]
)
def test_an_archive_is_read_about_once(monkeypatch, block, order, passes):
    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    monkeypatch.setattr(dataset, "BLOCK_ELEMENTS", block)
    monkeypatch.setattr("rawmask._cli.stored.WINDOW", 2**24)
    samples = 8 if order == "C" else 2
    np.savez(
        "a.npz",
        x=np.zeros((samples, 21, 128, 128), "f4", order),
        y=np.zeros((samples, 128, 128), "u1"),
    )
    arguments = "cross_entropy", "a.npz:x", "a.npz:y", "--axis", 1
    score(*arguments)  # which loads the compiled loops
    before = bytes_read()
    score(*arguments)
    assert bytes_read() - before < passes * os.path.getsize("a.npz")


def sparse(path, shape):
    np.lib.format.open_memmap(path, "w+", np.float32, shape)
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: ("x.npy", "y.npy", "--class-weight", sparse("w.npy", (2**30,))),
            r"w.npy: class_weight has shape",
        ),
        (lambda: (sparse("w.npy", (40, 2**30)), "y.npy"), "at most 268,435,456"),
        (lambda: (sparse("w.npy", (40, 2**28)), "y.npy", "--grad", "g.npy"), "out of memory"),
        (lambda: ("x.npy", "y.npy"), "No space left"),
    ],
)
def test_a_failure_of_the_machine_is_one_line(clean, make, message):  # noqa: F811
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))

    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [*COMMAND, "cross_entropy", *make()],
            env=ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "1"},
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=limit,
        )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and message in result.stderr
    assert not list(Path().glob(".rawmask*"))


def test_a_replaced_output_keeps_its_mode(clean):  # noqa: F811
    Path("g.npy").touch(0o600)
    score("cross_entropy", "x.npy", "y.npy", "--grad", "g.npy")
    assert Path("g.npy").stat().st_mode & 0o777 == 0o600 and np.load("g.npy").any()


def test_paths_are_printed_as_they_are():
    os.mkdir("axis=1")
    files = save("axis=1/x.npy", np.zeros((300, 2))), "axis=1/y.npy"
    for labels in (np.full(300, 2), np.ones(3, int)):
        assert "axis=1/y.npy: " in error_of("cross_entropy", files[0], save(files[1], labels))


def test_without_a_score_the_status_is_1():
    np.save("x.npy", np.ones((2, 2))), np.save("nan.npy", np.full((2, 2), np.nan))
    np.save("inf.npy", np.full((2, 2), np.inf)), np.save("none.npy", np.full(2, -100))
    np.save("half.npy", [[0, np.nan], [0, np.nan]])
    for arguments, key, value in (
        ("mse_loss x.npy nan.npy --ignore-value nan", "value", None),
        ("mse_loss x.npy nan.npy --ignore-value nan --reduction sum", "value", 0),
        ("mse_loss x.npy half.npy --ignore-value nan --by-axis 1", "value", [1, None]),
        ("mse_loss x.npy nan.npy", "value", None),
        ("mse_loss x.npy inf.npy", "value", None),
        ("token_stats x.npy none.npy", "value", None),
        ("dice_loss x.npy none.npy", "value", None),
        ("confusion_matrix x.npy none.npy", "accuracy", None),
    ):
        result = run(*arguments.split(), "--json")
        assert (result.exit_code, json.loads(result.stdout)[key]) == (1, value), arguments
    assert score(*"mse_loss x.npy nan.npy --ignore-value nan --empty 3".split())["value"] == 3


def test_a_pos_weight_goes_where_the_function_applies_it():
    x, weights = np.array([[1.0, -2], [3, 4]]), np.array([[1.0], [5]])
    np.save("x.npy", x), np.save("y.npy", x > 0), np.save("w.npy", weights)
    found = score("binary_cross_entropy_with_logits", "x.npy", "y.npy", "--pos-weight", "w.npy")
    expected = rm.binary_cross_entropy_with_logits(x, x > 0, pos_weight=weights)
    assert found["value"] == pytest.approx(float(expected))


def test_predictions_that_were_saved_as_whole_floats():
    (
        np.save("p.npy", [0.0, 1, 1, 0]),
        np.save("s.npy", [0.2, 1, 1, 0]),
        np.save("y.npy", [0, 1, 0, 0]),
    )
    assert score("confusion_matrix", "p.npy", "y.npy", "--num-classes", 2)["accuracy"] == 0.75
    assert "threshold" in error_of("confusion_matrix", "s.npy", "y.npy", "--num-classes", 2)


@pytest.mark.parametrize("steps", [4, 300])
def test_a_weight_that_the_mean_would_cancel_is_an_error(steps):
    np.save("x.npy", np.ones((2, steps))), np.save("w.npy", [[1.0], [2]])
    flags = "--sample-weight", "w.npy", "--reduction", "sequence_mean"
    assert "cancels it" in error_of("mse_loss", "x.npy", "x.npy", *flags)


def test_a_pytorch_file_with_the_extension_of_safetensors():
    torch = pytest.importorskip("torch")
    torch.save(torch.ones(3), "x.safetensors")
    assert score("masked_mean", "x.safetensors")["value"] == 1
