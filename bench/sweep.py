"""rawmask again, with each launch setting of its kernels changed in turn."""

import functools
import re
from collections.abc import Iterator
from unittest import mock

from bench.contenders import Contender
from bench.graphs import Run
from rawmask._arrays.device import get_device
from rawmask._backends.gpu import tuning
from rawmask._backends.gpu.plan import plan_for


def _kernels_of(run: Run) -> list[str]:
    """Those that it launches, by their names in the table of settings."""
    device = get_device()
    with mock.patch.object(device, "launch", wraps=device.launch) as launch:
        run()
    names = " ".join(call.args[0].name for call in launch.call_args_list)
    names = names.replace("sigmoid_dice", "by_index").replace("split_", "")
    return [x for x in tuning.TABLE if re.search(rf"\b(rawmask_)?{x}(\b|_)", names)]


def variants(ours: Contender) -> Iterator[Contender]:
    """They are for capturing: a graph keeps the settings that it was captured with."""
    for kernel in _kernels_of(ours.run):
        for name, (_, others) in tuning.TABLE[kernel].items():
            for value in others:
                run = functools.partial(_with_setting, ours.run, kernel, name, value)
                yield ours._replace(name=f"{kernel}: {name}={value}", role="variant", run=run)


def _with_setting(run: Run, kernel: str, name: str, value: int) -> tuple[object, ...]:
    plan_for.cache_clear()
    try:
        with mock.patch.dict(tuning.SETTINGS[kernel], {name: value}):
            return run()
    finally:
        plan_for.cache_clear()
