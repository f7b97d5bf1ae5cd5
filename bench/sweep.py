"""rawmask again, with each launch setting of its kernel changed in turn."""

from collections.abc import Iterator
from unittest import mock

from bench.contenders import Contender
from bench.graphs import Run
from rawmask._backends import gpu
from rawmask._backends.gpu import tuning
from rawmask._backends.gpu.plan import GpuPlan, plan_for


def _kernel_of(run: Run) -> str:
    plans: list[GpuPlan] = []

    def note(*arguments: object) -> GpuPlan:
        plans.append(plan_for(*arguments))
        return plans[-1]

    with mock.patch.object(gpu, "plan_for", note):
        run()
    return plans[-1].kernel.loop.removeprefix("split_")


def variants(ours: Contender) -> Iterator[Contender]:
    """They are for capturing: a graph keeps the settings that it was captured with."""
    kernel = _kernel_of(ours.run)
    for name, (_, others) in tuning.TABLE[kernel].items():
        for value in others:

            def run(setting: tuple[str, int] = (name, value)) -> tuple[object, ...]:
                plan_for.cache_clear()
                try:
                    with mock.patch.dict(tuning.SETTINGS[kernel], [setting]):
                        return ours.run()
                finally:
                    plan_for.cache_clear()

            yield ours._replace(name=f"{kernel}: {name}={value}", role="variant", run=run)
