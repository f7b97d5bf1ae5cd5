"""What rawmask relies on inside Numba, which a new release could change without any error."""

import ast
import os
import pty
import re
import subprocess
import sys

import numba
import pytest

from rawmask._backends.cpu import compiler, pointwise
from rawmask._backends.cpu.storage import STORAGES
from rawmask._backends.jit import cpu_internals
from rawmask._problem.catalogue import CATALOGUE, variant
from tests.backends.test_processes import ROOT

SUBCLASSES = [
    x for x in vars(cpu_internals).values()
    if isinstance(x, type) and x.__module__ == cpu_internals.__name__ and x.__base__ is not object
]  # fmt: skip


@pytest.mark.parametrize("subclass", SUBCLASSES, ids=lambda x: x.__name__)
def test_the_overridden_methods_exist(subclass):
    base = next(x for x in subclass.__mro__ if x.__module__.startswith("numba"))
    methods = [name for name, x in vars(subclass).items() if type(x).__name__ == "function"]
    assert not [name for name in methods if not hasattr(base, name)]


def test_the_other_replaced_names_exist():
    assert hasattr(cpu_internals.cpu_target.typing_context, "resolve_function_type")
    assert hasattr(cpu_internals.typed_passes.NativeLowering, "lowering_class")


@pytest.mark.parametrize("bounds", [(0, 0, 1), (5, 2, 1), (-3, 4, 1), (2, 11, 3), (2, 12, 3)])
def test_a_range_counts_as_in_python(bounds):
    def digits(start, stop, step):
        number = 0
        for i in range(start, stop, step):
            number = 100 * number + i + 50
        return number

    assert cpu_internals.build(digits, (numba.int64,) * 3, False, None)(*bounds) == digits(*bounds)


def test_no_function_returns_its_own_local_array():
    """LLVM would give that room to another array, and only some inputs would show it."""

    def is_local_array(node):
        return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "local_array"

    def items(node):
        return getattr(node, "elts", [node])

    trees = [ast.parse(path.read_text()) for path in (ROOT / "rawmask/_backends").rglob("*.py")]
    for function in (x for tree in trees for x in tree.body if isinstance(x, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        rooms = {
            ast.unparse(name)
            for line in nodes
            if isinstance(line, ast.Assign)
            for name, value in zip(items(line.targets[0]), items(line.value), strict=False)
            if is_local_array(value)
        }
        results = [x for line in nodes if isinstance(line, ast.Return) for x in items(line.value)]
        assert not [x for x in results if x and (is_local_array(x) or ast.unparse(x) in rooms)]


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
