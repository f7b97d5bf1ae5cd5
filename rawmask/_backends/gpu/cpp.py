"""The `cupy` backend's source: a file from `cuda/`, and one line that specialises its template."""

import re
from pathlib import Path

from rawmask._backends.gpu.plan import Kernel, max_threads
from rawmask._device import Program
from rawmask._record import CALL

_PACKAGE = Path(__file__).parents[2]
# A wheel carries the folder inside the package; in a clone it lies at the root.
SOURCES = _PACKAGE / "_cuda" if (_PACKAGE / "_cuda").is_dir() else _PACKAGE.parent / "cuda"


def build(kernel: Kernel, architecture: int) -> Program:
    name, template = f"rawmask_{kernel.loop}", kernel.loop
    if kernel.formula is not None and kernel.dtype is not None:
        storage = kernel.dtype.name.capitalize()
        template += f"<{kernel.formula.cpp_name}, {storage}, {str(kernel.gradient).lower()}>"
        name += f"_{kernel.formula.cpp_name}_{storage}{'_gradient' * kernel.gradient}"
    file = "count.cu" if kernel.loop == "tally" else f"{kernel.loop}.cu"
    entry = (
        f'static_assert(sizeof(Call) == {CALL.itemsize}, "records.cuh differs from _record.py");\n'
        f'extern "C" __global__ void __launch_bounds__({max_threads(kernel.dtype)})\n'
        f"{name}(const __grid_constant__ Call call) {{ {template}(call); }}\n"
    )
    return Program(name, "cuda", f"{with_headers(file, set())}\n{entry}")


def with_headers(file: str, included: set[str], folder: Path = SOURCES) -> str:
    """A file with its headers pasted in, because CuPy's cache does not notice when those change."""
    if file in included:
        return ""
    included.add(file)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate((folder / file).read_text("utf-8").splitlines(), 1):
        if header := re.fullmatch(r'#include "(.+)"', line):
            lines += [with_headers(header[1], included, folder), f'#line {number + 1} "{file}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)
