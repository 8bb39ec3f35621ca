"""Against the values that the published code computed."""

import contextlib
import warnings

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from gevit import FusedGroupAttention, FusedLiftingAttention, create_model
from gevit.layers import FusedGlobalGroupAttention, FusedGlobalLiftingAttention
from gevit.layers.positions import NotEquivariantWarning
from tests.helpers import BACKENDS, COMPILED, SHARED, device_for, error, needs_shared

pytestmark = needs_shared
PUBLISHED = SHARED / "published"
LAYERS = [
    *(f"group_{name}" for name in ("c1", "c4", "c4_sharp", "c8", "c12", "d1", "d4", "global_c4")),
    *(f"lifting_{name}" for name in ("c4", "c8", "d4", "global_c4")),
]
KINDS = {
    "group": FusedGroupAttention,
    "lifting": FusedLiftingAttention,
    "group_global": FusedGlobalGroupAttention,
    "lifting_global": FusedGlobalLiftingAttention,
}


def published_layer(name, backend="auto"):
    path = PUBLISHED / "layers" / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        arguments = file.metadata()
    kind = KINDS[arguments.pop("kind")]
    layer = kind(
        arguments.pop("group"), **{k: int(v) for k, v in arguments.items()}, backend=backend
    )
    tensors = load_file(path, device_for(backend))
    state = {k.removeprefix("state."): v for k, v in tensors.items() if k.startswith("state.")}
    return layer.to(device_for(backend)), state, tensors


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LAYERS)
def test_layer_outputs_and_gradients(name, backend, monkeypatch):
    if backend == "triton" and device_for(backend) == "cpu":
        # The interpreter's time goes by the number of programs, so give each more threads.
        monkeypatch.setattr("gevit_kernels.attention.gpu_plan.LANES", 1024)
    layer, state, tensors = published_layer(name, backend)
    with pytest.warns(NotEquivariantWarning) if name == "group_d4" else contextlib.nullcontext():
        layer.load_state_dict(state, strict=True)
    x = tensors["input"].requires_grad_()
    out = layer(x)
    out.backward(tensors["grad_output"])

    assert error(out, tensors["output"]) < 1e-5
    assert error(x.grad, tensors["grad_input"]) < 1e-4
    for parameter_name, parameter in layer.named_parameters():
        expected = tensors[f"grad.{parameter_name}"]
        if expected.norm() < 1e-9:  # the softmax cancels it
            assert parameter.grad.norm() < 1e-5 * tensors["grad.query.bias"].norm(), parameter_name
        else:
            assert error(parameter.grad, expected) < 1e-4, parameter_name


@pytest.mark.parametrize("name", LAYERS)
def test_a_new_layer_has_the_published_state_dict(name):
    layer, state, _ = published_layer(name)
    own = layer.state_dict()
    assert {k: (v.shape, v.dtype) for k, v in own.items()} == {
        k: (v.shape, v.dtype) for k, v in state.items()
    }
    buffers = own.keys() - dict(layer.named_parameters())
    differing = {k for k in buffers if not torch.allclose(own[k], state[k], atol=1e-6)}
    assert differing <= ({"g_indices", "group._relative_positions"} if "d4" in name else set())


@pytest.mark.parametrize("backend", ["reference", *COMPILED])
@pytest.mark.parametrize(
    ("name", "told"), [("gevit_rotmnist_c4", 0), ("gevit_rotmnist_d4_two_classes", 1)]
)
def test_checkpoint_logits(name, told, backend):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = create_model(
            "gevit_rotmnist", checkpoint=PUBLISHED / "checkpoints" / f"{name}.pt", backend=backend
        )
    assert [warning.category for warning in caught] == [NotEquivariantWarning] * told

    digits = load_file(PUBLISHED / "rotated_digits.safetensors", device_for(backend))
    count = 1 if backend == "reference" else 16
    images = (digits["images"][:count].transpose(2, 3) / 255 - 0.1307) / 0.3081
    with torch.no_grad():
        logits = model.to(images.device).eval()(images)
    assert error(logits, digits[f"logits.{name}"][:count]) < 1e-4


@pytest.mark.parametrize(
    ("name", "transposed", "as_drawn"), [("vit_rotmnist", 970, None), ("vit_mnist", 283, 431)]
)
def test_the_vit_checkpoints_give_their_accuracy(name, transposed, as_drawn):
    model = create_model("vit_mnist", checkpoint=PUBLISHED / "checkpoints" / f"{name}.pt").eval()
    digits = load_file(PUBLISHED / "rotated_digits.safetensors")
    images = digits["images"] / 255
    with torch.no_grad():
        logits, own_way = model((images.mT - 0.1307) / 0.3081), model(model.inputs(images))
    assert (logits.argmax(1) == digits["labels"]).sum() == transposed
    assert (own_way.argmax(1) == digits["labels"]).sum() == (as_drawn or transposed)
    assert model.config.mirrored == (as_drawn is None)
