"""Each thread's scratch memory, for the arrays that are too large for a small stack."""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rawmask._arrays.placement import address_of
from rawmask._backends.jit import Pointer, Record, inline

REALS = 2**18 + 2**15  # the most that a loop takes. Pages that it never touches cost nothing.


class _Memory(threading.local):
    def __init__(self) -> None:
        self.array = np.empty(REALS + 8)
        self.address = address_of(self.array) + 63 & -64  # a cache line


own = _Memory()


@intrinsic
def _restricted(typing: Any, address: Any, element: Any, offset: Any) -> Any:
    """As C's `restrict`: LLVM vectorises only what it knows to overlap with nothing else."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        name = builder.module.get_unique_name("restricted")
        function = ir.Function(builder.module, ir.FunctionType(kind, [kind]), name)
        function.linkage = "internal"
        function.return_value.add_attribute("noalias")
        function.attributes.add("noinline")
        function.attributes.add("optnone")
        ir.IRBuilder(function.append_basic_block()).ret(function.args[0])
        start = builder.inttoptr(arguments[0], kind)
        return builder.call(function, [builder.gep(start, [arguments[2]])])

    return types.CPointer(element.instance_type)(types.int64, element, types.int64), generate


@inline
def scratch(call: Record, real: Any, offset: int) -> Pointer:
    """From `offset` reals on. The arrays that a loop takes must not overlap."""
    return _restricted(call.scratch, real, offset)
