"""Runs a compiled function on several threads at once.

After each of its own operators, torch's OpenMP threads spin for some milliseconds, and would take
half of each core from a second pool. So kernels run on those same threads where they can. Numba's
own pool is no choice: it resets torch's thread count, and kills forked children.
"""

import ctypes
import os
import sys
from functools import partial
from threading import Thread

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_char_p)

# Looking the symbol up through torch's own library finds the OpenMP runtime that torch loaded.
_torch = ctypes.CDLL(torch._C.__file__) if sys.platform == "linux" else None
_openmp = getattr(_torch, "GOMP_parallel", None)
if _openmp:
    _openmp.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
    _openmp.restype = None

# OpenMP's threads do not survive a fork, and a child that waits for them hangs, in torch's own
# operators too. So they end before one; each process starts them again when it needs them.
if _end_threads := getattr(_torch, "omp_pause_resource_all", None):
    os.register_at_fork(before=partial(_end_threads, 1))  # omp_pause_soft


def run_on_threads(address: int, argument: bytes, threads: int) -> None:
    """Call the C function `void f(char *)` at `address` on up to `threads` threads, and wait."""
    if _openmp:
        _openmp(address, argument, threads, 0)
        return
    task = _Task(address)
    helpers = [Thread(target=task, args=(argument,)) for _ in range(threads - 1)]
    try:
        for helper in helpers:
            helper.start()
        task(argument)
    finally:  # also on Ctrl-C: the helpers write to memory that the caller is about to free
        for helper in filter(Thread.is_alive, helpers):
            helper.join()
