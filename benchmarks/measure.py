"""Timing and peak memory, the same way for every implementation."""

import time

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.workloads import DEVICE

SECONDS_PER_BENCHMARK = 1.5


def synchronised(function):
    def run():
        function()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return run


def peak_bytes(function):
    """The most that torch's allocator holds during a call, beyond what it held before.

    The kernels take their scratch from torch, so it is counted.
    """
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def measure(benchmark, function, warm_up=True):
    """Time `function`, and record its peak memory in a call of its own. That call is warm-up
    enough for what compiles nothing and takes seconds."""
    function = synchronised(function)
    if warm_up:
        function()
    started = time.perf_counter()
    benchmark.extra_info["peak_bytes"] = peak_bytes(function)
    rounds = int(SECONDS_PER_BENCHMARK / (time.perf_counter() - started))
    benchmark.pedantic(function, rounds=max(rounds, 2))
