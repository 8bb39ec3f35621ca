import pytest
import torch

from gevit_kernels.attention.dropout import draw_keys
from gevit_kernels.attention.op import fused_backward, fused_forward
from tests.helpers import FUSED, device_for
from tests.kernels.cases import SCALE, Case


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_opcheck(backend, rate):
    inputs = Case(heads=1).inputs(backend)
    settings = draw_keys(18, device_for(backend)) if rate else None, SCALE, rate, backend
    results = torch.library.opcheck(fused_forward, (*inputs, *settings))
    assert set(results.values()) == {"SUCCESS"}

    inputs = [t.detach() for t in inputs]
    results = torch.library.opcheck(
        fused_backward, (fused_forward(*inputs, *settings), *inputs, *settings)
    )
    assert set(results.values()) == {"SUCCESS"}
