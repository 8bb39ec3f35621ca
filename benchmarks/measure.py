"""Timing and peak memory, the same way for every implementation."""

import time

from benchmarks.workloads import DEVICE
from gevit.measuring import finish, peak_bytes

SECONDS_PER_BENCHMARK = 0.2 if DEVICE.type == "cuda" else 1.5


def synchronised(function):
    def run():
        function()
        finish(DEVICE)

    return run


def measure(benchmark, function, warm_up=True):
    """Time `function`, and record its peak memory in a call of its own. That call is warm-up
    enough for what compiles nothing and takes seconds."""
    function = synchronised(function)
    if warm_up:
        function()
    started = time.perf_counter()
    benchmark.extra_info["peak_bytes"] = peak_bytes(function, DEVICE)
    rounds = int(SECONDS_PER_BENCHMARK / (time.perf_counter() - started))
    benchmark.pedantic(function, rounds=max(rounds, 2))
