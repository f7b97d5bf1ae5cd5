"""The library's messages in the command's own terms. Users' paths never pass through here."""

import re

_KEYWORDS = "axis|by_axis|ignore_index|ignore_value|sample_weight|reduction|backend|mask"
_CONTROLS = re.compile("[\\x00-\\x1f\\x7f-\\x9f\\u2028-\\u202e\\u2066-\\u2069]")
_ADVICE = {
    rf"\b({_KEYWORDS})=(?:'(\w+)'|(?=(\S)))": lambda m: (
        f"--{m[1].replace('_', '-')}{'' if m[3] == '.' else ' '}{m[2] or ''}"
    ),
    r"Pass target\.reshape\((.*)\)\.": r"Save the target with shape \1.",
    r"Pass (\w+)\.T\.": r"Save \1 transposed.",
    r"; to repeat a target on purpose, use broadcast_to": "",
    r"build a mask, for example with .*": "use --mask.",
    r" To pool batches, use merge\.| To weigh sequences, .*": "",
}


def in_flags(message: object) -> str:
    text = " ".join(str(message).splitlines())
    for pattern, replacement in _ADVICE.items():
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return text


def flag(name: str) -> str:
    return "TARGET" if name == "target" else f"--{name.replace('_', '-')}"


def printable(message: object) -> str:
    """On one line, and without what would steer a terminal. Names come from anybody's files."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(message))
