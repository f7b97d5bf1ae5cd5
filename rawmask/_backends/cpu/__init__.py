"""The CPU backend: a counting pass, then one loop over the kept positions."""

import array

import numpy as np

from rawmask._arrays.placement import address_of
from rawmask._backends import allocate_gradient, allocate_saved, allocate_table, allocate_values
from rawmask._backends.cpu import bad_data, count, kept_rows, table, threads
from rawmask._backends.cpu.compiler import Compiled, compiled
from rawmask._backends.cpu.plan import Chunks, CpuPlan, plan_for
from rawmask._backends.cpu.storage import STORAGES
from rawmask._problem.call import Call
from rawmask._problem.record import COUNT, SCHEDULE, WEIGHT, WORD_OF

_ONE_WORD = array.array("q", [0])  # such an array is quicker to make than NumPy's
_PARTIALS, _COUNTS_IN_LOOP = WORD_OF["partials"], WORD_OF["counts_in_loop"]
_WEIGHTS = {"sample_weight", "class_weight"}
_VALUE, _SUMMARY, _GRADIENT = (WORD_OF[name] for name in ("value", "summary", "gradient"))


class CpuBackend:
    name = "cpu"
    compact, take = staticmethod(kept_rows.compact), staticmethod(kept_rows.take)

    def count(self, call: Call, loss: str) -> None:
        allocate_saved(call, labels=True, rows=False)
        if bad := _count(call, _start(call), is_alone=True):
            raise bad_data.explain(call, bad - 1, loss)
        bad_data.check_factors(call, loss)
        _conclude_table(call)

    def forward(self, call: Call, with_gradient: bool, for_backward: bool) -> None:
        formula, arrays, record = call.problem.formula, call.arrays, call.record
        allocate_saved(call, labels=True, rows=for_backward)
        if call.problem.reduction == "none":
            allocate_values(call)
        has_callers_gradient = "gradient" in arrays
        plan = _start(call, with_gradient)
        has_factors = "class_weight" in arrays or "denominator" in arrays or call.problem.table
        needs_count = with_gradient or (for_backward and "labels" in arrays)
        record[_COUNTS_IN_LOOP] = counts_later = plan.loop_can_count and not needs_count
        bad = 0 if call.is_counted or counts_later else _count(call, plan)
        if has_factors and not (bad or counts_later):
            bad_data.check_factors(call, formula.loss)
        is_unsure = (
            formula.has_domain or formula.is_soft or formula.masks_classes or formula.has_weight
        )
        if is_unsure and (bad or has_callers_gradient):
            # Only the loop can see this bad data, so it runs once without writing a gradient.
            gradient, record[_GRADIENT] = record[_GRADIENT], 0
            bad = _loop_and_finish(call, plan, is_trial=True)
            record[_GRADIENT] = gradient
        if bad := bad or _loop_and_finish(call, plan):
            raise bad_data.explain(call, bad - 1, formula.loss)
        if has_factors and counts_later:
            bad_data.check_factors(call, formula.loss)
        _conclude_table(call)

    def backward(self, call: Call) -> None:
        plan = _start(call, with_gradient=True)
        call.record[WORD_OF["is_backward"]] = 1
        _run(call, plan.compiled_loop, plan.summing, False)


def _start(call: Call, with_gradient: bool = False) -> CpuPlan:
    """Complete the call's arrays and its record."""
    plan, record = plan_for(call.problem, call.size, call.sequences, call.samples), call.record
    record[SCHEDULE] = plan.schedule
    if with_gradient:
        is_new = plan.zeros_are_free and "gradient" not in call.arrays
        allocate_gradient(call, zeros := call.library.lazy_zeros if is_new else None)
        record[WORD_OF["is_cleared"]] = zeros is not None  # so masked rows are not written
    if call.problem.table and "table" not in call.arrays:
        allocate_table(call)
        call.library.view(call.arrays["table"])[...] = 0
    call.scratch = partials = _ONE_WORD * plan.partial_words
    record[_PARTIALS] = partials.buffer_info()[0]
    record[_VALUE] = record[_VALUE] or record[_SUMMARY]
    return plan


def _run(call: Call, loop: Compiled, chunks: Chunks, fills_table: bool) -> None:
    """Each chunk fills a table of its own. They are added in order."""
    if call.problem.table:
        pieces = np.zeros((chunks.number, *call.problem.table_shape))
        call.record[WORD_OF["piece_results"]] = address_of(pieces)
    threads.run(loop, call.record, chunks.number, chunks.elements)
    if (
        fills_table
        and call.problem.table
        and (sums := call.library.view(call.arrays["table"])).size
    ):
        pieces = pieces.reshape(len(sums), len(pieces) // len(sums), *sums.shape[1:])
        with np.errstate(invalid="ignore"):
            sums += pieces.sum(axis=1)
        if call.problem.formula.by_index and not call.arrays.keys() & _WEIGHTS:
            sums[:, WEIGHT] = sums[:, COUNT]


def _conclude_table(call: Call) -> None:
    if "results" in call.arrays:
        problem = call.problem
        loop = table.conclude_indices if problem.formula.by_index else table.conclude_dice
        compiled(loop, None, STORAGES[problem.real.name])(call.record.buffer_info()[0], 0, 1)


def _count(call: Call, plan: CpuPlan, is_alone: bool = False) -> int:
    """Returns 1 + the first bad position, or 0."""
    loop = plan.counting_loop(is_alone) if is_alone else plan.compiled_count
    _run(call, loop, plan.counting, call.problem.formula.by_index)
    return compiled(count.add_chunks)(call.record.buffer_info()[0], 0, plan.counting.number)


def _loop_and_finish(call: Call, plan: CpuPlan, is_trial: bool = False) -> int:
    """Returns 1 + the first bad position, or 0."""
    _run(call, plan.compiled_loop, plan.summing, not is_trial)
    return compiled(count.add_chunks)(call.record.buffer_info()[0], 1, plan.summing.number)
