"""Every Python snippet in the README and the docs runs. A page's snippets share their names."""

import contextlib
import re
import sys
from pathlib import Path

import pytest

import rawmask as rm
from tests import backends
from tests.emulator import emulated_gpu

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_snippets(page, monkeypatch, capsys):
    """A `print(...)  # text` must print that text."""
    snippets = re.findall(
        r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )
    for package in ("torch", "dask", "jax", "transformers", "xarray", "pandas", "scipy"):
        if any(f"import {package}" in snippet for snippet in snippets):
            pytest.importorskip(package)
    with contextlib.ExitStack() as stack:
        if any("import cupy" in snippet for snippet in snippets) and not backends.REAL:
            pytest.importorskip("numba_cuda")
            monkeypatch.setitem(sys.modules, "cupy", stack.enter_context(emulated_gpu()).cupy)
        names = {"__name__": "__main__"}
        for snippet in snippets:
            exec(compile(snippet, page.name, "exec"), names)
            promised = re.findall(r"^\s*print\(.*\)  # (.*)", snippet, re.MULTILINE)
            assert capsys.readouterr().out.splitlines() == promised


@each_page
def test_links_and_paths(page):
    text = page.read_text("utf-8")
    links = [page.parent / x for x in re.findall(r"\]\(([^)#:]+)[)#]", text)]
    paths = [
        ROOT / x for x in re.findall(r"`((?:rawmask|cuda|tests|bench|examples)/[\w./]*)`", text)
    ]
    assert not [x for x in links + paths if not x.exists()]


def test_every_public_name_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert not [name for name in rm.__all__ if not re.search(rf"[`.]{name}\b", text)]
