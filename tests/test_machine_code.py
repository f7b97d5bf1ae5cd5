"""What NVIDIA's assembler makes of the kernels."""

import re

import numpy as np
import pytest

from rawmask import _formulas as formulas
from rawmask._backends import load_backend
from rawmask._backends.gpu import cpp
from rawmask._backends.gpu.plan import Kernel
from rawmask._device import Grid, Program, get_device
from rawmask._dtypes import FLOAT32, FLOAT64, bfloat16
from rawmask._record import CALL, OPERAND, PARTIAL, SUMMARY
from tests import backends
from tests.emulator import machine_code, toolchain

pytestmark = pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
BFLOAT16, FLOAT16 = bfloat16(), np.dtype(np.float16)

LOOPS = [
    Kernel("count"),
    Kernel("tally"),
    Kernel("rows", formulas.CROSS_ENTROPY, BFLOAT16, True),
    Kernel("columns", formulas.CROSS_ENTROPY, BFLOAT16, True),
    Kernel("split_rows", formulas.CROSS_ENTROPY, BFLOAT16),
    Kernel("pointwise", formulas.SQUARED_ERROR, BFLOAT16, True),
]
DEMANDING = [
    Kernel("rows", formulas.CROSS_ENTROPY, BFLOAT16),
    Kernel("rows", formulas.CROSS_ENTROPY, FLOAT32, True),
    Kernel("rows", formulas.CROSS_ENTROPY, FLOAT64, True),
    Kernel("rows", formulas.KL_DIVERGENCE, FLOAT16, True),
    Kernel("pointwise", formulas.LOGISTIC, FLOAT16, True),
]
EVERY_KERNEL = LOOPS[:2] + [
    Kernel(loop, formula, dtype, gradient)
    for formula in vars(formulas).values()
    if isinstance(formula, formulas.Formula)
    for loop in (
        ["rows", "split_rows"] + ["columns"] * (not formula.weighs_classes)
        if formula.has_labels or formula.is_soft
        else ["pointwise"]
    )
    for dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
    for gradient in (False, True)[: 1 if loop == "split_rows" else 2]
]

each_backend = pytest.mark.parametrize("name", ["cupy", "numba-cuda"])


def each_kernel(usual):
    def identify(kernel):
        formula = kernel.formula and kernel.formula.cpp_name
        return "-".join(map(str, (kernel.loop, formula, kernel.dtype, kernel.gradient)))

    cases = [
        pytest.param(x, id=identify(x), marks=[] if x in usual else [pytest.mark.exhaustive])
        for x in EVERY_KERNEL
    ]
    return pytest.mark.parametrize("kernel", cases)


@each_backend
@each_kernel(LOOPS)
@pytest.mark.parametrize(
    "architecture",
    [75, 90, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (80, 100, 120))],
)
def test_assembles(name, kernel, architecture):
    cubin = toolchain.assemble(load_backend(name).compiler(kernel, architecture), architecture)
    assert f"sm_{architecture}" in toolchain.run_tool("cuobjdump", "--list-elf", cubin)


@each_backend
@each_kernel(LOOPS + DEMANDING)
def test_resources(name, kernel):
    code = machine_code.inspect(load_backend(name).compiler(kernel, 90))
    assert code.local_bytes == 0
    assert not [x for x in code.opcodes if re.match(r"(ATOM|RED).*\.(F16|BF16|F32|F64|CAS)", x)]
    if kernel.dtype is not None and kernel.dtype == FLOAT64:
        return  # each of its values takes two registers
    assert code.registers <= 64
    if kernel.dtype is None:
        return
    # The loops over elements. Without a gradient, adding up the blocks' sums takes vectors too.
    inner = code.tightest_loops(r"LD.*\.128" if kernel.loop == "pointwise" else "MUFU.EX2")
    inner = [loop for loop in inner if loop.count("LD") and not loop.count("SHFL")]
    assert inner
    assert not any(loop.count(r"D(ADD|MUL|FMA|SETP)|MUFU.*64") for loop in inner)
    # Only the loops for single elements may convert, for an operand that is stored as float64.
    assert not any(loop.count(r"LD.*\.128") and loop.count("F2F.*F64") for loop in inner)


@pytest.mark.parametrize(("gradient", "budget"), [(False, 10), (True, 20)])
def test_instructions_for_each_bfloat16_logit(gradient, budget):
    code = machine_code.inspect(
        cpp.build(Kernel("rows", formulas.CROSS_ENTROPY, BFLOAT16, gradient), 90)
    )
    streams = [loop for loop in code.tightest_loops("MUFU.EX2") if loop.count(r"LD.*\.128")]
    assert len(streams) == 1 + gradient
    assert sum(len(x.opcodes) / (8 * x.count(r"LD.*\.128")) for x in streams) <= budget


def test_the_cpp_records_match_pythons():
    records = {"Call": CALL, "Operand": OPERAND, "Summary": SUMMARY, "Partial": PARTIAL}
    fields = [(struct, field) for struct, dtype in records.items() for field in dtype.names]
    stores = (f"out[{i}] = (u64)&(({s}*)0)->{field};" for i, (s, field) in enumerate(fields))
    code = (
        cpp.with_headers("records.cuh", set())
        + f'\nextern "C" __global__ void offsets(u64* out) {{ {" ".join(stores)} }}'
    )
    with backends.opened("cupy@emulator") as backend:
        gpu = backend.emulator
        out = gpu.xp.empty(len(fields), "u8")
        get_device().launch(Program("offsets", "cuda", code), Grid(1, 1), (out,))
        assert gpu.numpy(out).tolist() == [records[s].fields[field][1] for s, field in fields]
