"""Reading a member of a zip archive, which can only be read forwards, and is checked at its end."""

import functools
import shutil
import tempfile
import zipfile
from contextlib import ExitStack
from typing import IO, Any

_STEP = 2**20  # bytes


def open_archive(file: IO[bytes], files: ExitStack) -> zipfile.ZipFile:
    try:
        archive = files.enter_context(zipfile.ZipFile(file))
    except zipfile.BadZipFile:
        raise ValueError("the archive is truncated or damaged") from None
    if min((x.header_offset for x in archive.infolist()), default=0) > 0:
        raise ValueError("it holds several archives, saved one after another. Give each a file")
    if len(set(archive.namelist())) < len(archive.namelist()):
        raise ValueError("it holds several arrays of one name. Give each a name or a file")
    return archive


@functools.cache
def check_archive(path: str, version: object) -> None:
    """PyTorch maps its archives without looking at their checksums, which it may leave 0.

    A shard is opened several times, but checked once for each `version` of its file.
    """
    with zipfile.ZipFile(path) as archive:
        for entry in (x for x in archive.infolist() if x.CRC):
            with archive.open(entry) as member:
                while member.read(_STEP):
                    pass


class Member:
    """A step back would start again from the top, so then it is unpacked into a temporary file."""

    def __init__(self, member: IO[bytes], files: ExitStack) -> None:
        self.member, self.files = member, files
        self.unpacked: IO[bytes] | None = None

    def seek(self, offset: int) -> None:
        if not self.unpacked and offset < self.member.tell():
            self.unpacked = self.files.enter_context(tempfile.TemporaryFile())
            self.member.seek(0)
            shutil.copyfileobj(self.member, self.unpacked, _STEP)
        if self.unpacked:
            self.unpacked.seek(offset)
            return
        # The member's own seek may skip the checksum.
        while self.member.read(min(offset - self.member.tell(), _STEP)):
            pass

    def readinto(self, buffer: Any) -> int:
        return (self.unpacked or self.member).readinto(buffer)  # type: ignore[attr-defined]

    def finish(self) -> None:
        while self.member.read(_STEP):
            pass
