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
    cgutils,
    ir_utils,
    lowering,
    ssa,
    typed_passes,
    untyped_passes,
)
from numba.core import ir as numba_ir
from numba.core.analysis import dead_branch_prune
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult, StateDict
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing import Signature

compiler_lock = global_compiler_lock
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_keep_alive: list[object] = []
_signatures: dict[Any, Any] = {}


def processor_features() -> str:
    return cpu_target.target_context.codegen().magic_tuple()[2]


def _decide_traits(state: StateDict) -> None:
    """What `if constexpr` does: a branch that a `Static`'s flag rules out is not compiled."""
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


class _RememberedTyping:
    """Type inference asks for the same few signatures thousands of times."""

    def __init__(self, context: Any) -> None:
        self.context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self.context, name)

    def resolve_function_type(
        self, function: numba.types.Callable, arguments: Any, keywords: Any
    ) -> Any:
        key = function, tuple(arguments), *dict(keywords).items()
        if key not in _signatures:
            signature = self.context.resolve_function_type(function, arguments, keywords)
            if signature is None or not isinstance(function, numba.types.Function):
                return signature
            _signatures[key] = signature, function.get_impl_key(signature)
        # The CUDA target notes its own implementation in the same place.
        signature, implementation = _signatures[key]
        function._impl_keys[signature.args] = implementation
        return signature


def _infer_types(state: StateDict) -> None:
    """In SSA form, so that a name may change its type. No variable's lifetime matters here."""
    context, code = state.typingctx, ssa.reconstruct_ssa(state.func_ir)
    code._definitions = ir_utils.build_definitions(code.blocks)
    state.typingctx = _RememberedTyping(context)
    typed_passes.NopythonTypeInference().run_pass(state)
    state.typingctx = context
    typed_passes.PreLowerStripPhis()._strip_phi_nodes(code)
    code._definitions = ir_utils.build_definitions(code.blocks)


class _ShortLowering(lowering.Lower):
    """Less IR for the same program, which has no reference counts and no range that counts down."""

    def storevar(self, value: ir.Value, name: str, argidx: int | None = None) -> None:
        self._alloca_var(name, self.typeof(name))
        if name in self._singly_assigned_vars:
            self._blk_local_varmap[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def lower_binop(
        self, result: numba.types.Type, expression: numba_ir.Expr, operation: Any
    ) -> ir.Value:
        signature = self.fndesc.calltypes[expression]
        if not all(x in numba.types.number_domain for x in signature.args):
            return super().lower_binop(result, expression, operation)
        operands = list(map(self._cast_var, (expression.lhs, expression.rhs), signature.args))
        value = self.context.get_function(operation, signature)(self.builder, operands)
        return self.context.cast(self.builder, value, signature.return_type, result)

    def lower_expr(self, result: numba.types.Type, expression: numba_ir.Expr) -> ir.Value:
        """`for i in range(start, stop, step)` as `for (i = start; i < stop; i += step)`."""
        builder, kind = self.builder, expression.op
        if kind not in ("getiter", "iternext", "pair_first", "pair_second"):
            return super().lower_expr(result, expression)
        name = expression.value.name
        if kind.startswith("pair"):
            return builder.extract_value(self.loadvar(name), int(kind == "pair_second"))
        if self.typeof(name) not in (numba.types.range_state64_type, numba.types.range_iter64_type):
            return super().lower_expr(result, expression)
        start, stop, step = cgutils.unpack_tuple(builder, self.loadvar(name), 3)
        if kind == "getiter":  # an iterator has the address of `i` in the place of `start`
            counter = cgutils.alloca_once_value(builder, start)
            return cgutils.make_anonymous_struct(builder, [counter, stop, step, counter])
        i = builder.load(start)
        builder.store(builder.add(i, step, flags=["nsw"]), start)
        return cgutils.make_anonymous_struct(builder, [i, builder.icmp_signed("<", i, stop)])


class _LoweringPass(typed_passes.NativeLowering):
    lowering_class = _ShortLowering


class _OptimisedOnce(JITCodeLibrary):
    """Numba's two earlier rounds serve reference counting, of which these kernels have none."""

    # Unrolling the loops that take a vector loop's leftovers would only add to the compile time.
    hints: tuple[list[object], ...] = (["llvm.loop.unroll.runtime.disable"],)

    def add_ir_module(self, module: ir.Module) -> None:
        """What `#pragma clang loop` does: hints on each loop's way back."""
        hints = [module.add_metadata(hint) for hint in self.hints]
        for function in module.functions:
            earlier: dict[ir.Block, ir.MDValue | None] = {}
            for block in function.blocks:
                earlier[block] = None
                for target in filter(earlier.__contains__, block.terminator.operands):
                    loop = earlier[target] or ir.MDValue(module, [], str(len(module.metadata)))
                    loop.operands = loop, *hints  # LLVM wants its identity to start with itself
                    earlier[target] = block.terminator.metadata["llvm.loop"] = loop
        super().add_ir_module(module)

    def add_linking_library(self, library: JITCodeLibrary) -> None:
        super().add_linking_library(library)
        self._linking_libraries += getattr(library, "callees", ())

    def _optimize_functions(self, module: ir.Module) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _PlainIr(_OptimisedOnce):
    def finalize(self) -> None:
        """Its callees are left to the kernel, which links each of them once."""
        self.callees, self._finalized = list(dict.fromkeys(self._linking_libraries)), True


class _InterleavedIr(_PlainIr):
    hints = (*_PlainIr.hints, ["llvm.loop.interleave.count", ir.IntType(32)(4)])


class LeanCompiler(Compiler):
    """Only the passes that these kernels need, which are fewer than half."""

    library_class = _OptimisedOnce

    def compile_extra(self, function: Callable[..., object]) -> CompileResult:
        # Whatever NUMBA_DEBUGINFO says: the short lowering has no variables for it to describe.
        self.state.flags.debuginfo = self.state.flags.dbg_extend_lifetimes = False
        self.state.flags.dbg_optnone = False
        codegen = self.state.targetctx.codegen()
        self.state.library = self.library_class(codegen, function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)

    def _compile_core(self) -> CompileResult:
        with ConfigStack().enter(self.state.flags.copy()):
            for step in (
                untyped_passes.TranslateByteCode().run_pass,
                untyped_passes.FixupArgs().run_pass,
                _decide_traits,
                untyped_passes.GenericRewrites().run_pass,
                _infer_types,
                _LoweringPass().run_pass,
                typed_passes.NoPythonBackend().run_pass,
            ):
                step(self.state)
        return self.state.cr


class HelperCompiler(LeanCompiler):
    library_class = _PlainIr

    def compile_extra(self, function: Callable[..., object]) -> CompileResult:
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
    def __init__(self, function: Callable[..., object], on_miss: Callable[[], None]) -> None:
        super().__init__(function)
        self._cache_file.__class__, self.on_miss = _CheckedFile, on_miss

    def load_overload(self, signature: Signature, context: Any) -> Any:
        """Without Numba's `context.refresh()`, whose many imports only a compiler needs."""
        with contextlib.suppress(OSError):
            if found := self._load_overload(signature, context):
                return found
        return self.on_miss()

    def save_overload(self, signature: Signature, result: Any) -> None:
        with contextlib.suppress(OSError):  # the disk is full
            super().save_overload(signature, result)


def _use_cache(compiler: Any, function: Callable[..., object], on_miss: Callable[[], None]) -> None:
    _keep_alive.append(compiler)
    try:
        compiler._cache = _Cache(function, on_miss)
    except RuntimeError:  # no folder can be written
        on_miss()


def build(
    function: Callable[..., object],
    signature: Signature,
    is_cached: bool,
    on_miss: Callable[[], None],
) -> Any:
    """`function` in machine code, which releases the GIL."""
    options = {"nogil": True, "no_cfunc_wrapper": True, "pipeline_class": LeanCompiler}
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    _use_cache(dispatcher, function, on_miss) if is_cached else _keep_alive.append(dispatcher)
    return dispatcher.compile(signature)


def link(
    symbol: str, function: Callable[..., object], signature: Signature, on_miss: Callable[[], None]
) -> None:
    """Let compiled code call `function` as `symbol`."""
    arguments = signature.args, signature.return_type
    compiler = ccallback.CFunc(function, arguments, {}, dict(_OPTIONS), LeanCompiler)
    _use_cache(compiler, function, on_miss)
    compiler.compile()
    llvm.add_symbol(symbol, compiler.address)
