"""How the kernels that fill a table divide their work: those of `by_axis` and of Dice."""

import math

from rawmask._arrays.device import STATIC_SHARED, Properties
from rawmask._backends.gpu.plan import WARP, GpuPlan, Kernel, power_of_two
from rawmask._backends.rounding import divide_up, round_up
from rawmask._problem.call import Call
from rawmask._problem.catalogue import CATALOGUE, variant
from rawmask._problem.record import schedule

THREADS, DICE_THREADS = 256, 128
BLOCKS = 8  # for each multiprocessor
LEAST_TERMS = 32  # of each entry in a piece's table, which so takes about a byte a position


def table_plan(call: Call, device: Properties, is_gradient: bool, is_counted: bool) -> GpuPlan:
    """Here `max_blocks` is the grid's size, and `pieces` counts those of one sample."""
    problem, samples, most = call.problem, call.samples, BLOCKS * device.multiprocessors
    formula, indices, length = problem.formula, problem.table[1], call.size // max(samples, 1)
    fields, shared_bytes = {"is_backward": is_gradient, "is_counted": is_counted}, 0
    if problem.by_axis is None:
        kernel, threads = Kernel("dice", formula, problem.dtype, is_gradient), DICE_THREADS
        chunk = round_up(max(divide_up(call.size, most), 8 * indices), threads)
        pieces = divide_up(length, chunk)
        blocks, shared_bytes = samples * pieces, threads * (5 * problem.real.itemsize + 4)
        cache_bytes = threads * indices * problem.dtype.itemsize
        cache_bytes *= shared_bytes + cache_bytes <= device.shared_per_block - STATIC_SHARED
        plan = schedule(pieces=pieces, chunk=chunk, cache_bytes=cache_bytes, **fields)
        return GpuPlan(
            kernel, threads, shared_bytes + cache_bytes, 0, min(blocks, most) or 1, pieces, plan
        )

    kernel = Kernel("by_index", variant(CATALOGUE["masked_mean"], by_index=True), problem.real)
    if formula.has_overlaps:
        kernel = Kernel("sigmoid_dice", formula, problem.dtype, is_gradient)
    group = min(power_of_two(math.prod(call.positions[problem.by_axis + 1 :])), WARP)
    chunk = group * max(divide_up(call.size, most * THREADS), divide_up(LEAST_TERMS, group))
    pieces = divide_up(length // max(indices, 1), chunk)
    blocks = divide_up(call.size if is_gradient else samples * pieces * indices * group, THREADS)
    plan = schedule(pieces=pieces, chunk=chunk, group=group, **fields)
    return GpuPlan(kernel, THREADS, 0, 0, min(blocks, most) or 1, pieces, plan)
