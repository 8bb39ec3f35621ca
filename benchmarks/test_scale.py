"""Large inputs and cold starts, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.workloads import DEVICE

pytestmark = pytest.mark.full

STEP = """
import json, time, torch
from pathlib import Path
from benchmarks.measure import synchronised
from benchmarks.workloads import DEVICE, Layer, Model

workload = {workload}
module, x = workload.build("auto")
step, seconds = synchronised(workload.training_step(module, x)), []
for _ in range(3):
    started = time.perf_counter()
    step()
    seconds.append(time.perf_counter() - started)
if DEVICE.type == "cuda":
    peak = torch.cuda.max_memory_reserved()
else:
    peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
parameters = sum(parameter.numel() for parameter in module.parameters())
times = dict(first_step=seconds[0], step=min(seconds))
print(json.dumps(dict(times, process_bytes=peak, parameters=parameters)))
"""
LARGE = {
    "D4 layer, 64x64": 'Layer("D4", batch=1, side=64)',
    "D4 layer, 128x128": 'Layer("D4", batch=1, side=128)',
    "D4 layer, 128x128, batch 4": 'Layer("D4", batch=4, side=128)',
    "D4 layer, 256x256": 'Layer("D4", batch=1, side=256)',
    "gevit_pcam, channels=62": 'Model("gevit_pcam", 1, 96, {"channels": 62})',
}
COLD = {
    "gevit_rotmnist, empty cache": 'Model("gevit_rotmnist", 1, 28)',
    "gevit_pcam, empty cache": 'Model("gevit_pcam", 1, 96)',
    "gevit_cifar10, empty cache": 'Model("gevit_cifar10", 1, 32)',
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's peak memory from /proc")
@pytest.mark.parametrize("name", LARGE | (COLD if DEVICE.type == "cpu" else {}))
def test_whole_process(benchmark, name, tmp_path):
    command = [sys.executable, "-c", STEP.format(workload=(LARGE | COLD)[name])]
    caches = dict.fromkeys(["NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"], str(tmp_path))
    options = {
        "cwd": Path(__file__).parents[1],
        "env": os.environ | (caches if name in COLD else {}),
    }
    printed = benchmark.pedantic(subprocess.check_output, (command,), options)
    benchmark.group = "whole process"
    benchmark.extra_info.update(name=name, cold=name in COLD, **json.loads(printed))
