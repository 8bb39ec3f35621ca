"""The hardware's limit, in float32 multiply-adds. The report takes the higher of these rates."""

from typing import NamedTuple

import pytest
import torch

from benchmarks.measure import measure
from benchmarks.workloads import DEVICE
from gevit_kernels.cpu.jit import program
from gevit_kernels.cpu.launch import launch
from gevit_kernels.cpu.memory import Pointer, grid, registers
from gevit_kernels.cpu.vectors import LANES

CHAINS = 12  # enough to hide a multiply-add's latency, and they fit in AVX2's registers


class Loop(NamedTuple):
    steps: int


class Numbers(NamedTuple):
    start: Pointer


@program
def multiply_and_add(loop, numbers, scratch, unit):
    start, sums = grid(numbers.start, 0, LANES), registers(1, CHAINS)
    for chain in range(CHAINS):
        sums[chain] = start[chain]
    for _ in range(loop.steps):
        for chain in range(CHAINS):
            sums[chain] = sums[chain] * start[0] + start[1]
    for chain in range(CHAINS):
        grid(scratch, 0, LANES)[chain] = sums[chain]


def test_matrix_product(benchmark):
    side = 2048 if DEVICE.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=DEVICE)
    benchmark.extra_info.update(name="matrix product", multiply_adds=side**3)
    measure(benchmark, lambda: matrix @ matrix)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's limit is its matrix product")
def test_loop_in_registers(benchmark):
    """Some BLAS libraries leave much of an AMD processor unused."""
    loop, numbers, units = Loop(10**6), Numbers(torch.rand(CHAINS, LANES)), 64
    count = units * loop.steps * CHAINS * LANES
    benchmark.extra_info.update(name="loop in registers", multiply_adds=count)
    measure(benchmark, lambda: launch(multiply_and_add, loop, numbers, units, CHAINS * LANES))
