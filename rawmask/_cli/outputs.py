"""A .npy file that is written a block at a time, and appears whole or not at all."""

import contextlib
import math
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib import format as npy

from rawmask._arrays.dtypes import DType
from rawmask._cli.stored import Block, FileError, offset_of
from rawmask._problem.layout import Shape, contiguous_strides


def check_paths(outputs: Sequence[str], inputs: Sequence[str]) -> None:
    if len({os.path.realpath(path) for path in outputs}) < len(outputs):
        raise FileError(f"{outputs[0]}: two outputs cannot share a file")
    for path in filter(os.path.exists, outputs):
        if any(os.path.samefile(path, other) for other in inputs):
            raise FileError(f"{path}: it is an input, and is never replaced")
        if not os.path.isfile(path):
            raise FileError(f"{path}: it is not a regular file")


class Output:
    """What is not written is 0. Until `publish`, only a hidden file beside `path` exists."""

    def __init__(
        self, path: str, shape: Shape, dtype: DType, cleanup: contextlib.ExitStack
    ) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype
        self.destination = os.path.realpath(path)  # through a link, as a plain write would go
        self.draft = os.path.join(
            os.path.dirname(self.destination), f".rawmask-{secrets.token_hex(6)}"
        )
        cleanup.callback(self._discard)
        with self._reporting():
            self.file = open(self.draft, "xb")
            if os.path.exists(self.destination):  # before anything private is written
                shutil.copymode(self.destination, self.draft)
                # Only some users may do this, and Windows has no owners of this kind.
                with contextlib.suppress(OSError, AttributeError):
                    os.chown(self.draft, -1, os.stat(self.destination).st_gid)
                    os.chown(self.draft, os.stat(self.destination).st_uid, -1)
            header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(self.file, header)
            self.offset = self.file.tell()
            self.file.truncate(self.offset + math.prod(shape) * dtype.itemsize)

    def write(self, block: Block, values: np.ndarray) -> None:
        values = values.astype(self.dtype, copy=False)
        strides = contiguous_strides(self.shape, self.dtype.itemsize)
        start = self.offset + offset_of([part.start for part in block], strides)
        # From the last axis that the block cuts, its elements are one run in the file.
        cuts = [axis for axis, size in enumerate(self.shape) if values.shape[axis] != size]
        cut = max(cuts, default=0)
        with self._reporting():
            for index in np.ndindex(values.shape[:cut]):
                self.file.seek(start + offset_of(index, strides[:cut]))
                self.file.write(values[index].tobytes())

    def complete(self) -> None:
        with self._reporting():
            self.file.flush()
            os.fsync(self.file.fileno())
            self.file.close()

    def publish(self) -> None:
        with self._reporting():
            os.replace(self.draft, self.destination)

    def _discard(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            self.file.close()
        with contextlib.suppress(OSError):
            os.unlink(self.draft)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(f"{self.path}: cannot be written: {error.strerror or error}") from None
