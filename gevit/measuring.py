"""Time and peak memory of a call."""

import os
import statistics
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def median_seconds(function: Callable[[], object], device: torch.device, budget: float) -> float:
    """Over as many calls as fit in `budget` seconds, and at least one."""
    times: list[float] = []
    while not times or sum(times) < budget:
        started = time.perf_counter()
        function()
        finish(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """The most that torch's allocator holds during a call, beyond what it held before.

    The kernels take their scratch from torch, so it is counted.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would announce each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]  # type: ignore[union-attr]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    import psutil

    return psutil.virtual_memory().available
