"""How Numba's CPU target compiles a function that is only ever inlined into others.

By default it optimises each such helper and generates its machine code, then does so again inside
every caller. That makes a first call several times slower, and LLVM has miscompiled loops that it
had already unrolled once. Here a helper stays plain IR, and only the whole kernel is optimised.
"""

from typing import Any

from llvmlite import ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _PlainIr(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _InterleavedIr(_PlainIr):
    """What `#pragma clang loop interleave_count(4)` does: a hint on each loop's way back."""

    def add_ir_module(self, module: Any) -> None:
        hint = module.add_metadata(["llvm.loop.interleave.count", ir.IntType(32)(4)])
        for function in module.functions:
            earlier: dict[Any, Any] = {}
            for block in function.blocks:
                earlier[block] = loop = ir.MDValue(module, [], str(len(module.metadata)))
                loop.operands = loop, hint  # LLVM wants a loop's identity to start with itself
                for target in block.terminator.operands:
                    if target in earlier:
                        block.terminator.set_metadata("llvm.loop", earlier[target])
        super().add_ir_module(module)


class HelperCompiler(Compiler):
    library_class = _PlainIr

    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.library = self.library_class(context.codegen(), function.__qualname__)
        result = super().compile_extra(function)
        # Numba finds a callee by its entry point, which must be some built-in of its own.
        entry_point = object().__sizeof__
        context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


class InterleavingCompiler(HelperCompiler):
    library_class = _InterleavedIr
