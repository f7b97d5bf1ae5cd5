"""What rawmask relies on inside Numba, which a new release could change without any error."""

import os
import pty
import re
import subprocess
import sys

import pytest

from rawmask._backends.cpu import compiler, pointwise
from rawmask._backends.cpu.storage import STORAGES
from rawmask._backends.jit import cpu_internals
from rawmask._problem.catalogue import CATALOGUE, variant
from tests.backends.test_processes import ROOT

SUBCLASSES = [
    x for x in vars(cpu_internals).values()
    if isinstance(x, type) and x.__module__ == cpu_internals.__name__
]  # fmt: skip


@pytest.mark.parametrize("subclass", SUBCLASSES, ids=lambda x: x.__name__)
def test_the_overridden_methods_exist(subclass):
    base = next(x for x in subclass.__mro__ if x.__module__.startswith("numba"))
    methods = [name for name, x in vars(subclass).items() if type(x).__name__ == "function"]
    assert not [name for name in methods if not hasattr(base, name)]


def test_the_pointwise_loop_is_vectorised(monkeypatch):
    build = cpu_internals.build
    monkeypatch.setattr(cpu_internals, "build", lambda f, types, _, say: build(f, types, 0, say))
    formula = variant(CATALOGUE["binary_cross_entropy_with_logits"], loss="a copy")
    compiler.compiled(pointwise.pointwise, formula, STORAGES["float32"])
    (code,) = cpu_internals._keep_alive[-1].inspect_llvm().values()
    assert len(re.findall(r"fdiv <\d+ x float>", code)) >= 8  # two in the formula, interleaved


def test_compiling_is_announced_and_a_damaged_cache_is_compiled_anew(tmp_path):
    def announces():
        terminal, stderr = pty.openpty()
        code = "import sys, rawmask as rm; print(float(rm.mse_loss([3.0], [1.0])), file=sys.stderr)"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, stderr=stderr)
        shown = os.read(terminal, 4096).decode()
        os.close(terminal), os.close(stderr)
        assert shown.endswith("4.0\r\n")
        return "compiling" in shown

    assert announces()
    for number, path in enumerate(sorted(tmp_path.rglob("*.nb?"))):
        data = path.read_bytes()
        if number % 3 < 2:
            path.write_bytes(data[: len(data) // 2] + bytes(len(data) // 2 * (number % 3)))
    assert announces()
    assert not announces()
