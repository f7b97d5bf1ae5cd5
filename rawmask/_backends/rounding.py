"""Integer division that rounds up, for dividing work into parts."""


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return divide_up(a, multiple) * multiple
