import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from gevit import FusedGroupAttention, FusedLiftingAttention, Group
from gevit.layers import SymmetricMaxPool
from gevit.layers.basic import Dropout
from gevit.layers.positions import NotEquivariantWarning
from tests.helpers import BACKENDS, FUSED, device_for, error


def small_layer(backend="auto", rate=0.0):
    layer = FusedGroupAttention("D1", 4, 3, 4, 2, 3, rate, backend=backend).to(device_for(backend))
    return layer, torch.randn(1, 4, 2, 4, 3, device=device_for(backend), requires_grad=True)


def step(function, layer, x):
    """The output, and all gradients as one vector."""
    torch.manual_seed(1)
    out = function(x)
    gradients = torch.autograd.grad(out.float().square().sum(), [x, *layer.parameters()])
    return out, torch.cat([gradient.flatten() for gradient in gradients])


@given(
    st.sampled_from("CD"),
    st.integers(1, 8),
    st.sampled_from([1, 3, 5]),
    st.integers(1, 5),
    st.integers(1, 5),
    st.integers(1, 7),
)
def test_layers_are_equivariant(kind, rotations, window, height, width, channels):
    group = Group(f"{kind}{rotations}")
    lift = FusedLiftingAttention(group, 2, channels, 3, 2, window).double()
    attend = FusedGroupAttention(group, 3, channels, 2, 2, window).double()
    images = torch.randn(1, 2, height, width, dtype=torch.float64)
    features = attend(lift(images))
    for element in group.grid_elements():
        moved = attend(lift(group.transform(images, element)))
        assert error(moved, group.transform_features(features, element)) < 1e-10


@given(st.integers(1, 9), st.integers(1, 9))
def test_pooling_is_equivariant_at_every_size(height, width):
    group, pool, features = Group("D4"), SymmetricMaxPool(), torch.randn(1, 2, 8, height, width)
    assert pool(features).shape[-2:] == (max(height // 2, 1), max(width // 2, 1))
    assert torch.equal(pool(features), pool(features.clone().requires_grad_()))
    for element in range(8):
        assert torch.equal(
            pool(group.transform_features(features, element)),
            group.transform_features(pool(features), element),
        )


def test_position_networks_see_more_than_a_coordinates_sign():
    half, whole = small_layer()[0].row_embedding(torch.tensor([0.5, 1.0]))
    assert error(half, whole) > 0.01


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_as_close_to_float64_as_eager(backend, dtype):
    layer, x = small_layer(backend)
    eager = copy.deepcopy(layer)
    eager.backend = "reference"
    autocast = torch.autocast(x.device.type, dtype)
    fused_results, eager_results = step(autocast(layer), layer, x), step(autocast(eager), eager, x)
    exact = step(eager.double(), eager, x.double())
    assert fused_results[0].dtype == dtype
    for fused, plain, expected in zip(fused_results, eager_results, exact, strict=True):
        assert error(fused, expected) < 2 * error(plain, expected)


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(backend, reentrant):
    layer, x = small_layer(backend, rate=0.3)
    gradients = []
    for function in layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant):
        torch.manual_seed(1)
        x.grad = None
        function(x).square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


@pytest.mark.parametrize("backend", FUSED)
def test_compiles_to_one_graph(backend):
    layer, x = small_layer(backend, rate=0.3)

    def twice(x):
        return torch.stack([layer(x), checkpoint(layer, x, use_reentrant=False)])

    with torch._inductor.config.patch(fallback_random=True):  # draw the keys as eager mode does
        out, gradients = step(torch.compile(twice, fullgraph=True), layer, x)
    expected = step(twice, layer, x)
    assert error(out[0], out[1]) > 0.01
    assert error(out, expected[0]) < 1e-5
    assert error(gradients, expected[1]) < 1e-4


def test_compiled_gradients_fit_the_mask_that_inductor_draws():
    layer, x = small_layer("numba", rate=0.3)
    compiled = torch.compile(layer, fullgraph=True)
    out = compiled(x)
    assert error(out, compiled(x)) > 0.01
    # Less its bias, the output is linear in the value parameters, so Euler's identity holds.
    weights = torch.randn_like(out)
    out.backward(weights)
    total = sum((p * p.grad).sum() for p in (*layer.value.parameters(), layer.wout.bias))
    assert error(total, (out * weights).sum()) < 1e-4


def test_value_dropout_has_the_right_rate_and_scale():
    dropout, ones = Dropout(0.2), torch.ones(100_000)
    out = dropout(ones)
    assert out.unique().tolist() == [0, 1.25]
    assert (out == 0).float().mean() == pytest.approx(0.2, abs=0.005)
    assert torch.equal(dropout.eval()(ones), ones)


def test_dropout_follows_the_mode():
    layer, x = small_layer(rate=0.5)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_batches_and_nans(backend):
    layer, x = small_layer(backend)
    out, gradients = step(layer, layer, x[:0])
    assert out.shape == (0, 4, 2, 4, 3)
    assert not gradients.any()
    x.data[0, 1, 1, 2, 2] = torch.nan
    assert layer(x)[0, :, :, 2, 2].isnan().all()


def test_one_load_warns_once_and_keeps_the_table():
    model = nn.Sequential(*(FusedGroupAttention("C4", 2, 3, 2, 1, 3) for _ in range(3))).double()
    x = torch.randn(1, 2, 4, 3, 3, dtype=torch.float64)
    before, state = model(x), copy.deepcopy(model.state_dict())
    for index in range(3):
        state[f"{index}.g_indices"][0, 0] = torch.tensor([1, 0, 2, 3])
    for _ in range(2):
        with pytest.warns(NotEquivariantWarning) as caught:
            model.load_state_dict(state)
        assert len(caught) == 1
    assert torch.equal(model[2].g_indices, state["2.g_indices"])
    assert error(model(x), before) > 1e-6

    state["0.g_indices"][0, 0, 0] = 4
    with pytest.raises(ValueError, match="g_indices points outside the group C4"):
        model.load_state_dict(state)


def test_loading_keeps_the_tables_in_place_and_trainable():
    layer, x = small_layer()
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    with torch.inference_mode():
        layer.load_state_dict(layer.state_dict())
    assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses
    assert step(layer, layer, x)[1].any()


@pytest.mark.filterwarnings("error")
def test_tables_saved_in_half_precision_are_still_equivariant():
    saved, layer = (FusedGroupAttention("C8", 2, 3, 2, 1, 7) for _ in "12")
    layer.load_state_dict(saved.bfloat16().state_dict())
    assert layer.has_equivariant_tables()


def test_forward_mode_works_on_the_reference_and_is_refused_elsewhere():
    layer, _ = small_layer("reference")
    x, tangent = torch.randn(2, 1, 4, 2, 180, 180)  # large enough for mix_channels' own path
    out, derivative = torch.func.jvp(layer, (x,), (tangent,))
    gradient = torch.func.grad(lambda x: layer(x).square().sum())(x)
    assert error((2 * out * derivative).sum(), (gradient * tangent).sum()) < 1e-3
    layer.backend = "auto"
    with pytest.raises(NotImplementedError, match="use backend='reference'"):
        torch.func.jvp(layer, (x,), (tangent,))


def test_parametrizations_train_and_weight_hooks_are_refused():
    layer, x = small_layer()
    nn.utils.parametrizations.spectral_norm(layer.query)
    layer(x).square().sum().backward()
    assert layer.query.parametrizations.weight.original.grad.any()
    nn.utils.spectral_norm(layer.key)
    with pytest.raises(TypeError, match="would bypass a wrapper or a weight hook"):
        layer(x)


def test_builds_on_the_meta_device():
    layer, x = small_layer()
    with torch.device("meta"):
        hollow = FusedGroupAttention("D1", 4, 3, 4, 2, 3)
    assert hollow(x.to("meta")).shape == (1, 4, 2, 4, 3)
    hollow.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(hollow(x), layer(x))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda x: x[:, :3], ValueError, r"shape \[batch, 4 channels.*got \[1, 3, 2, 4, 3\]"),
        (lambda x: x[:, :, :1], ValueError, "2 elements of group D1"),
        (lambda x: x[0], ValueError, "expects the shape"),
        (lambda x: x[..., :0], ValueError, "expects the shape"),
        (lambda x: x.double(), TypeError, "dtype torch.float32, but its input is torch.float64"),
        (lambda x: x.byte(), TypeError, "its input is torch.uint8"),
        (lambda x: x.to("meta"), ValueError, "device cpu, but its input is on meta"),
    ],
)
def test_bad_inputs_are_named(change, kind, message):
    layer, x = small_layer()
    with pytest.raises(kind, match=message):
        layer(change(x))


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("patch_size", 4, "window must be an odd"),
        ("patch_size", 1001, "past the limit"),
        ("group", "E2", "unknown group"),
        ("num_heads", 0, "num_heads must be a positive integer"),
        ("attention_dropout_rate", -0.1, "dropout rate"),
        ("backend", "fast", "unknown backend"),
    ],
)
def test_bad_arguments_are_named(argument, value, message):
    arguments = {
        "group": "C4",
        "in_channels": 1,
        "mid_channels": 4,
        "out_channels": 2,
        "num_heads": 1,
        "patch_size": 3,
    }
    with pytest.raises(ValueError, match=message):
        FusedLiftingAttention(**arguments | {argument: value})
