"""The interpreter checks arithmetic only. These compile the kernels for real GPUs."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, needs_triton

PRESETS = [
    {"elements": 1, "outputs": 4, "channels": 2},  # lifting: rotated MNIST, PCam and CIFAR-10
    {"elements": 1, "outputs": 4, "channels": 4, "side": 96},
    {"elements": 1, "outputs": 2, "channels": 4},
    *({"elements": 4, "channels": channels} for channels in (10, 12, 24, 48)),
    *({"elements": 2, "channels": channels} for channels in (48, 96)),
    *({"elements": 4, "channels": channels, "dropout": 0} for channels in (8, 12, 16)),
    {"elements": 4, "channels": 10, "side": 6},  # a small call
    {"elements": 1, "outputs": 4, "channels": 2, "window": 55},  # global attention
    {"elements": 4, "channels": 8, "window": 27, "side": 14},
    {"elements": 1, "outputs": 16, "channels": 16},
    {"elements": 8, "channels": 10},
    {"channels": 10},  # the small operators
    {"channels": 24, "positions": 484},
    {"latents": 4096},  # encoding and search
]
OTHERS = [
    {"elements": 4, "channels": 10, "dtype": "bfloat16", "dropout": 0},
    {"elements": 12, "channels": 10, "dtype": "float16"},
    {"elements": 8, "channels": 10, "side": 256},  # in chunks of pixels
]


@needs_triton
@pytest.mark.parametrize(
    ("capability", "shapes"),
    [
        pytest.param(90, [PRESETS[3], *PRESETS[-2:]], id="each kernel"),
        pytest.param(80, PRESETS[3::3], id="sm_80", marks=pytest.mark.sweep),
        pytest.param(90, PRESETS, id="sm_90", marks=pytest.mark.sweep),
        pytest.param(90, OTHERS, id="sm_90, other shapes", marks=pytest.mark.sweep),
    ],
)
def test_kernels_compile_without_spills(capability, shapes):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        "-m",
        "tests.kernels.triton_build",
        str(capability),
        json.dumps(shapes),
    ]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    kernels = [json.loads(line) for line in lines]
    assert len(kernels) >= 5 * len(shapes)
    assert not [k for k in kernels if k["spilled_bytes"] and k["shape"] in PRESETS]
    for kernel in kernels:
        assert kernel["shared_bytes"] <= 48 * 1024, kernel
        if kernel["kernel"] in ("normalise", "weigh", "differentiate"):
            # Each thread keeps to its own scratch, which is what fixes the order of its atomics.
            assert kernel["shared_bytes"] == 0, kernel
        assert kernel["atomics"] == (kernel["kernel"] == "differentiate"), kernel
