"""`rawmask eval`: which files go together, and flags that look across their edges."""

import os

import click
import numpy as np
import pytest

import rawmask as rm
from rawmask._cli import main
from tests.cli.test_command import (  # noqa: F401 (two are fixtures)
    clean,
    error_of,
    run,
    score,
    small_blocks_in_an_empty_folder,
)

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
NAMES = ["test", "test_ood", "test-2", "9", "10", "a1b", "a10", "dev_pred", "é"]


@hypothesis.settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=hypothesis.HealthCheck
)
@hypothesis.given(
    names=st.lists(st.sampled_from(NAMES), min_size=2, max_size=5, unique=True),
    forms=st.sampled_from(
        [("{}_pred", "{}_label"), ("x-{}", "y{}"), ("{}.out", "truth_{}"), ("p/{}", "t/{}_gt")]
    ),
)
def test_shards_are_paired_by_name(tmp_path_factory, names, forms):
    os.chdir(tmp_path_factory.mktemp("shards"))
    os.mkdir("p"), os.mkdir("t")
    for value, name in enumerate(names):
        for form in forms:
            np.save(form.format(name), np.full(3, float(value)))
    patterns = [f"{form.format('*')}.npy" for form in forms]
    assert score("mse_loss", *patterns)["total"] == 0
    os.rename(f"{forms[1].format(names[0])}.npy", f"{forms[1].format('other')}.npy")
    assert "paired by the part of their names" in error_of("mse_loss", *patterns)


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (["p1_pred", "p2_pred"], ["t01_gt", "t02_gt"]),
        (["p-1-of-2", "p-2-of-2"], ["t1", "t2"]),
        (["paa", "pab"], ["taa", "tab"]),
    ],
)
def test_names_may_differ_in_what_does_not_vary(inputs, targets):
    for value, pair in enumerate(zip(inputs, targets, strict=True)):
        for name in pair:
            np.save(name, np.full(3, float(value)))
    assert score("mse_loss", "p*.npy", "t*.npy")["total"] == 0


def test_a_flag_does_not_take_a_shard_for_the_whole():
    for i in range(2):
        np.save(f"x{i}", np.zeros((4, 3))), np.save(f"y{i}", np.zeros(4, int))
        np.save(f"z{i}", np.zeros(4))
    assert "--shift would run along" in error_of("cross_entropy", "x*.npy", "y*.npy", "--shift")
    np.save("w", np.arange(4.0))
    flags = "binary_cross_entropy_with_logits", "z*.npy", "y*.npy", "--pos-weight", "w.npy"
    assert "expected one for each" in error_of(*flags)


def test_attention_masks_and_packed_documents(rng):
    x, tokens = rng.normal(size=(3, 40, 5)), rng.integers(0, 5, (3, 40))
    real, steps = np.arange(40) >= np.array([[0], [7], [30]]), np.arange(40)[None] % 9
    additive = np.where(real, 0, -np.inf)
    np.savez("a", x=x, tokens=tokens, real=real, steps=steps.astype("u1"), additive=additive)
    flags = "cross_entropy", "a.npz:x", "a.npz:tokens"
    both = "--attention-mask", "a.npz:real", "--position-ids", "a.npz:steps"
    expected = rm.cross_entropy(x, rm.next_token_labels(tokens, real, steps))
    result = score(*flags, "--shift", *both)
    assert (result["value"], result["count"]) == (pytest.approx(float(expected)), expected.count)
    assert "additive" in error_of(*flags, "--shift", "--attention-mask", "a.npz:additive")
    for alone in (both[:2], both[2:]):
        assert f"{alone[0]} goes with --shift" in error_of(*flags, *alone)


def test_nothing_left_to_score_is_said():
    np.save("x", np.ones((300, 2))), np.save("y", np.array([[1, np.nan]] * 300))
    flags = "x.npy", "y.npy", "--ignore-value", "nan"
    assert "nothing is left to score at index 1" in run("mse_loss", *flags, "--by-axis", 1).stderr
    dice = "sigmoid_dice_loss", *flags, "--no-include-background"
    assert "nothing is left to score" in run(*dice).stderr
    np.save("x", np.ones((1, 300))), np.save("y", np.ones((1, 300)))
    assert "none is left to score" in error_of(*dice, "--axis", 0)
    np.save("x", np.ones((2, 300))), np.save("y", np.ones((2, 300)))
    assert score(*dice, "--axis", 0)["value"] > 0  # whose blocks have one class each


def test_pytorchs_files_by_content_and_by_key():
    torch = pytest.importorskip("torch")
    torch.save(torch.ones(3), "x.ckpt", _use_new_zipfile_serialization=False)
    assert score("masked_mean", "x.ckpt")["value"] == 1
    torch.save({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}, "c": torch.ones(1)}, "x.pt")
    assert "several of its arrays have the key 'a.b'" in error_of("masked_mean", "x.pt:a.b")
    assert score("masked_mean", "x.pt:c")["value"] == 1
    torch.save(torch.ones(1, dtype=torch.complex64), "axis=1  mask=.pt")
    assert "rawmask: axis=1  mask=.pt: " in error_of("masked_mean", "axis=1  mask=.pt")


def test_names_cannot_steer_the_terminal():
    np.savez("x", **{"\x1b[2Jé": [1.0], "two\nlines": [2.0]})
    assert r"\x1b[2Jé, two\nlines" in error_of("masked_mean", "x.npz")


def test_as_on_windows(monkeypatch, clean):  # noqa: F811
    monkeypatch.delattr(os, "chown")
    np.save("g.npy", 0)
    score("cross_entropy", "x.npy", "y.npy", "--grad", "g.npy")
    given = {}
    monkeypatch.setattr(click.Command, "main", lambda _, **keywords: given.update(keywords))
    main()
    assert given == {"windows_expand_args": False}
