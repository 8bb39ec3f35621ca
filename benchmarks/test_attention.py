"""Fused beside eager and torch.compile."""

import pytest
import torch

from benchmarks.measure import measure
from benchmarks.workloads import (
    DEVICE,
    HEADLINE,
    MAIN,
    PLAIN,
    SWEEP,
    Layer,
    Projections,
    as_cuda_graph,
    inference,
)

ON_GPU = DEVICE.type == "cuda"
WORKLOADS = MAIN | SWEEP


def cases():
    for name, workload in WORKLOADS.items():
        for mode in "forward", "training step":
            implementations = ["fused", "eager"]
            if name == HEADLINE:
                implementations.append("torch.compile")
            if ON_GPU:
                implementations.append("fused, CUDA graph")
            if name in SWEEP and isinstance(workload, Layer) and not workload.lifts:
                implementations.append("projections")
            for implementation in implementations:
                yield pytest.param(
                    name, mode, implementation, marks=[pytest.mark.full] * (name in SWEEP)
                )


@pytest.mark.parametrize(("name", "mode", "implementation"), list(cases()))
def test_speed(benchmark, name, mode, implementation):
    torch.manual_seed(0)
    workload = WORKLOADS[name]
    fused = "triton" if ON_GPU else "numba"
    module, x = workload.build(fused if implementation.startswith("fused") else "reference")
    if implementation == "torch.compile":
        module = torch.compile(module, fullgraph=True)
    elif implementation == "projections":
        module = Projections(module)
    function = inference(module, x) if mode == "forward" else workload.training_step(module, x)
    if implementation == "fused, CUDA graph":
        function = as_cuda_graph(function)

    benchmark.group = f"{name}: {mode}"
    benchmark.extra_info.update(
        name=name, mode=mode, implementation=implementation, batch=workload.batch
    )
    if mode == "training step" and isinstance(workload, Layer) and not workload.lifts:
        benchmark.extra_info["multiply_adds"] = workload.multiply_adds()
    measure(benchmark, function, warm_up=ON_GPU or implementation != "eager")


@pytest.mark.parametrize("name", PLAIN)
def test_plain_models(benchmark, name):
    workload = PLAIN[name]
    benchmark.group = "models without group attention: training step"
    benchmark.extra_info.update(name=name, plain=True, batch=workload.batch)
    measure(benchmark, workload.training_step(*workload.build("auto")))
