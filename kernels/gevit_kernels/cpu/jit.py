"""Decorators for the functions that Numba kernels are made of."""

from collections.abc import Callable
from typing import Any

import numba

# Kernels allocate nothing and never raise, so they need no reference counts or division checks.
OPTIONS = {"error_model": "numpy", "_nrt": False}
_INTERNAL = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **OPTIONS}

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

inline: Decorator = numba.njit(forceinline=True, **_INTERNAL)
"""A device function, which LLVM inlines."""

reduction: Decorator = numba.njit(fastmath={"reassoc"}, **_INTERNAL)
"""A scalar loop whose sums LLVM may reorder, and so vectorise."""

program: Decorator = numba.njit(inline="always", **_INTERNAL)
"""The body of a kernel, for `launch`. Numba inlines it, which saves LLVM a pass over it all."""
