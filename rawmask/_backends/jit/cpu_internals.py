"""All that the CPU backend uses of Numba's internals. Look here when a new release breaks it.

By default Numba optimises each helper and generates its machine code, then does so again inside
every caller. That makes a first call several times slower, and LLVM has miscompiled loops that it
had already unrolled once. Here a helper stays plain IR, and only the whole kernel is optimised.
"""

import contextlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import (
    caching,
    ccallback,
    compiler_machinery,
    ir_utils,
    typed_passes,
    untyped_passes,
)
from numba.core import ir as numba_ir
from numba.core.analysis import dead_branch_prune
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

compiler_lock = global_compiler_lock
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_keep_alive: list[Any] = []


def processor_features() -> str:
    return cpu_target.target_context.codegen().magic_tuple()[2]


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _DecideTraits(compiler_machinery.FunctionPass):
    """What `if constexpr` does: a branch that a `Static`'s flag rules out is not compiled."""

    _name = "rawmask_decide_traits"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        code, arguments = state.func_ir, zip(state.func_ir.arg_names, state.args, strict=False)
        statics = {name: x.pymod for name, x in arguments if isinstance(x, numba.types.Module)}
        for block in code.blocks.values() if statics else ():
            for line in block.find_insts(numba_ir.Assign):
                if isinstance(line.value, numba_ir.Expr) and line.value.op == "getattr":
                    flag = getattr(statics.get(line.value.value.name), line.value.attr, None)
                    if isinstance(flag, bool):
                        line.value = numba_ir.Const(flag, line.loc)
        if statics:
            code._definitions = ir_utils.build_definitions(code.blocks)
            dead_branch_prune(code, state.args)
        return True


class _OptimisedOnce(JITCodeLibrary):
    """Numba's two earlier rounds serve reference counting, of which these kernels have none."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _PlainIr(_OptimisedOnce):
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


class LeanCompiler(Compiler):
    """Only the passes that these kernels need, which are fewer than half."""

    library_class = _OptimisedOnce

    def compile_extra(self, function: Any) -> Any:
        codegen = self.state.targetctx.codegen()
        self.state.library = self.library_class(codegen, function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        pipeline = compiler_machinery.PassManager("rawmask")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            _DecideTraits,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.IRLegalization,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            pipeline.add_pass(step)
        pipeline.finalize()
        return [pipeline]


class HelperCompiler(LeanCompiler):
    library_class = _PlainIr

    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        # Numba finds a callee by its entry point, which must be some built-in of its own.
        entry_point = object().__sizeof__
        context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


class InterleavingCompiler(HelperCompiler):
    library_class = _InterleavedIr


class _CheckedFile(caching.IndexDataCacheFile):
    """Numba would raise for a damaged file on every run, or hand its machine code to LLVM."""

    def _load_index(self) -> Any:
        with contextlib.suppress(Exception):  # unpickling raises many kinds
            return super()._load_index()
        return {}

    def _save_data(self, name: str, data: Any) -> None:
        super()._save_data(name, zlib.compress(self._dump(data), 1))  # for its checksum

    def _load_data(self, name: str) -> Any:
        with contextlib.suppress(Exception):
            return pickle.loads(zlib.decompress(super()._load_data(name)))
        return None


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any], on_miss: Callable[[], None]) -> None:
        super().__init__(function)
        self._cache_file.__class__, self.on_miss = _CheckedFile, on_miss

    def load_overload(self, signature: Any, context: Any) -> Any:
        return super().load_overload(signature, context) or self.on_miss()

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):  # the disk is full
            super().save_overload(signature, result)


def _use_cache(compiler: Any, function: Callable[..., Any], on_miss: Callable[[], None]) -> None:
    _keep_alive.append(compiler)
    try:
        compiler._cache = _Cache(function, on_miss)
    except RuntimeError:  # no folder can be written
        on_miss()


def build(function: Any, signature: Any, is_cached: bool, on_miss: Callable[[], None]) -> Any:
    """`function` in machine code, which releases the GIL."""
    options = {"nogil": True, "no_cfunc_wrapper": True, "pipeline_class": LeanCompiler}
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    _use_cache(dispatcher, function, on_miss) if is_cached else _keep_alive.append(dispatcher)
    return dispatcher.compile(signature)


def link(symbol: str, function: Any, signature: Any, on_miss: Callable[[], None]) -> None:
    """Let compiled code call `function` as `symbol`."""
    arguments = signature.args, signature.return_type
    compiler = ccallback.CFunc(function, arguments, {}, dict(_OPTIONS), LeanCompiler)
    _use_cache(compiler, function, on_miss)
    compiler.compile()
    llvm.add_symbol(symbol, compiler.address)
