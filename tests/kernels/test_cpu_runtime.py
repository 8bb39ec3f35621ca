"""Threads, forks, the disk cache, and other vector widths."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.helpers import ROOT
from tests.kernels.cases import Case, run

STEP = """
from tests.kernels.cases import Case, assert_matches, oracle, run
inputs = Case(height=23, width=29, spread=4.0).inputs()
assert_matches(run(inputs, "numba"), oracle(inputs))
"""


def python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def test_a_second_process_compiles_nothing(tmp_path):
    first, second = (
        python(STEP, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in "12"
    )
    assert first.count("data saved") == first.count("Compiling") == 2
    assert second.count("data loaded") == 2
    assert "data saved" not in second
    assert "Compiling" not in second


def test_both_vector_widths_agree(tmp_path):
    """LLVM lowers a vector of either width on any processor."""
    other_width = """
import llvmlite.binding as llvm
from types import SimpleNamespace
from numba.core.registry import cpu_target
cpu_target.target_context  # Numba itself must see the real processor
real = llvm.get_host_cpu_features
claimed = "" if "+avx512f" in real().flatten() else "+avx512f"
llvm.get_host_cpu_features = lambda: SimpleNamespace(flatten=lambda: claimed)
from gevit_kernels.cpu.vectors import LANES
llvm.get_host_cpu_features = real
print("lanes", LANES)
"""
    from gevit_kernels.cpu.vectors import LANES

    assert f"lanes {24 - LANES}" in python(other_width + STEP, NUMBA_CACHE_DIR=str(tmp_path))


def test_works_without_triton():
    code = "import sys; sys.modules['triton'] = None\n" + STEP + "print('done')"
    assert "done" in python(code)


@pytest.mark.parametrize("with_openmp", [True, False])
def test_calls_from_several_threads_agree(with_openmp, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    if not with_openmp:
        monkeypatch.setattr("gevit_kernels.cpu.threads._openmp", None)
    inputs = Case(batch=3, height=30, width=30).inputs()
    expected = run(inputs, "numba")
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: run(inputs, "numba"), range(12)):
            assert all(map(torch.equal, results, expected))


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe on Linux only")
def test_works_after_a_fork():
    code = """
import multiprocessing, torch
from tests.kernels.cases import Case, local_attention
from gevit_kernels import SearchTable
torch.set_num_threads(2)
torch.ones(10**6).sum()  # starts OpenMP's threads, which the child will lack
inputs = [t.detach() for t in Case(height=20, width=20).inputs()]
rows = torch.rand(3000, 64)  # enough for torch to use its threads
def attend():
    nearest = SearchTable(rows).search(rows[:50], 3)[1]
    return local_attention(*inputs, scale=1.0).tolist(), nearest.tolist()
for _ in range(2):  # before this process has used the kernels, and after
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(attend).get(120) == attend()
print("done")
"""
    assert "done" in python(code)


def test_works_with_nowhere_to_cache():
    code = "import numba.core.caching as caching; caching.CacheImpl._locator_classes = []\n"
    assert "set NUMBA_CACHE_DIR" in python(code + STEP)


def test_leaves_the_callers_settings_alone():
    threads = torch.get_num_threads()
    run(Case().inputs(), "numba")
    assert torch.get_num_threads() == threads
    assert (torch.full((100_000,), 1e-30) * 1e-10).all()  # subnormals still work, on every thread
