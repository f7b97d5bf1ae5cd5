"""The CPU backend: count, tally, one loop, finish."""

import ctypes

import numpy as np

from rawmask._backends import (
    Outcome,
    counting_buffers,
    new_gradient,
    new_slopes,
    new_values,
    upstream_layout,
)
from rawmask._backends.cpu import bad_data, count, threads
from rawmask._backends.cpu.compiler import kernel
from rawmask._backends.cpu.plan import plan_for
from rawmask._layout import encode
from rawmask._problem import Call
from rawmask._record import WORD_OF, set_fields, set_operand

_read_address = ctypes.c_ssize_t.from_address
_DATA_OFFSET = object.__basicsize__


class _Run:
    """One call's record, and the arrays that it points to."""

    def __init__(self, call: Call, saved: dict[str, np.ndarray]) -> None:
        self.plan = plan_for(call.problem)
        self.record = call.new_record(self.plan.record)
        self.address, _ = self.record.buffer_info()
        self.partials = np.empty(self.plan.partial_words)
        self.attach({**call.arrays, **saved, "partials": self.partials})

    def attach(self, arrays: dict[str, np.ndarray | None]) -> None:
        # What NumPy's C macro PyArray_DATA reads. `array.ctypes` takes six times as long.
        for name, array in arrays.items():
            if array is not None:
                self.record[WORD_OF[name]] = _read_address(id(array) + _DATA_OFFSET).value

    def new_gradient(self) -> np.ndarray:
        if not self.plan.zeros_are_free:
            return new_gradient(np.empty, self.plan.problem)
        set_fields(self.record, {"is_cleared": 1})  # so masked rows are not written either
        return new_gradient(np.zeros, self.plan.problem)

    def count(self) -> int:
        """Returns 1 + the first bad position, or 0."""
        _, chunks, elements = self.plan.counting
        threads.run(kernel(count.count_chunks), self.address, chunks, elements)
        return kernel(count.tally)(self.address, 0, chunks)

    def loop(self) -> None:
        _, chunks, elements = self.plan.summing
        threads.run(self.plan.kernel, self.address, chunks, elements)

    def loop_and_finish(self) -> int:
        """Returns 1 + the first bad position, or 0."""
        self.loop()
        return kernel(count.finish)(self.address, 0, self.plan.summing.number)


class CpuBackend:
    name = "cpu"

    def count(self, call: Call, loss: str) -> Outcome:
        saved = counting_buffers(np, call.problem)
        if bad := _Run(call, saved).count():
            raise bad_data.explain(call, bad - 1, loss)
        return Outcome(saved)

    def forward(self, call: Call, grad_out: np.ndarray | None, for_backward: bool) -> Outcome:
        problem, formula = call.problem, call.problem.formula
        saved = counting_buffers(np, problem)
        if for_backward and plan_for(problem).saves_slopes:
            saved["slopes"] = new_slopes(np, problem)
        run = _Run(call, saved)
        bad = run.count()
        if (formula.unit_target or formula.is_soft) and (bad or grad_out is not None):
            # Only the loop can see this bad data, so it runs once without writing anything.
            bad = run.loop_and_finish()

        if not bad:
            values = new_values(np, problem)
            gradient = run.new_gradient() if call.settings.grad and grad_out is None else grad_out
            run.attach({"values": values, "gradient": gradient})
            bad = run.loop_and_finish()
        if bad:
            raise bad_data.explain(call, bad - 1, formula.loss)
        return Outcome(saved, values, gradient)

    def backward(self, call: Call, outcome: Outcome, upstream: np.ndarray) -> np.ndarray:
        run = _Run(call, outcome.saved)
        gradient = run.new_gradient()
        set_operand(run.record, "upstream", encode(upstream_layout(call.problem, upstream)))
        set_fields(run.record, {"replay": 1})
        run.attach({"upstream": upstream, "gradient": gradient})
        run.loop()
        return gradient
