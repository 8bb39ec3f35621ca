"""What a result was measured on."""

import platform
from importlib.metadata import version

import torch
from pytest_benchmark.plugin import get_cpu_info

from benchmarks.workloads import DEVICE


def environment():
    if DEVICE.type == "cuda":
        hardware, compiler = torch.cuda.get_device_name(), "triton"
    else:
        processor, vectors = get_cpu_info()["brand_raw"], torch.backends.cpu.get_cpu_capability()
        hardware = f"{torch.get_num_threads()} cores of {processor} ({vectors})"
        compiler = "numba"
    versions = {"python": platform.python_version()} | {p: version(p) for p in ("torch", compiler)}
    return {"device": DEVICE.type, "hardware": hardware, "versions": versions}
