import dataclasses
import importlib.util
import os

import pytest
import torch
from hypothesis import settings


def adjust_interpreter():
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    # It works out each integer operation a second time, for asserts that are off.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It truncates to bfloat16, where a GPU rounds.
    def rounded(source, kind, truncated=builder.create_fp_trunc):
        result = truncated(source, kind)
        if kind.scalar.is_bf16():
            result.data = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
        return result

    # It patches all of triton.language anew in each call of a device function.
    def call(self, *arguments, first_call=interpreter.InterpretedFunction.__call__, **options):
        if self in called:
            return self.rewrite()(*arguments, **options)
        called.add(self)
        return first_call(self, *arguments, **options)

    called = set()
    builder.create_fp_trunc, interpreter.InterpretedFunction.__call__ = rounded, call


if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores already
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        adjust_interpreter()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_memory():
    """Makes torch.empty return NaNs, so that anything left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
