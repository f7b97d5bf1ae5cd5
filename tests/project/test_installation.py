"""A wheel, and an install from a git URL, work outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def call(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_it_runs_outside_the_checkout(tmp_path, how):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
    if how == "wheel":
        call(
            sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source, cwd=tmp_path
        )
        (package,) = tmp_path.glob("*.whl")
    else:
        author = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
            call("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"
    venv.create(environment)
    python = environment / "bin" / "python"
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        package,
        cwd=tmp_path,
    )
    shutil.rmtree(source)

    np.save(tmp_path / "x.npy", [1.0, 3.0])
    output = call(
        environment / "bin" / "rawmask", "eval", "masked_mean", "x.npy", "--json", cwd=tmp_path
    )
    assert json.loads(output)["value"] == 2
    installed = Path(sysconfig.get_path("purelib", vars={"base": environment}), "rawmask")
    assert (installed / "py.typed").exists()
    assert sorted(x.name for x in (installed / "_cuda").iterdir()) == sorted(
        x.name for x in (ROOT / "cuda").iterdir()
    )
    code = "from rawmask._backends.gpu import cpp; print(cpp.build(cpp.Kernel('count'), 90).code)"
    assert "close_sequence" in call(python, "-c", code, cwd=tmp_path)

    if how == "wheel" and sys.platform == "linux":
        shutil.copytree(ROOT / "examples/kernels", tmp_path / "kernels")
        check = [
            environment / "bin" / "rawmask",
            "check",
            "--loss",
            "mse_loss",
            "kernels/numba_mse.py:mse",
        ]
        refused = subprocess.run(check, cwd=tmp_path, capture_output=True, text=True)
        assert refused.returncode == 2 and refused.stderr.endswith("pip install 'rawmask[lab]'\n")
        pip = [sys.executable, "-m", "pip", "--python", python]
        call(*pip, "install", "--no-compile", f"{package}[lab]", cwd=tmp_path)
        assert "No fault found" in call(*check, cwd=tmp_path)


def test_no_extra_pins_what_pytorchs_cuda_build_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    required = [x for extra in project["optional-dependencies"].values() for x in extra]
    assert not [
        x for x in required if x.startswith(("cuda-", "nvidia-")) and "=" in x.split(";")[0]
    ]
