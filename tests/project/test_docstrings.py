import doctest
import importlib
import pkgutil

from rawmask import _losses


def test_the_examples_in_docstrings():
    names = [x.name for x in pkgutil.iter_modules(_losses.__path__)]
    results = [
        doctest.testmod(importlib.import_module(f"rawmask._losses.{name}")) for name in names
    ]
    assert sum(x.attempted for x in results) > 15 and not any(x.failed for x in results)
