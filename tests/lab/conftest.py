import pytest

from tests import backends

collect_ignore_glob = [] if backends.EMULATED else ["test_*.py"]


@pytest.fixture
def cp():
    from rawmask.lab import emulated_gpu

    with emulated_gpu() as gpu:
        yield gpu.cupy
