"""All that this backend uses of numba-cuda's internals. Look here when a new release breaks it."""

from collections.abc import Callable
from types import SimpleNamespace

from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda import compiler, dispatcher
from numba.misc.appdirs import user_cache_dir

from rawmask._backends.jit.intrinsics import Code, emits

CACHE_FOLDER = user_cache_dir("numba")


class _ByValue(ir.values.ArgumentAttributes):
    """llvmlite writes `byval(type)`, which NVVM's older dialect of LLVM does not parse."""

    def __bool__(self) -> bool:
        return True

    def _to_list(self, type: ir.Type) -> list[str]:
        return ["byval", "align 8"]


@emits(lambda record: types.void(record))
def pass_by_value(code: Code, record: ir.Value) -> None:
    """Give a kernel's one record parameter the layout of a C struct, in place of a pointer."""
    code.builder.function.args[-1].attributes = _ByValue()


def compile_ptx(
    kernel: Callable[..., None], signature: tuple[types.Type, ...], architecture: int, threads: int
) -> str:
    """Without a driver, which Numba would ask what GPU to compile the kernel's helpers for."""
    capability = divmod(architecture, 10)
    with global_compiler_lock:
        original = dispatcher.get_current_device
        dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
        try:
            library, _ = compiler._compile_pyfunc_with_fixup(
                kernel,
                signature,
                lineinfo=True,
                device=False,
                cc=capability,
                abi="numba",
                launch_bounds=threads,
            )
            library._nvvm_options["fma"] = False  # as in NVRTC_OPTIONS; `compile_ptx` has no switch
            return library.get_asm_str(capability)
        finally:
            dispatcher.get_current_device = original
