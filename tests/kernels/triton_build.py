"""Compiles the Triton kernels with no GPU present, and prints what each one uses as JSON lines.

    python -m tests.kernels.triton_build 90 '[{"elements": 4, "channels": 10}]'

The real launch code runs on meta tensors, so each kernel is specialised as it is on a GPU. This
needs a process of its own, without TRITON_INTERPRET.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from gevit_kernels import SparseRows
from gevit_kernels.attention import gpu
from gevit_kernels.attention.problem import Problem
from gevit_kernels.l1_search import gpu as search
from gevit_kernels.norm import gpu as norm
from gevit_kernels.pointwise import gpu as pointwise
from gevit_kernels.positions import gpu as position_table
from gevit_kernels.sae_encode import gpu as encoding


def compile_only(capability):
    """Make launches compile and not run. Returns the list that the kernels collect in."""
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    kernels, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *arguments, warmup, **options: kernels.append(
        run(*arguments, warmup=True, **options)
    )
    return kernels


def attention(elements, channels, outputs=None, window=5, side=28, dtype="float32", dropout=0.1):
    outputs = outputs or elements
    with torch.device("meta"):
        problem = Problem.of(
            torch.empty(8, 3, channels, 9, elements, side, side, dtype=getattr(torch, dtype)),
            torch.empty(9, 2 * window + elements, channels),
            torch.empty(2, outputs, window, window, dtype=torch.int64),
            torch.empty(outputs, elements, elements, dtype=torch.int64),
            torch.empty(1 + elements * window**2, dtype=torch.int32) if dropout else None,
            0.2,
            dropout,
        )
    gpu.backward(problem, gpu.forward(problem))


def around_attention(channels, heads=9, positions=3136):
    """The small operators of a block with heads of `channels`."""
    with torch.device("meta"):
        maps, scale = torch.empty(8, 2 * channels, positions), torch.empty(2 * channels)
        out, moments = norm.forward(maps, scale, scale, 1e-12, swish=True)
        norm.backward(out, maps, scale, scale, moments, swish=True)

        weight = torch.empty(3 * channels * heads, 2 * channels)
        out = pointwise.product(weight, maps, weight[:, 0], torch.float32)
        pointwise.product(weight.T, out, None, torch.float32)
        pointwise.gradients(out, maps)

        width = channels // 3
        network = *[torch.empty(16)] * 4, torch.empty(width, 16), torch.empty(width)
        tensors = *[torch.empty(5)] * 2, *network, *network, torch.empty(4, channels - 2 * width)
        position_table.backward(position_table.forward(heads, 1e-12, tensors), 1e-12, tensors)


def retrieval(latents, width=512):
    """These read their own results, so they get real tensors, which no kernel fills."""
    weight, inputs = torch.zeros(latents, width), torch.zeros(80, width)
    codes = SparseRows.of(torch.eye(80, latents))
    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        encoding.select(inputs, weight, weight[0], weight[0], 32)
    encoding.sample(codes, encoding.combine(codes, weight), weight)
    encoding.combine(codes.transposed(), inputs)
    for rows, cosine in itertools.product((codes, inputs), (False, True)):
        searcher, dense, pair = (
            search.Searcher(rows, cosine),
            rows.to_dense(),
            torch.zeros(1, 1).long(),
        )
        for count in 1, 16, 80:  # each has a tile of its own
            searcher.bounds(rows[:count], dense[:count], farthest=False)
        searcher.distances((dense, dense.double(), pair), pair[0], pair)
    search.distance_gradient(inputs, inputs, search.all_distances(inputs, inputs))


def step(**shape):
    kinds = {"elements": attention, "latents": retrieval, "channels": around_attention}
    next(kind for key, kind in kinds.items() if key in shape)(**shape)


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": kernel.name,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": kernel.metadata.shared,
        "atomics": bool(re.search(r"\s(atom|red)\.", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    kernels = compile_only(int(sys.argv[1]))
    for shape in json.loads(sys.argv[2]):
        kernels.clear()
        step(**shape)
        for kernel in dict.fromkeys(kernels):
            print(json.dumps({"shape": shape} | resources(kernel)))
