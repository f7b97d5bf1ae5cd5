import doctest
import importlib
import pkgutil

import rawmask


def test_the_examples_in_docstrings():
    names = [
        x.name
        for x in pkgutil.iter_modules(rawmask.__path__)
        if x.name[0] == "_" and x.name[1] != "_"
    ]
    results = [doctest.testmod(importlib.import_module(f"rawmask.{name}")) for name in names]
    assert sum(x.attempted for x in results) > 15 and not any(x.failed for x in results)
