"""`python -m tests.real_cupy ARGUMENTS` is `python ARGUMENTS`, with an emulated GPU."""

import os
import sys

from tests.real_cupy.build import built

if __name__ == "__main__":
    paths = [str(built()), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
