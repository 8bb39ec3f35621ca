"""The models beside the published GE-ViT, and their layers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gevit import FusedGroupAttention, Group, create_model, load_model, save_model
from gevit.layers import (
    FusedGlobalLiftingAttention,
    GroupConv,
    InvariantPatchEmbedding,
    LiftingConv,
)
from gevit.models import PRESETS
from tests.helpers import error, needs_cuda

SIDES = st.integers(1, 9)


@given(st.sampled_from("CD"), st.integers(1, 12), st.sampled_from([1, 3, 5]), SIDES, SIDES)
def test_convolutions_are_equivariant(kind, rotations, size, height, width):
    group = Group(f"{kind}{rotations}")
    layers = LiftingConv(group, 2, 3, size, size // 2), GroupConv(group, 3, 2, size, size // 2)
    model, images = torch.nn.Sequential(*layers), torch.randn(1, 2, height, width)
    features = model(images)
    for element in group.grid_elements():
        moved = model(group.transform(images, element))
        assert error(moved, group.transform_features(features, element)) < 1e-5


def test_a_filter_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="kernel_size 151 is past the limit of 31"):
        LiftingConv("C8", 3, 4, 151)


def test_the_trivial_group_gives_a_plain_convolution():
    layer, images = LiftingConv("C1", 2, 3, 3), torch.randn(2, 2, 5, 6)
    assert error(layer(images)[:, :, 0], F.conv2d(images, layer.weight.view(3, 2, 3, 3))) < 1e-6
    with pytest.raises(ValueError, match=r"sides of 3 or more, got \[2, 2, 2, 6\]"):
        layer(images[:, :, :2])


@given(st.integers(1, 7), st.integers(1, 30), st.integers(1, 30))
def test_patch_embeddings_move_with_the_image_at_any_size(patch_size, height, width):
    group, images = Group("D4"), torch.randn(1, 2, height, width, dtype=torch.float64)
    layer = InvariantPatchEmbedding(group, 2, 3, patch_size).double()
    for element in range(8):
        moved = layer(group.transform(images, element))
        assert error(moved, group.transform(layer(images), element)) < 1e-10


def test_a_patch_embedding_is_the_mean_over_the_patchs_views():
    layer, patch = InvariantPatchEmbedding("C4", 2, 3, 4), torch.randn(1, 2, 4, 4)
    views = torch.cat([patch.rot90(turns, (2, 3)) for turns in range(4)])
    assert error(layer(patch), F.conv2d(views, layer.weight).mean(0, keepdim=True)) < 1e-6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    ("name", "group", "sizes"),
    [
        ("gcnn", "D8", [(12, 12), (11, 14)]),
        ("hybrid_lifted", "C4", [(28, 28), (13, 22)]),
        ("hybrid_lifted", "D4", [(12, 12), (11, 14)]),
        ("hybrid", "D4", [(38, 38), (41, 46)]),
        ("gevit_patch", "D4", [(18, 18), (25, 32)]),
        ("gevit_global", "D4", [(12, 12), (12, 13)]),
    ],
)
def test_logits_are_invariant(name, group, sizes, device):
    backend = "reference" if device == "cpu" else "auto"  # compiling each would take a minute
    model = create_model(name, group, backend=backend, image_size=13).to(device).eval()
    for size in sizes:
        images = torch.randn(2, model.config.in_channels, *size, device=device)
        with torch.no_grad():
            logits, *others = (
                model(Group(group).transform(images, e)) for e in Group(group).grid_elements()
            )
        assert error(logits[0], logits[1]) > 1e-4  # it does look at the image
        assert all(error(moved, logits) < 1e-5 for moved in others)


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_trains_at_its_smallest_size_and_opens_whole(name, tmp_path):
    is_fixed = name.startswith("vit") or name == "gevit_global"
    model = create_model(name, backend="reference", **{"image_size": 16} if is_fixed else {})
    side = 16 if is_fixed else model.smallest_side
    images = torch.randn(1, model.config.in_channels, side, side)
    model(images).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with pytest.raises(ValueError, match=r"at least|takes 16x16"):
        model(images[..., : min(side, model.smallest_side) - 1 + name.startswith("vit")])

    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors", backend="reference")
    assert loaded.config == model.config
    assert torch.equal(loaded(images), model.eval()(images))


def test_global_attention_reaches_every_pixel_and_refuses_larger_maps():
    layer = FusedGlobalLiftingAttention("C4", 1, 4, 2, 1, 5, backend="reference")
    images = torch.randn(1, 1, 5, 5, requires_grad=True)
    layer(images)[..., 0, 0].sum().backward()
    assert images.grad.all()
    with pytest.raises(ValueError, match="maps of up to 5 pixels a side"):
        layer(torch.randn(1, 1, 5, 6))


@pytest.mark.filterwarnings("error")
def test_the_gsa_encoding_has_its_own_tables():
    ours, gsa = (FusedGroupAttention("C8", 2, 3, 2, 1, 3, encoding=e) for e in ("gevit", "gsa"))
    assert gsa.g_indices[5, 2, 6] == (6 + 5 - 2) % 8
    assert torch.equal(gsa.row_indices[1], ours.row_indices[7])
    gsa.load_state_dict(gsa.state_dict())
    with pytest.raises(ValueError, match="defined for the groups Cn"):
        FusedGroupAttention("D4", 2, 3, 2, 1, 3, encoding="gsa")


def test_stochastic_depth_skips_blocks_in_training_only():
    model = create_model("vit_mnist", dropout=0.0, stochastic_depth=0.5)
    images = torch.randn(1, 1, 28, 28).expand(8, -1, -1, -1)
    assert model(images).std(0).min() > 1e-3
    assert model.eval()(images).std(0).max() < 1e-5
