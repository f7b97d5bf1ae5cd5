"""The two GPU backends, which differ in who compiles the kernels, and in which kernels there are.

A loss is one launch, whose last block adds up the total. The counting pass goes first only where
its result is needed: for the gradient of a mean, and for `sequence_mean`. Nothing here reads a
device value, and each call has scratch memory of its own.
"""

import functools
import math
from collections.abc import Callable

from rawmask._arrays.device import CupyDevice, Program, Properties, get_device
from rawmask._arrays.dtypes import FLOAT64
from rawmask._backends import allocate_gradient, allocate_saved, allocate_table, allocate_values
from rawmask._backends.gpu import cpp, kept_rows
from rawmask._backends.gpu.plan import (
    COUNT,
    TILE_ROWS,
    GpuPlan,
    Kernel,
    Pass,
    counts_in_vectors,
    is_worth_splitting,
    plan_for,
)
from rawmask._backends.gpu.table_plan import adding_plan, pointwise_plan, table_plan
from rawmask._problem.call import Call
from rawmask._problem.record import PARTIAL_WORDS, SCHEDULE, STATISTICS_FIELDS, WORD_OF, as_argument

Compiler = Callable[[Kernel, int], Program]  # for an architecture

COUNTING_WARPS = 8  # in a block
COUNTED_PER_WARP = 128  # at least; in vectors, 16 times as many
MAX_SEQUENCE_PIECES = 256

_INPUT, _TARGET, _MASK, _GRADIENT = (WORD_OF[x] for x in ("input", "target", "mask", "gradient"))
_SUMMARY, _VALUE, _TICKET = (WORD_OF[x] for x in ("summary", "value", "ticket"))
_PARTIALS, _PIECE_RESULTS = WORD_OF["partials"], WORD_OF["piece_results"]
_PIECES, _PIECE_LENGTH = WORD_OF["counting_pieces"], WORD_OF["counting_chunk"]
_IN_VECTORS = WORD_OF["counts_in_vectors"]


class GpuBackend:
    def __init__(self, name: str, compiler: Compiler, has_tuned_kernels: bool) -> None:
        self.name, self.has_tuned_kernels = name, has_tuned_kernels
        self.compiler = functools.cache(compiler)

    def count(self, call: Call, loss: str) -> None:
        if call.problem.table:
            return self._run_table(call)
        device = get_device()
        properties = device.properties()
        allocate_saved(call, labels=True, rows=False)
        call.record[_IN_VECTORS] = counts_in_vectors(call.problem, _is_aligned(call))
        grid = _prepare_counting(call, properties, later_blocks=0)
        program = self.compiler(COUNT, properties.architecture)
        device.launch(program, grid, (as_argument(call.record),))

    def forward(self, call: Call, with_gradient: bool, for_backward: bool) -> None:
        device = get_device()
        problem, properties = call.problem, device.properties()
        split_rows = _rows_to_split(call, properties)
        in_two_passes = with_gradient and split_rows > 0
        allocate_saved(call, labels=False, rows=for_backward or in_two_passes)
        if problem.formula.table:
            return self._run_table(call)
        if with_gradient:
            allocate_gradient(call)
        if problem.table and not problem.classes and self.has_tuned_kernels:
            return self._run_table(
                call, pointwise_plan(call, properties, with_gradient, _is_aligned(call))
            )
        if problem.table or problem.reduction == "none":
            allocate_values(call)
        pass_: Pass = "fused" if with_gradient and not in_two_passes else "loss"
        self._run(call, device, properties, pass_, split_rows)
        if in_two_passes:
            self._run(call, device, properties, "backward", split_rows)
        if problem.table:  # which adds up the values
            self._run_table(call)

    def backward(self, call: Call) -> None:
        device = get_device()
        allocate_gradient(call)
        if "fingerprint" in call.arrays:  # which the last block compares
            _attach_scratch(call, 0, 0)
        if call.problem.formula.table:
            return self._run_table(call, is_gradient=True)
        properties = device.properties()
        self._run(call, device, properties, "backward", _rows_to_split(call, properties))

    compact, take = staticmethod(kept_rows.compact), staticmethod(kept_rows.take)

    def _run_table(
        self, call: Call, plan: GpuPlan | None = None, is_gradient: bool = False
    ) -> None:
        """Each piece of a sample fills a table of its own, and a second launch adds those up."""
        device = get_device()
        properties = device.properties()
        plan = plan or table_plan(call, properties, is_gradient)
        launches = [(self.compiler, plan)]
        if not is_gradient:
            allocate_table(call)
            _attach_scratch(
                call, plan.max_blocks, plan.pieces * math.prod(call.arrays["table"].shape)
            )
            launches.append((cpp.cached_build, adding_plan(call, properties, plan.pieces)))
        for compiler, plan in launches:
            call.record[SCHEDULE] = plan.schedule
            program = compiler(plan.kernel, properties.architecture)
            grid = plan.max_blocks, plan.threads, plan.shared_bytes
            device.launch(program, grid, (as_argument(call.record),))

    def _run(
        self, call: Call, device: CupyDevice, properties: Properties, pass_: Pass, split_rows: int
    ) -> None:
        problem, size, record, aligned = call.problem, call.size, call.record, _is_aligned(call)
        kernel, threads, shared_bytes, per_block, max_blocks, pieces, record[SCHEDULE] = plan_for(
            problem,
            properties,
            pass_,
            self.has_tuned_kernels,
            aligned,
            size >= TILE_ROWS,
            split_rows,
        )
        blocks = -(-size * pieces // per_block)
        blocks = (blocks if blocks < max_blocks else max_blocks) or 1  # faster than `min`
        arguments, architecture = (as_argument(call.record),), properties.architecture
        if pass_ != "backward":
            record[_VALUE] = record[_VALUE] or record[_SUMMARY]
            if problem.reduction == "sequence_mean" or (
                pass_ == "fused"
                and problem.reduction == "mean"
                and not (call.has_denominator or problem.keeps_all)
            ):
                grid = _prepare_counting(call, properties, blocks)
                device.launch(self.compiler(COUNT, architecture), grid, arguments)
            else:
                _attach_scratch(call, blocks, split_rows * pieces * STATISTICS_FIELDS)
        device.launch(
            self.compiler(kernel, architecture), (blocks, threads, shared_bytes), arguments
        )


def _rows_to_split(call: Call, properties: Properties) -> int:
    are_few = call.size < properties.multiprocessors
    return call.size if are_few and is_worth_splitting(call.problem, properties) else 0


def _is_aligned(call: Call) -> bool:
    """Do the arrays that may move in vectors start on a 16-byte boundary?"""
    record = call.record
    addresses = record[_INPUT] | record[_GRADIENT]
    if not call.problem.classes:
        addresses |= record[_TARGET] | record[_MASK]
    elif not call.problem.formula.has_labels:
        addresses |= record[_TARGET]
    if call.problem.formula.masks_classes and any(call.problem.layouts["class_mask"].strides):
        addresses |= record[WORD_OF["class_mask"]]
    return addresses % 16 == 0


def _attach_scratch(call: Call, blocks: int, piece_words: int) -> None:
    """One allocation: the ticket, each block's partial sums, and the pieces' results."""
    record, partial_words = call.record, blocks * PARTIAL_WORDS
    call.scratch = scratch = call.library.empty((1 + partial_words + piece_words,), FLOAT64)
    record[_TICKET] = address = call.library.address_of(scratch)
    record[_PARTIALS] = address + 8
    record[_PIECE_RESULTS] = address + 8 * (1 + partial_words)


def _prepare_counting(
    call: Call, properties: Properties, later_blocks: int
) -> tuple[int, int, int]:
    """Returns its grid. The scratch also serves the next launch, which has `later_blocks`."""
    record = call.record
    blocks, piece_words, record[_IN_VECTORS], record[_PIECES], record[_PIECE_LENGTH] = (
        _divide_counting(call.size, call.sequences, record[_IN_VECTORS], properties.multiprocessors)
    )
    _attach_scratch(call, blocks if blocks > later_blocks else later_blocks, piece_words)
    return blocks, 32 * COUNTING_WARPS, 0


@functools.lru_cache(maxsize=512)
def _divide_counting(
    length: int, sequences: int, in_vectors: int, multiprocessors: int
) -> tuple[int, int, int, int, int]:
    most = all_warps = 8 * multiprocessors * COUNTING_WARPS
    if sequences:
        length //= sequences
        most = min(-(-all_warps // sequences), MAX_SEQUENCE_PIECES)
        in_vectors &= length % 16 == 0
    per_warp = 16 * COUNTED_PER_WARP if in_vectors else COUNTED_PER_WARP
    pieces = min(-(-length // per_warp), most) or 1
    piece_length = -(-length // (16 * pieces)) * 16  # which keeps vectors aligned
    blocks = -(-min((sequences or 1) * pieces, all_warps) // COUNTING_WARPS)
    return blocks, sequences * pieces if pieces > 1 else 0, in_vectors, pieces, piece_length
