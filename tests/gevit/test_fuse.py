import pytest
import torch
from torch import nn

from gevit import FusedGroupAttention, FusedLiftingAttention, fuse
from gevit.layers.positions import NotEquivariantWarning

SIZES = "in_channels", "mid_channels", "out_channels", "num_heads", "patch_size"


def disguised(layer):
    """A module with the published class's name and attributes, and `layer`'s tensors."""
    name = "LiftLocalSelfAttention" if layer.lifts else "GroupLocalSelfAttention"
    published = type(name, (nn.Module,), {})()
    for size in SIZES:
        setattr(published, size, getattr(layer, size))
    for name, child in layer.named_children():
        published.add_module(name, child)
    published.group = type("E2" if layer.group.name[0] == "D" else "SE2", (nn.Module,), {})()
    published.group.num_elements = layer.group.num_elements
    for name, buffer in layer.named_buffers():
        if name in layer.state_dict():
            owner, _, attribute = name.rpartition(".")
            published.get_submodule(owner).register_buffer(attribute, buffer)
    return published


@pytest.mark.parametrize("group", ["C4", "D3"])
def test_fuse_keeps_the_parameters_and_the_function(group):
    lift = FusedLiftingAttention(group, 1, 4, 3, 2, 3, 0.2).double()
    attend = FusedGroupAttention(group, 3, 4, 3, 2, 3, 0.3).double()
    attend.key.weight.requires_grad_(False)
    shared = disguised(attend)
    model = nn.Sequential(disguised(lift), nn.Sequential(shared, nn.Identity()), shared).eval()
    parameters, keys, random_state = (
        set(model.parameters()),
        set(model.state_dict()),
        torch.get_rng_state(),
    )

    assert fuse(model) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert isinstance(model[0], FusedLiftingAttention)
    assert isinstance(model[2], FusedGroupAttention)
    assert model[1][0] is model[2]
    assert (set(model.parameters()), set(model.state_dict())) == (parameters, keys)
    assert (model[0].dropout_attention.p, model[2].attention_dropout.p) == (0.2, 0.3)
    assert not model[2].training
    assert not model[2].key.weight.requires_grad
    images = torch.randn(2, 1, 4, 5, dtype=torch.float64)
    assert torch.equal(model(images), attend(attend(lift(images))))
    assert fuse(model) is model


def test_fuse_takes_a_bare_layer_and_warns_of_its_table():
    published = disguised(FusedGroupAttention("C4", 3, 4, 3, 2, 3))
    published.g_indices[1, 0] = 0
    with pytest.warns(NotEquivariantWarning):
        assert torch.equal(fuse(published).g_indices, published.g_indices)


def test_fuse_leaves_a_model_that_it_cannot_fuse_whole():
    good, altered = (disguised(FusedGroupAttention("C4", 3, 4, 3, 2, 3)) for _ in "12")
    altered.gate = nn.Linear(1, 1)
    model = nn.Sequential(good, altered)
    with pytest.raises(ValueError, match=r"differs from the published one in: gate\.bias"):
        fuse(model)
    assert model[0] is good


def test_fuse_says_when_it_finds_nothing():
    with pytest.warns(UserWarning, match="found no GroupLocalSelfAttention"):
        fuse(nn.Linear(2, 2))
