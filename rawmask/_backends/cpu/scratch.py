"""Each thread's scratch memory, for the arrays that are too large for a small stack."""

import threading

import numpy as np
from llvmlite import ir
from numba import types

from rawmask._arrays.placement import address_of
from rawmask._backends.jit import inline
from rawmask._backends.jit.intrinsics import Code, emits
from rawmask._backends.jit.kinds import Pointer, RealType
from rawmask._problem.record import CallRecord

# The most that a loop takes. Pages that it never touches cost nothing.
REALS = 2**18 + 2**15 + 2**14


class _Memory(threading.local):
    def __init__(self) -> None:
        self.array = np.empty(REALS + 8)
        self.address = address_of(self.array) + 63 & -64  # a cache line


own = _Memory()


@emits(lambda address, x, offset: types.CPointer(x.instance_type)(types.int64, x, types.int64))
def _restricted(code: Code, address: ir.Value, element: ir.Value, offset: ir.Value) -> ir.Value:
    """As C's `restrict`: LLVM vectorises only what it knows to overlap with nothing else."""
    builder, kind = code.builder, code.result
    name = builder.module.get_unique_name("restricted")
    function = ir.Function(builder.module, ir.FunctionType(kind, [kind]), name)
    function.linkage = "internal"
    function.return_value.add_attribute("noalias")
    function.attributes.add("noinline")
    function.attributes.add("optnone")
    ir.IRBuilder(function.append_basic_block()).ret(function.args[0])
    return builder.call(function, [builder.gep(builder.inttoptr(address, kind), [offset])])


@inline
def scratch(call: CallRecord, real: RealType, offset: int) -> Pointer:
    """From `offset` reals on. The arrays that a loop takes must not overlap."""
    return _restricted(call.scratch, real, offset)
