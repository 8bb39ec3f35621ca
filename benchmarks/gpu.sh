#!/usr/bin/env bash
# Runs every GPU test and benchmark, and writes the results to a folder. It needs no network, and
# the package need not be installed.
set -uo pipefail
out=$(realpath -m "${1:-benchmarks/results}")
cd "$(dirname "$0")/.." && mkdir -p "$out" || exit
export PYTHONPATH="$PWD:$PWD/kernels"
python3 -c 'import torch; assert torch.cuda.is_available(), "there is no CUDA device"' || exit

# The tests, and beside them one untimed pass over the workloads, which compiles them on all cores.
on_gpu='(triton or cuda or test_train_learns) and not test_triton_builds'
compiles='(fused or projections or compile or ours or whole_process) and not graph'
in_parallel() { OMP_NUM_THREADS=1 python3 -m pytest -q --dist worksteal "$@"; }
in_parallel benchmarks -n 9 -k "$compiles" --full --benchmark-disable > "$out/gpu-warm-up.txt" &
in_parallel tests -n 7 -k "$on_gpu" --junitxml "$out/gpu-tests.xml"
tests=$?
wait
python3 -m pytest benchmarks -q --benchmark-only --full --results "$out/gpu.json" && exit "$tests"
