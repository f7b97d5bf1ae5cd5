"""`rawmask eval` and `rawmask info`."""

import contextlib
import errno
import io
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import rawmask as rm
from rawmask._cli import LOSSES as NAMES
from rawmask._cli import dataset, main, stored
from tests.reference import LABELLED, compute
from tests.table import BFLOAT16, CROSS_ENTROPY, KL, LOSSES, MSE, each

COMMAND = [sys.executable, "-m", "rawmask", "eval"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.fixture(autouse=True)
def small_blocks_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dataset, "BLOCK_ELEMENTS", 100)
    monkeypatch.setattr(stored, "WINDOW", 256)
    monkeypatch.setattr(stored, "SKIPPABLE", 64)


@pytest.fixture
def clean(rng):
    logits = rng.normal(size=(40, 7)).astype(np.float32)
    labels = rng.integers(0, 7, 40)
    mask = rng.random(40) < 0.7
    np.save("x.npy", logits), np.save("y.npy", labels), np.save("m.npy", mask)
    return logits, labels, mask


def run(*arguments):
    return CliRunner().invoke(main, ["eval", *map(str, arguments)], catch_exceptions=False)


def score(*arguments):
    result = run(*arguments, "--json")
    assert result.stdout, result.stderr
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    value = found["total"] if "none" in arguments and "total" in found else found.get("value", 0)
    is_empty = not np.any(found["count"]) and "--empty" not in arguments
    assert result.exit_code == int(is_empty or None in np.ravel(value)), result.stderr
    return found


def error_of(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    return result.stderr


def as_flags(name, arguments, options):
    flags = [name.replace("_", "-")]
    for key, value in [*enumerate(arguments), *options.items()]:
        if isinstance(value, np.ndarray):
            np.save(f"{key}.npy", value)
            value = f"{key}.npy"
        if isinstance(value, bool):
            flags.append(f"--{'no-' * (not value)}{key.replace('_', '-')}")
        else:
            flags += [value] if isinstance(key, int) else [f"--{key.replace('_', '-')}", value]
    return flags


def check(name, arguments, options, *extra, expected=None):
    expected = expected or compute(name, *arguments, **options)
    result = score(
        *as_flags(name, arguments, options), "--grad", "g.npy", "--per-position", "p.npy", *extra
    )
    for field in ("value", "total", "weight", "count"):
        np.testing.assert_allclose(result[field], getattr(expected, field), rtol=1e-5)
    np.testing.assert_allclose(
        np.load("g.npy"), expected.grad, atol=1e-5 * abs(expected.grad).max(initial=0)
    )
    return result


def test_it_knows_every_loss():
    assert set(NAMES) == {
        x for x in rm.__all__ if re.search("entropy|_loss|_div|_stats|_mean|_matrix", x)
    } - {"pointwise_loss", "fused_loss"}


@each(LOSSES)
def test_every_loss_gives_the_result_of_one_call(rng, row):
    arguments, options = row.sample(rng, (30, 5))
    options |= {"mask": rng.random((30, 5)) < 0.7, "sample_weight": rng.random((1, 5))}
    if row.name in LABELLED:
        options |= {"class_weight": rng.random(7), "ignore_index": 3}
    check(row.name, arguments, options)
    np.testing.assert_allclose(
        np.load("p.npy"),
        compute(row.name, *arguments, **options, reduction="none").value,
        rtol=1e-5,
    )


@each([CROSS_ENTROPY, KL, MSE])
@pytest.mark.parametrize("reduction", ["mean", "sum", "sequence_mean"])
@pytest.mark.parametrize("positions", [(9, 4), (3, 5, 30), (0, 4), (1, 1)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_blocks_within_and_across_sequences(rng, row, reduction, positions, order):
    arguments, options = row.sample(rng, positions, axis=1)
    options |= {"mask": rng.random(positions) < 0.7, "reduction": reduction}
    options["mask"][1:2] = False
    check(row.name, [np.asarray(x, order=order) for x in arguments], options)


@pytest.mark.parametrize("steps", [5, 40])
def test_shift(rng, steps):
    (logits, tokens), _ = CROSS_ENTROPY.sample(rng, (6, steps))
    mask = rng.random((6, steps)) < 0.8
    expected = compute("cross_entropy", logits[:, :-1], tokens[:, 1:], mask=mask[:, 1:])
    expected.grad = np.pad(expected.grad, ((0, 0), (0, 1), (0, 0)))
    result = check("cross_entropy", (logits, tokens), {"mask": mask}, "--shift", expected=expected)
    assert result["perplexity"] == pytest.approx(np.exp(result["value"]))
    assert np.load("p.npy").shape == (6, steps - 1)


@pytest.mark.parametrize("shape", [(3, 250), (250,), (3, 1)])
def test_pos_weight_follows_the_blocks_along_the_last_axis(rng, shape):
    name = "binary_cross_entropy_with_logits"
    x, y, weight = rng.normal(size=shape), rng.random(shape), rng.random(shape[-1])
    check(name, (x, y), {"pos_weight": weight})
    shifted = score(*as_flags(name, (x, y), {"pos_weight": weight}), "--shift")
    expected = rm.binary_cross_entropy_with_logits(x[..., :-1], y[..., 1:], pos_weight=weight[1:])
    assert shifted["value"] == (pytest.approx(float(expected)) if expected.count else None)
    of_one_block = {"pos_weight": rng.random(dataset.BLOCK_ELEMENTS)}
    assert f"expected ({shape[-1]},)" in error_of(*as_flags(name, (x, y), of_one_block))


def test_the_remaining_flags(rng, clean):
    logits, labels, _ = clean
    check("cross_entropy", (logits, labels), {"denominator": 9.0, "grad_scale": 4.0})
    check("binary_cross_entropy_with_logits", (logits, logits > 0), {"pos_weight": rng.random(7)})
    assert (
        score("cross_entropy", "x.npy", "y.npy", "--ignore-index", "0,1", "--ignore-index", 2)[
            "count"
        ]
        == (labels > 2).sum()
    )
    np.savez("run.npz", prediction=[1.0, 2, 3], truth=[0, np.nan, 1])
    assert (
        score("mse_loss", "run.npz:prediction", "run.npz:truth", "--ignore-value", "nan")["value"]
        == 2.5
    )
    assert score("mse_loss", "run.npz:prediction", "run.npz:truth")["value"] is None
    np.save("b.npy", logits > 0)
    assert score("sigmoid_focal_loss", "x.npy", "b.npy", "--alpha", "none")[
        "value"
    ] == pytest.approx(float(rm.sigmoid_focal_loss(logits, logits > 0, alpha=None)))
    weight = rng.normal(size=(7, 7)).astype(np.float32)
    expected = compute("cross_entropy", logits @ weight.T, labels)
    expected.grad = expected.grad @ weight
    check("linear_cross_entropy", (logits, labels), {"linear_weight": weight}, expected=expected)


def test_on_a_gpu(gpu, clean):
    logits, labels, mask = clean
    assert score("cross_entropy", "x.npy", "y.npy")["backend"] == "cupy"
    check("cross_entropy", (logits, labels), {"mask": mask}, "--backend", gpu.name)
    labels[33] = 9
    assert "target[33] is 9" in error_of(
        *as_flags("cross_entropy", (logits, labels), {}), "--backend", gpu.name
    )


def test_a_float_type_that_cupy_lacks(gpu):
    header = {"y": {"dtype": "F8_E4M3", "shape": [16], "data_offsets": [0, 16]}}
    Path("y.safetensors").write_bytes(safetensors_bytes(header, b"\x38" * 16))  # ones
    np.save("x.npy", np.full(16, 3, np.float32)), np.save("y.npy", np.ones(16, np.longdouble))
    for target in ("y.safetensors", "y.npy"):
        assert score("mse_loss", "x.npy", target, "--backend", gpu.name)["value"] == 4


def save(path, array):
    with open(path, "wb") as file:
        np.save(file, array)
    return path


def archive(function, path, **arrays):
    with open(path, "wb") as file:
        function(file, **arrays)
    return path


AS_PEOPLE_SAVE = {
    "Fortran order": lambda x, y, m: (save("a.npy", np.asfortranarray(x)), "y.npy", "m.npy"),
    "big-endian": lambda x, y, m: (
        save("a.npy", x.astype(">f4")),
        save("b.npy", y.astype(">i2")),
        "m.npy",
    ),
    "odd names": lambda x, y, m: (
        save("Résumé 1: a.NPY", x),
        archive(np.savez, "b c.NPZ", **{"k:1": y, "z": m}) + ":k:1",
        "m.npy",
    ),
    "float labels": lambda x, y, m: ("x.npy", save("b.npy", np.where(m, y, np.nan)), "m.npy"),
    "a mask of 255": lambda x, y, m: ("x.npy", "y.npy", save("c.npy", m * np.uint8(255))),
    "a float mask of 255": lambda x, y, m: ("x.npy", "y.npy", save("c.npy", m * 255.0)),
    "columns": lambda x, y, m: ("x.npy", save("b.npy", y[:, None]), save("c.npy", m[:, None])),
    "compressed": lambda x, y, m: (
        archive(np.savez_compressed, "a.npz", x=np.asfortranarray(x)),
        "y.npy",
        "m.npy",
    ),
}


@pytest.mark.parametrize("how", AS_PEOPLE_SAVE)
def test_files_as_people_save_them(clean, how):
    x, y, m = AS_PEOPLE_SAVE[how](*clean)
    assert score("cross_entropy", x, y, "--mask", m) == pytest.approx(
        score("cross_entropy", "x.npy", "y.npy", "--mask", "m.npy")
    )


def test_a_column_beside_a_vector():
    column, vector = save("a.npy", np.arange(5.0)[:, None]), save("b.npy", np.zeros(5))
    for arguments in ((column, vector), (vector, column)):
        assert (
            score("l1_loss", *arguments, "--mask", save("c.npy", np.arange(5) > 0))["value"] == 2.5
        )


def test_safetensors_and_pytorch_files(clean):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    tensors = {"logits": torch.tensor(clean[0]).bfloat16(), "labels": torch.tensor(clean[1])}
    safetensors.save_file(tensors, "run.safetensors", {"note": "text"})
    torch.save(tensors, "run.pt")
    torch.save(tensors, "old.pt", _use_new_zipfile_serialization=False)
    expected = pytest.approx(float(rm.cross_entropy(*tensors.values())))
    for path in ("run.safetensors", "run.pt", "old.pt"):
        assert (
            score("cross_entropy", f"{path}:logits", f"{path}:labels", "--grad", "g.npy")["value"]
            == expected
        )
        assert np.load("g.npy").dtype == np.float32
        assert "logits" in error_of("masked_mean", path)
    assert (
        score("cross_entropy", save("a.npy", clean[0].astype(BFLOAT16)), "y.npy")["value"]
        == expected
    )

    torch.save({"x": Planted()}, "code.pt")
    assert "never unpickled" in error_of("masked_mean", "code.pt")
    assert not os.path.exists("planted")


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def as_bytes(function, *arguments, **options):
    buffer = io.BytesIO()
    function(buffer, *arguments, **options)
    return buffer.getvalue()


def safetensors_bytes(header, data=bytes(16)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def zipped(buffer, content):
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr("x.npy", content)


NPY, NPZ = as_bytes(np.save, np.ones(500)), as_bytes(np.savez, x=np.ones(5000))
ENTRY = {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}
DAMAGED = {
    "empty": (b"", "empty"),
    "text": (b"1,2,3\n4,5,6\n", "not a .npy"),
    "cut in its header": (NPY[:30], "header is truncated"),
    "cut in its data": (NPY[:-1], "claims 4,000 bytes, but it holds 3,999"),
    "a huge claim": (NPY.replace(b"(500,), }" + b" " * 12, b"(500000000000000,), }"), "truncated"),
    "a negative size": (NPY.replace(b"(500,)", b"(-50,)"), "shape|damaged"),
    "objects": (as_bytes(np.save, np.array([Planted()])), "pickled"),
    "strings": (as_bytes(np.save, np.array(["a"])), "dtype"),
    "a cut archive": (NPZ[:-30], "truncated"),
    "a flipped byte": (NPZ[:30_000] + b"\1" + NPZ[30_001:], "CRC"),
    "a cut member": (as_bytes(zipped, NPY[:-8]), "truncated"),
    "an empty archive": (as_bytes(np.savez), "no arrays"),
    "several arrays": (as_bytes(np.savez, a=[1], b=[2]), "from: a, b"),
    "a cut safetensors header": (safetensors_bytes({"x": ENTRY})[:20], "truncated"),
    "cut safetensors data": (safetensors_bytes({"x": ENTRY}, bytes(15)), "truncated"),
    "wrong offsets": (safetensors_bytes({"x": ENTRY | {"data_offsets": [0, 8]}}), "damaged"),
    "two saves": (NPY + NPY, "several saves"),
    "appended rows": (NPY + np.ones(9).tobytes(), "72 more bytes"),
    "two saves in a member": (as_bytes(zipped, NPY + NPY), "several saves"),
    "two archives": (NPZ + NPZ, "several archives"),
    "no entry": (safetensors_bytes({"x": 3}), "damaged"),
}


@pytest.mark.parametrize("how", DAMAGED)
def test_a_damaged_file_gets_one_line(how):
    content, cause = DAMAGED[how]
    Path("bad file").write_bytes(content)
    assert re.match(f"rawmask: bad file: .*({cause})", error_of("masked_mean", "bad file"))
    assert os.listdir() == ["bad file"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cross_entropy missing.npy y.npy", "missing.npy: No such file"),
        ("cross_entropy . y.npy", ".: Is a directory"),
        ("cross_entropy x.npy:k y.npy", "no keys"),
        ("cross_entropy x.npy", "needs TARGET"),
        ("mse_loss x.npy x.npy --axis 1", "mse_loss takes no --axis"),
        ("mse_loss x.npy y.npy", "x.npy, y.npy: input has shape (40, 7)"),
        ("cross_entropy x.npy y.npy --axis 0", "pass --axis 1"),
        ("cross_entropy x.npy y.npy --label-smoothing 2", "label_smoothing is 2"),
        ("cross_entropy x.npy y.npy --reduction none", "--per-position"),
        ("cross_entropy x.npy y.npy --grad x.npy", "never replaced"),
        ("cross_entropy x.npy y.npy --mask m.npy --per-position link.npy", "never replaced"),
        ("cross_entropy x.npy y.npy --grad g.npy --per-position ./g.npy", "share a file"),
        ("mse_loss x.npy x.npy --mask m.npy", "Save it with shape (40, 1)."),
        ("cross_entropy axis=1/x.npy y.npy", "rawmask: axis=1/x.npy: No such file"),
        ("cross_entropy x.npy y.npy --class-weight y.npy", "y.npy: class_weight has shape (40,)"),
        ("cross_entropy x.npy y.npy --by-axis 0 --reduction sequence-mean", "by_axis goes with"),
        ("dice_loss x.npy y.npy --per-position p.npy", "takes no --per-position"),
        ("token_stats x.npy y.npy --grad g.npy", "takes no --grad"),
        ("gaussian_nll_loss x.npy x.npy", "needs --var"),
        ("cross_entropy x-*.npy y.npy", "x-*.npy: no file matches"),
        ("cross_entropy [xm].npy y.npy", "is 2 file(s), but y.npy is 1"),
        ("cross_entropy x.npy y.npy --grad nowhere/g.npy", "cannot be written"),
    ],
)
def test_refusals(clean, arguments, message):
    os.symlink("m.npy", "link.npy")
    assert message in error_of(*arguments.split())
    assert len(os.listdir()) == 4


def test_bad_data_is_named_by_its_place_in_the_file(rng):
    (logits, labels), _ = CROSS_ENTROPY.sample(rng, (20, 6))
    labels[17, 4] = 99
    files = "cross_entropy", save("x.npy", logits), save("y.npy", labels)
    for extra in ([], ["--shift"], ["--grad", "g.npy"]):
        assert (
            "y.npy: target[17, 4] is 99; expected a label from 0 to 6. "
            "To ignore it, pass --ignore-index 99" in error_of(*files, *extra)
        )
    save("y.npy", np.where(labels == 99, 2.5, labels)[..., None])
    assert "y.npy: target[17, 4, 0] is 2.5; expected a whole number" in error_of(*files)
    assert sorted(os.listdir()) == ["x.npy", "y.npy"]


def test_the_report_and_its_warning(clean):
    result = run("cross_entropy", "x.npy", "y.npy", "--mask", "m.npy", "--backend", "cpu")
    assert [line.split()[0] for line in result.stdout.splitlines()] == [
        "cross_entropy",
        "perplexity",
        "accuracy",
        "kept",
        "backend",
    ]
    assert f"{clean[2].sum()} of 40 ({clean[2].mean():.1%})" in result.stdout and not result.stderr
    result = run("cross_entropy", "x.npy", "y.npy", "--mask", save("m.npy", np.zeros(40, bool)))
    assert result.exit_code == 1 and "no position is kept" in result.stderr


def test_a_full_disk_leaves_the_old_file(clean, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("g.npy").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "g.npy: cannot be written: No space" in error_of(
        "cross_entropy", "x.npy", "y.npy", "--grad", "g.npy"
    )
    assert Path("g.npy").read_text() == "old" and len(os.listdir()) == 4


def four_gigabytes(shape, fortran_order=False):
    """Sparse, so it takes no room on the disk."""
    np.lib.format.open_memmap("x.npy", "w+", np.float32, shape, fortran_order)
    return (
        "cross_entropy",
        "x.npy",
        save("y.npy", np.zeros(shape[:-1], np.uint8)),
        "--backend",
        "cpu",
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_leaves_no_file(number):
    process = subprocess.Popen(
        [*COMMAND, *four_gigabytes((2**15, 2**15)), "--grad", "g.npy"],
        env=ENVIRONMENT,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    )
    while process.poll() is None and not any(
        x.stat().st_blocks > 1000 for x in Path().glob(".rawmask*")
    ):
        time.sleep(0.01)
    process.send_signal(number)
    assert b"Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 128 + number and sorted(os.listdir()) == ["x.npy", "y.npy"]


@pytest.mark.parametrize("shape", [(2**15, 2**15), (2, 2**14, 2**15)])
def test_four_gigabytes_in_600_megabytes_with_a_progress_bar(shape):
    terminal, stderr = pty.openpty()
    # The child reports its own peak; what the system reports to a parent starts from the parent's.
    code = "from rawmask._cli import main; main(standalone_mode=False); "
    code += "print(open('/proc/self/status').read())"
    command = [sys.executable, "-c", code, "eval", *four_gigabytes(shape), "--json"]
    process = subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=stderr, text=True
    )
    os.close(stderr)
    shown = b""
    with contextlib.suppress(OSError), open(terminal, "rb", 0) as screen:
        while part := screen.read(4096):
            shown += part
    result, status = process.communicate()[0].split("\n", 1)
    assert json.loads(result)["value"] == pytest.approx(np.log(2**15)) and b"100%" in shown
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 < 600e6


def test_info(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("rawmask._arrays.device._device", None)
    output = CliRunner().invoke(main, ["info"]).stdout
    assert re.search(rf"numpy +{np.__version__}\n.*backend cpu +available", output, re.DOTALL)
    assert len(re.findall(r"unavailable: .*CuPy.*cuda13", output)) == 2
