"""The `cupy` backend's source: a file from `cuda/`, after the definitions that specialise it."""

import functools
import posixpath
import re
from pathlib import Path

from rawmask._arrays.device import Program
from rawmask._backends.gpu.plan import Kernel, max_threads
from rawmask._problem.catalogue import TRAITS
from rawmask._problem.record import CALL

_PACKAGE = Path(__file__).parents[2]
# A wheel carries the folder inside the package; in a clone it lies at the root.
SOURCES = _PACKAGE / "_cuda" if (_PACKAGE / "_cuda").is_dir() else _PACKAGE.parent / "cuda"


def build(kernel: Kernel, architecture: int) -> Program:
    formula = kernel.formula
    definitions: dict[str, object] = {"STORAGE": kernel.dtype.name.capitalize()}
    if formula is not None:
        definitions["FORMULA"] = (
            "Fused" if formula.source else formula.name.title().replace("_", "")
        )
        definitions |= {name.upper(): int(getattr(formula, name)) for name in TRAITS}
    else:  # the counting pass, for one, serves every formula
        definitions |= {"MASKS_CLASSES": 1, "FLOAT_LABELS": 1}
    definitions |= {
        "GRADIENT": int(kernel.gradient),
        "MAX_THREADS": max_threads(kernel),
        **dict(kernel.settings),
    }
    code = "".join(f"#define {name} {value}\n" for name, value in definitions.items())
    included: set[str] = set()
    if formula and formula.source:
        code += with_headers("include/numbers.cuh", included)
        code += f'\n#line 1 "formula"\n{formula.source.cuda}'
    code += with_headers(f"{kernel.loop}.cu", included)
    code += f'\nstatic_assert(sizeof(Call) == {CALL.itemsize}, "records.cuh is out of date");\n'
    return Program(kernel.loop, "cuda", code)


cached_build = functools.cache(build)


def with_headers(file: str, included: set[str], folder: Path = SOURCES) -> str:
    """A file with its headers pasted in, because CuPy's cache does not notice when those change."""
    if file in included:
        return ""
    included.add(file)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate((folder / file).read_text("utf-8").splitlines(), 1):
        if header := re.fullmatch(r'#include "(.+)"', line):
            path = posixpath.join(posixpath.dirname(file), header[1])
            lines += [with_headers(path, included, folder), f'#line {number + 1} "{file}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)
