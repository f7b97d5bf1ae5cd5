"""How the kernels that fill a table divide their work: those of `by_axis` and of Dice."""

from rawmask._arrays.device import STATIC_SHARED, Properties
from rawmask._backends.gpu.plan import WARP, GpuPlan, Kernel, holds_plain_vectors, power_of_two
from rawmask._backends.gpu.tuning import SETTINGS
from rawmask._backends.rounding import divide_up, round_up
from rawmask._problem.call import Call
from rawmask._problem.catalogue import CATALOGUE, variant
from rawmask._problem.record import DICE_FIELDS, WORD_OF, schedule

LEAST_TERMS = 128  # of each entry in a piece's table, which so adds few bytes to each position's
PIXEL_REALS = DICE_FIELDS + 1  # what the Dice kernel keeps of each pixel, besides its terms

_RUN = WORD_OF["index_run"]
_INDICES = variant(CATALOGUE["masked_mean"], by_index=True, float_labels=True)


def table_plan(call: Call, device: Properties, is_gradient: bool) -> GpuPlan:
    """Here `max_blocks` is the grid's size, and `pieces` counts those of one sample."""
    planner = _dice if call.problem.by_axis is None else _by_index
    return planner(call, device, is_gradient)


def _fields(call: Call, is_gradient: bool = False) -> dict[str, int]:
    return {"is_backward": is_gradient, "is_counted": call.is_counted, "samples": call.samples}


def _dice(call: Call, device: Properties, is_gradient: bool) -> GpuPlan:
    problem = call.problem
    settings = SETTINGS["dice"]
    room = device.shared_per_block - STATIC_SHARED
    classes, size, threads = problem.classes, problem.real.itemsize, settings["threads"]
    group = min(power_of_two(divide_up(threads * classes * size, settings["tile_bytes"])), WARP)
    # An odd multiple of the group, so that a warp's lanes meet different banks of shared memory.
    row_bytes = (divide_up(classes, group) | 1) * group * size
    while threads // group * (row_bytes + PIXEL_REALS * size) > room:
        threads //= 2
    pixels = threads // group
    tile_bytes = pixels * (row_bytes + PIXEL_REALS * size)  # a multiple of 8
    slices = min(max(threads // classes, 1), pixels)
    sum_bytes = 0 if is_gradient else 8 * DICE_FIELDS * slices * classes
    sum_bytes *= tile_bytes + sum_bytes <= room

    most = settings["waves"] * device.multiprocessors
    chunk = round_up(max(divide_up(call.size, most), 8 * classes), pixels)
    pieces = divide_up(call.size // max(call.samples, 1), chunk)
    is_packed = all(problem.layouts[x].is_packed(classes) for x in ("input", "gradient"))
    macros = ("THREADS", threads), ("GROUP", group), ("IS_PACKED", int(is_packed and group < 8))
    fields = {"group": group, "group_cache_bytes": row_bytes, "slices": slices, "chunk": chunk}
    return GpuPlan(
        Kernel("dice", problem.formula, problem.dtype, is_gradient, macros),
        threads,
        tile_bytes + sum_bytes,
        0,
        min(call.samples * pieces, most) or 1,
        pieces,
        schedule(pieces=pieces, sums_on_chip=sum_bytes > 0, **fields, **_fields(call, is_gradient)),
    )


def _by_index(call: Call, device: Properties, is_gradient: bool) -> GpuPlan:
    problem = call.problem
    kernel = Kernel("by_index", _INDICES, problem.real)
    if problem.formula.kernel:
        kernel = Kernel(problem.formula.kernel, problem.formula, problem.dtype, is_gradient)
    return _in_pieces(call, device, kernel, 1, is_gradient)


def pointwise_plan(call: Call, device: Properties, with_gradient: bool, aligned: bool) -> GpuPlan:
    """The C++ adds up each index's losses as it computes them."""
    problem, width = call.problem, 16 // call.problem.dtype.itemsize
    in_vectors = aligned and holds_plain_vectors(problem) and call.record[_RUN] % width == 0
    macros = (("FILLS_TABLE", 1),)
    kernel = Kernel("pointwise", problem.formula, problem.dtype, with_gradient, macros)
    return _in_pieces(call, device, kernel, width if in_vectors else 1, False)


def _in_pieces(
    call: Call, device: Properties, kernel: Kernel, width: int, is_gradient: bool
) -> GpuPlan:
    """A thread takes `width` adjacent positions at a time."""
    samples, indices = call.samples, call.problem.table_shape[1]
    threads = SETTINGS["by_index"]["threads"]
    most = SETTINGS["by_index"]["waves"] * device.multiprocessors
    group = min(power_of_two(call.record[_RUN] // width), WARP)
    chunk = group * max(divide_up(call.size, most * threads), divide_up(LEAST_TERMS, group), width)
    pieces = divide_up(call.size // max(samples * indices, 1), chunk)
    blocks = min(divide_up(samples * pieces * indices * group, threads), most) or 1
    fields = _fields(call, is_gradient) | {"vectorised": width > 1}
    return GpuPlan(
        kernel,
        threads,
        0,
        0,
        blocks,
        pieces,
        schedule(pieces=pieces, chunk=chunk, group=group, **fields),
    )


def adding_plan(call: Call, device: Properties, pieces: int) -> GpuPlan:
    """For the kernel that adds up the pieces' tables."""
    problem, threads = call.problem, SETTINGS["by_index"]["threads"]
    formula = variant(CATALOGUE["dice_loss"]) if problem.formula.table else _INDICES
    group = power_of_two(divide_up(pieces, 4))
    group = threads if group > WARP else group
    blocks = divide_up(call.samples * problem.table_shape[1] * group, threads)
    blocks = min(blocks, SETTINGS["by_index"]["waves"] * device.multiprocessors) or 1
    plan = schedule(pieces=pieces, group=group, **_fields(call))
    return GpuPlan(Kernel("table", formula, problem.real), threads, 0, 0, blocks, pieces, plan)
