"""The library's messages in the command's own terms."""

import re

from rawmask._arrays.errors import Advice, Finding, Keyword, parts_of

_CONTROLS = re.compile("[\\x00-\\x1f\\x7f-\\x9f\\u2028-\\u202e\\u2066-\\u2069]")


def in_flags(message: BaseException | Finding | str) -> str:
    return " ".join("".join(map(_reworded, parts_of(message))).splitlines())


def _reworded(part: str) -> str:
    if not isinstance(part, Keyword):
        return part.for_files if isinstance(part, Advice) else part
    if part.value is False:
        return flag(f"no_{part.name}")
    return flag(part.name) if part.value is ... else f"{flag(part.name)} {part.value!s}"


def flag(name: str) -> str:
    return "TARGET" if name == "target" else f"--{name.replace('_', '-')}"


def printable(message: object) -> str:
    """On one line, and without what would steer a terminal. Names come from anybody's files."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(message))
