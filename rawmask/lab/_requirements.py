"""What the lab needs beyond a plain install."""

import sys
from importlib.util import find_spec


def require_extra() -> None:
    if sys.platform != "linux":
        raise ImportError("the lab runs only on Linux. On Windows, use WSL.")
    if not find_spec("numba_cuda"):
        raise ImportError("the lab needs NVIDIA's compilers: pip install 'rawmask[lab]'")
