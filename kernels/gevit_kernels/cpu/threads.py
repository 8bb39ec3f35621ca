"""Runs a compiled function on several threads at once.

After each of its own operators, torch's OpenMP threads spin for some milliseconds, and would take
half of each core from a second pool. So kernels run on those same threads where they can. Numba's
own pool is no choice: it resets torch's thread count, and kills forked children.
"""

import ctypes
import os
import sys
from threading import Thread

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_char_p)

# Looking the symbol up through torch's own library finds the OpenMP runtime that torch loaded.
_openmp = (
    getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if sys.platform == "linux"
    else None
)
if _openmp:
    _openmp.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
    _openmp.restype = None

_first_process = os.getpid()  # OpenMP's threads do not survive a fork


def run_on_threads(address: int, argument: bytes, threads: int) -> None:
    """Call the C function `void f(char *)` at `address` on up to `threads` threads, and wait."""
    if _openmp and os.getpid() == _first_process:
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
