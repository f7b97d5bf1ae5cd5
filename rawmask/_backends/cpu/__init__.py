"""The CPU backend: a counting pass, then one loop over the kept positions."""

import numpy as np

from rawmask._backends import allocate_saved, allocate_values, new_gradient
from rawmask._backends.cpu import bad_data, count, threads
from rawmask._backends.cpu.compiler import compiled
from rawmask._backends.cpu.plan import CpuPlan, plan_for
from rawmask._problem.call import Call
from rawmask._problem.record import SCHEDULE, WORD_OF

_VALUE, _SUMMARY, _GRADIENT = (WORD_OF[name] for name in ("value", "summary", "gradient"))


class CpuBackend:
    name = "cpu"

    def count(self, call: Call, loss: str) -> None:
        allocate_saved(call, np.empty, labels=True, slopes=False)
        if bad := _count(call, _start(call)):
            raise bad_data.explain(call, bad - 1, loss)

    def forward(self, call: Call, with_gradient: bool, for_backward: bool) -> None:
        formula, arrays, record = call.problem.formula, call.arrays, call.record
        allocate_saved(call, np.empty, labels=True, slopes=for_backward)
        allocate_values(call, np.empty)
        has_callers_gradient = "gradient" in arrays
        plan = _start(call, with_gradient)
        bad = _count(call, plan)
        if (formula.unit_target or formula.is_soft or formula.masks_classes) and (
            bad or has_callers_gradient
        ):
            # Only the loop can see this bad data, so it runs once without writing a gradient.
            gradient, record[_GRADIENT] = record[_GRADIENT], 0
            bad = _loop_and_finish(call, plan)
            record[_GRADIENT] = gradient
        if bad := bad or _loop_and_finish(call, plan):
            raise bad_data.explain(call, bad - 1, formula.loss)

    def backward(self, call: Call) -> None:
        plan = _start(call, with_gradient=True)
        call.record[WORD_OF["is_backward"]] = 1
        _loop(call, plan)


def _start(call: Call, with_gradient: bool = False) -> CpuPlan:
    """Complete the call's arrays and its record."""
    plan, record = plan_for(call.problem, call.size, call.sequences), call.record
    record[SCHEDULE] = plan.schedule
    if with_gradient and "gradient" not in call.arrays:
        call.attach("gradient", new_gradient(call, np.zeros if plan.zeros_are_free else np.empty))
        record[WORD_OF["is_cleared"]] = plan.zeros_are_free  # so masked rows are not written
    call.attach("partials", np.empty(plan.partial_words))
    record[_VALUE] = record[_VALUE] or record[_SUMMARY]
    return plan


def _count(call: Call, plan: CpuPlan) -> int:
    """Returns 1 + the first bad position, or 0."""
    (address, _), (_, chunks, elements) = call.record.buffer_info(), plan.counting
    threads.run(compiled(count.count_chunks), address, chunks, elements)
    return compiled(count.add_chunks)(address, 0, chunks)


def _loop(call: Call, plan: CpuPlan) -> None:
    _, chunks, elements = plan.summing
    threads.run(plan.compiled_loop, call.record.buffer_info()[0], chunks, elements)


def _loop_and_finish(call: Call, plan: CpuPlan) -> int:
    """Returns 1 + the first bad position, or 0."""
    _loop(call, plan)
    return compiled(count.add_chunks)(call.record.buffer_info()[0], 1, plan.summing.number)
