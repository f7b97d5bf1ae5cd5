"""Which kernel a problem gets, and how its work is divided. Both GPU backends share this."""

import functools
from typing import NamedTuple

from rawmask._backends.rounding import divide_up, round_up
from rawmask._device import STATIC_SHARED, Grid, Properties
from rawmask._dtypes import DType
from rawmask._formulas import Formula
from rawmask._problem import Problem

WARP = 32
THREADS = 256
BLOCKS_PER_MULTIPROCESSOR = 32  # in a grid, at most: the last block adds up a sum from each

COUNTED_PER_WARP = 128  # at least; and a multiple of this, which keeps vectors aligned
MAX_SEQUENCE_PIECES = 256
WARP_ROW_BYTES = 4096  # longer rows get a block each
BYTES_PER_THREAD = 128  # of such a row
PIECE_BYTES = 16384  # of a split row, at least
SERIAL_CLASSES = 256  # that one thread adds up singly, at most, so that rounding stays small


def max_threads(dtype: DType | None) -> int:
    """A block's limit, which holds the kernels to 64 registers. float64 needs register pairs."""
    return 512 if dtype is not None and dtype.itemsize == 8 else 1024


def pixels_per_thread(dtype: DType) -> int:
    """In the columns loop. Eight half-precision ones would spill registers."""
    return 2 if dtype.itemsize == 8 else 4


class Kernel(NamedTuple):
    """What a kernel is specialised on."""

    loop: str
    formula: Formula | None = None
    dtype: DType | None = None
    gradient: bool = False


class Launch(NamedTuple):
    kernel: Kernel
    grid: Grid
    fields: dict[str, int]  # of the CALL record


class Plan(NamedTuple):
    forward: Launch  # the loss alone
    fused: Launch | None  # None for split rows, which take forward, then backward
    backward: Launch


def _power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def _blocks(items: int, per_block: int, device: Properties) -> int:
    limit = device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
    return max(1, min(divide_up(items, per_block), limit))


@functools.lru_cache(maxsize=512)
def plan_count(problem: Problem, device: Properties, aligned: bool) -> tuple[Launch, Launch]:
    sequences = max(1, problem.sequences)
    length = max(1, problem.size // sequences)
    mask = problem.layouts.get("mask")
    vectorised = (
        not (problem.classes or problem.sentinels or "sample_weight" in problem.layouts)
        and (mask is None or (aligned and mask.dtype.itemsize == 1 and mask.holds_vectors(16)))
        and (mask is None or sequences == 1 or length % 16 == 0)
    )
    warps = THREADS // WARP
    pieces = divide_up(device.multiprocessors * 8 * warps, sequences)
    if problem.sequences:
        pieces = min(pieces, MAX_SEQUENCE_PIECES)
    chunk = round_up(divide_up(length, pieces), COUNTED_PER_WARP * (16 if vectorised else 1))
    pieces = divide_up(length, chunk)
    blocks = _blocks(sequences * pieces, warps, device)
    fields: dict[str, int] = {
        "chunk": chunk, "pieces": pieces, "vectorised": vectorised, "partial_count": blocks,
    }  # fmt: skip
    return (
        Launch(Kernel("count"), Grid(blocks, THREADS), fields),
        Launch(Kernel("tally"), Grid(1, THREADS), fields),
    )


@functools.lru_cache(maxsize=512)
def plan_loop(problem: Problem, device: Properties, aligned: bool, upstream_varies: bool) -> Plan:
    """`aligned` says that the per-position arrays all start on a 16-byte boundary."""
    if not problem.classes:
        vectorised = aligned and not upstream_varies and _holds_plain_vectors(problem)
        width = 16 // problem.dtype.itemsize if vectorised else 1
        grid = Grid(_blocks(problem.size, 2 * width * THREADS, device), THREADS)
        return _three_passes("pointwise", problem, grid, {"vectorised": vectorised})

    pixels = pixels_per_thread(problem.dtype)
    if aligned and _holds_pixel_vectors(problem, pixels):
        grid = Grid(_blocks(problem.size, pixels * THREADS, device), THREADS)
        return _three_passes("columns", problem, grid, {})

    row_bytes = problem.classes * problem.dtype.itemsize
    is_very_long = row_bytes > max(device.shared_per_block, 2**16)
    if is_very_long and 0 < problem.size < device.multiprocessors:
        return _split_rows(problem, device)
    return _rows(problem, device)


def _three_passes(loop: str, problem: Problem, grid: Grid, fields: dict[str, int]) -> Plan:
    loss_only = Kernel(loop, problem.formula, problem.dtype)
    with_gradient = loss_only._replace(gradient=True)
    return Plan(
        Launch(loss_only, grid, fields),
        Launch(with_gradient, grid, fields),
        Launch(with_gradient, grid, {**fields, "replay": 1}),
    )


def _holds_plain_vectors(problem: Problem) -> bool:
    layouts, width = problem.layouts, 16 // problem.dtype.itemsize
    if problem.sequences or "sample_weight" in layouts or "pos_weight" in layouts:
        return False
    if mask := layouts.get("mask"):
        is_regular = mask.holds_vectors(width) or mask.repeats_over_vectors(width)
        if mask.dtype.itemsize != 1 or not is_regular:
            return False
    streams = [layouts[name] for name in ("input", "target") if name in layouts]
    return all(x.dtype == problem.dtype and x.holds_vectors(width) for x in streams)


def _holds_pixel_vectors(problem: Problem, pixels: int) -> bool:
    return (
        not problem.formula.weighs_classes
        and 1 < problem.classes <= SERIAL_CLASSES
        and problem.size % pixels == 0
        and all(problem.layouts[name].holds_vectors(pixels) for name in ("input", "gradient"))
    )


def _team(problem: Problem, device: Properties) -> int:
    row_bytes, most = problem.classes * problem.dtype.itemsize, max_threads(problem.dtype)
    if not problem.layouts["input"].has_contiguous_rows:
        # Neighbouring rows are adjacent in memory, so the fewer threads on each, the better.
        return min(_power_of_two(divide_up(problem.classes, SERIAL_CLASSES)), most)
    if row_bytes <= WARP_ROW_BYTES:
        return min(_power_of_two(divide_up(problem.classes, 4)), WARP)
    # Where two rows fit a multiprocessor, one block can read while the other writes.
    two_fit = 2 * (row_bytes + 2 * STATIC_SHARED) <= device.shared_per_multiprocessor
    return min(_power_of_two(divide_up(row_bytes, BYTES_PER_THREAD)), most // (1 + two_fit))


def _rows(problem: Problem, device: Properties) -> Plan:
    team = _team(problem, device)
    threads = THREADS if team <= WARP else team
    teams = threads // team
    grid = Grid(_blocks(problem.size, teams, device), threads)
    plan = _three_passes(
        "rows", problem, grid, {"team": team, "pieces": 1, "chunk": problem.classes}
    )
    if not problem.layouts["input"].has_contiguous_rows:
        return plan
    # A row may start anywhere in a vector. What does not fit is read a second time.
    whole_row = round_up((problem.classes - 1) * problem.dtype.itemsize + 16, 16)
    cache_bytes = min(whole_row, (device.shared_per_block - STATIC_SHARED) // teams // 16 * 16)
    fused = Launch(
        plan.backward.kernel,
        grid._replace(shared_bytes=teams * cache_bytes),
        {**plan.forward.fields, "cache_bytes": cache_bytes},
    )
    return plan._replace(fused=fused)


def _split_rows(problem: Problem, device: Properties) -> Plan:
    blocks = device.multiprocessors * max_threads(problem.dtype) // THREADS
    even_share = divide_up(problem.classes, divide_up(blocks, problem.size))
    chunk = max(round_up(even_share, 16), PIECE_BYTES // problem.dtype.itemsize)
    pieces = divide_up(problem.classes, chunk)
    grid = Grid(problem.size * pieces, THREADS)
    plan = _three_passes("rows", problem, grid, {"team": THREADS, "pieces": pieces, "chunk": chunk})
    forward = plan.forward._replace(kernel=Kernel("split_rows", problem.formula, problem.dtype))
    return Plan(forward, None, plan.backward)
