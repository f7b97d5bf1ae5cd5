"""The two GPU backends, which differ only in who compiles the kernels.

A loss takes three launches: count, tally, and its loop, whose last block adds up the total.
Nothing here reads a device value, and each call has scratch memory of its own.
"""

import functools
from collections.abc import Callable

import numpy as np

from rawmask._backends import (
    Outcome,
    counting_buffers,
    new_gradient,
    new_slopes,
    new_values,
    upstream_layout,
)
from rawmask._backends.gpu.plan import Kernel, Launch, Plan, plan_count, plan_loop
from rawmask._device import Array, Program, get_device
from rawmask._layout import encode
from rawmask._problem import Call
from rawmask._record import CALL, PARTIAL_WORDS, STATISTICS_FIELDS, set_fields, set_operand

Compiler = Callable[[Kernel, int], Program]  # for an architecture

_AS_ONE_VALUE = np.dtype((np.void, CALL.itemsize))
_STREAMED = ("input", "target", "mask", "gradient")


class _Run:
    """One call's record, and the arrays that it points to."""

    def __init__(self, call: Call, compiler: Compiler) -> None:
        self.call, self.compiler, self.device = call, compiler, get_device()
        self.properties = self.device.properties()
        self.record = call.new_record(call.problem.record)
        self.addresses: dict[str, int] = {}
        self.reads: list[Array] = []
        self.writes: list[Array] = []
        self.attach(call.arrays, self.reads)

    def attach(self, arrays: dict[str, Array], role: list[Array]) -> None:
        for name, array in arrays.items():
            if array is not None:
                self.addresses[name] = array.data.ptr
                role.append(array)

    def count(self) -> dict[str, Array]:
        problem, xp = self.call.problem, self.device.xp
        saved = counting_buffers(xp, problem)
        self.attach(saved, self.writes)
        count, tally = plan_count(problem, self.properties, self._aligned("mask"))
        scratch = {"partials": xp.empty(count.grid.blocks * PARTIAL_WORDS, np.float64)}
        if problem.sequences and count.fields["pieces"] > 1:
            scratch["piece_results"] = xp.empty(
                (problem.sequences, count.fields["pieces"]), np.float64
            )
        self.attach(scratch, self.writes)
        self.launch(count)
        self.launch(tally)
        return saved

    def plan(self, upstream: Array | None) -> Plan:
        problem = self.call.problem
        streamed = ("input", "gradient") if problem.classes else _STREAMED
        varies = upstream is not None and upstream.size > 1 and any(upstream.strides)
        return plan_loop(problem, self.properties, self._aligned(*streamed), varies)

    def launch(self, launch: Launch) -> None:
        record = self.record[:]
        set_fields(record, self.addresses)
        set_fields(record, launch.fields)
        program = self.compiler(launch.kernel, self.properties.architecture)
        arguments = [np.frombuffer(record, _AS_ONE_VALUE)]
        self.device.launch(program, launch.grid, tuple(arguments))

    def _aligned(self, *names: str) -> bool:
        return all(self.addresses.get(name, 0) % 16 == 0 for name in names)


class GpuBackend:
    def __init__(self, name: str, compiler: Compiler) -> None:
        self.name, self.compiler = name, functools.cache(compiler)

    def count(self, call: Call, loss: str) -> Outcome:
        with get_device().beside(call.arrays["input"]):
            saved = _Run(call, self.compiler).count()
        return Outcome(saved)

    def forward(self, call: Call, grad_out: Array | None, for_backward: bool) -> Outcome:
        problem, xp = call.problem, get_device().xp
        with get_device().beside(call.arrays["input"]):
            run, values, gradient = _Run(call, self.compiler), new_values(xp, problem), grad_out
            if call.settings.grad and grad_out is None:
                gradient = new_gradient(xp.empty, problem)
            saved = run.count()
            run.attach({"values": values, "gradient": gradient}, run.writes)

            plan = run.plan(call.arrays.get("upstream"))
            launches = [plan.forward]
            if call.settings.grad:
                launches = [plan.fused] if plan.fused else [plan.forward, plan.backward]
            blocks = plan.forward.grid.blocks
            scratch = {"partials": xp.empty(blocks * PARTIAL_WORDS, np.float64)}
            if plan.fused is None:
                scratch["piece_results"] = xp.empty((blocks, STATISTICS_FIELDS), problem.real)
            if problem.classes and (for_backward or plan.backward in launches):
                scratch["slopes"] = saved["slopes"] = new_slopes(xp, problem)
            run.attach(scratch, run.writes)
            for launch in launches:
                run.launch(launch)
        return Outcome(saved, values, gradient)

    def backward(self, call: Call, outcome: Outcome, upstream: Array) -> Array:
        with get_device().beside(upstream):
            run = _Run(call, self.compiler)
            gradient = new_gradient(get_device().xp.empty, call.problem)
            set_operand(run.record, "upstream", encode(upstream_layout(call.problem, upstream)))
            run.attach({**outcome.saved, "upstream": upstream}, run.reads)
            run.attach({"gradient": gradient}, run.writes)
            run.launch(run.plan(upstream).backward)
        return gradient
