import copy
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gevit import Group, create_model
from gevit.measuring import peak_bytes
from posthoc import Invariant
from posthoc.aggregators import AGGREGATORS, most_certain
from posthoc.maps import ON_MAPS
from posthoc.views import make_view
from tests.helpers import error


def backbone():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten())


def classifier():
    return nn.Sequential(*backbone(), nn.Dropout(), nn.Linear(16, 5)).eval()


def as_if_trained(wrapped):
    for parameter in wrapped.aggregator.parameters():
        nn.init.normal_(parameter, std=0.3)
    return wrapped


def assert_invariant(wrapped, images):
    with torch.no_grad():
        logits = wrapped(images)
        for element in wrapped.group.grid_elements()[1:]:
            assert error(wrapped(wrapped.group.transform(images, element)), logits) < 1e-5


@pytest.mark.parametrize("aggregate", AGGREGATORS)
@given(
    st.sampled_from("CD"),
    st.sampled_from([1, 2, 3, 4, 6, 8, 12]),
    st.integers(5, 9),
    st.integers(5, 9),
)
def test_logits_are_invariant(aggregate, kind, rotations, height, width):
    torch.manual_seed(0)
    wrapped = as_if_trained(Invariant(classifier(), f"{kind}{rotations}", aggregate))
    noise = torch.randn(2, height, width)
    stripes = torch.zeros(2, height, width)
    stripes[0, 1], stripes[1, 1] = 1, -1  # its thumbnail is blank
    images = noise, noise + noise.flip(-1), noise + noise.rot90(2, (1, 2)), stripes, noise * 0
    assert_invariant(wrapped, torch.stack(images))


def test_the_formulas():
    model, images = classifier(), torch.randn(3, 2, 6, 6)
    views = [images.rot90(turns, (2, 3)) for turns in range(4)]
    features, logits = (torch.stack([part(view) for view in views]) for part in (model[:-1], model))
    expected = {
        "mean": model[-1](features.mean(0)),
        "max": model[-1](features.amax(0)),
        "sum": logits.sum(0),
        "tta": logits.mean(0),
        "most_likely": logits.softmax(2).prod(0).log(),
        "most_certain": logits[logits.softmax(2).amax(2).argmax(0), range(3)],
    }
    expected |= dict.fromkeys(["weighted", "attention"], expected["mean"])  # until they train
    for name, values in expected.items():
        assert error(Invariant(model, "C4", name)(images), values) < 1e-6, name
    assert error(Invariant(model, "C4", "max").features(images), features.amax(0)) < 1e-6

    weights = as_if_trained(Invariant(model, "C4", "weighted")).aggregator.weights(features)
    assert (weights > 0).all()
    assert torch.allclose(weights.sum(2), torch.ones(4, 1))


def test_large_logits_neither_underflow_nor_tie():
    logits = torch.tensor([[[300.0, 0, 0], [0, 400, 0], [0, 0, 350]]])
    assert torch.equal(most_certain(logits), logits[:, 1])
    tied = torch.eye(3)[None] * 50
    assert all(torch.equal(most_certain(tied.roll(n, 1)), most_certain(tied)) for n in (1, 2))
    model = classifier()
    model[-1].weight.data *= 1e4
    assert Invariant(model, "D4", "most_likely")(torch.randn(2, 2, 6, 6)).isfinite().all()


def test_corners_take_the_background_and_discs_stay_round():
    y, x = torch.meshgrid(torch.arange(41.0) - 20, torch.arange(61.0) - 30, indexing="ij")
    blob = (-(x.hypot(y) ** 2) / 50).exp().expand(1, 2, -1, -1) + torch.tensor([-0.4, 2]).view(
        2, 1, 1
    )
    assert (make_view(blob, Group("C8"), 1) - blob).abs().max() < 0.02


def test_select_runs_one_view_of_each_image():
    model, images, seen = classifier(), torch.randn(6, 2, 6, 8), []
    wrapped = as_if_trained(Invariant(model, "D8", "select"))
    expected = wrapped.combine(wrapped.views(images))
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    assert error(wrapped(images), expected) < 1e-5
    assert sum(seen) == 6
    assert wrapped.features(images).shape == (6, 16)


@pytest.mark.parametrize("aggregate", ON_MAPS)
@pytest.mark.parametrize("group", ["D4", "C8"])
def test_maps_are_equivariant(aggregate, group):
    wrapped, images = (
        Invariant(nn.Conv2d(2, 3, 3, padding=1), group, aggregate),
        torch.randn(2, 2, 7, 10),
    )
    for element in wrapped.group.grid_elements():
        moved = wrapped(wrapped.group.transform(images, element))
        assert error(moved, wrapped.group.transform(wrapped(images), element)) < 1e-5


def test_maps_are_turned_back_to_where_they_belong():
    smooth = nn.functional.interpolate(torch.randn(1, 1, 3, 4), (40, 50), mode="bicubic")
    assert error(Invariant(nn.Identity(), "D12")(smooth), smooth) < 0.02
    assert error(Invariant(nn.Flatten(0, 1), "D4", "max")(smooth), smooth[0]) == 0


def test_a_backbone_gives_invariant_features():
    for aggregate in "mean", "attention":
        wrapped = as_if_trained(Invariant(backbone(), "D4", aggregate, feature_dim=16))
        images = torch.randn(2, 2, 6, 6)
        assert torch.equal(wrapped(images), wrapped.features(images))
        assert_invariant(wrapped, images)


@pytest.mark.parametrize("name", ["vit_mnist", "gcnn"])
@pytest.mark.parametrize("aggregate", ["max", "attention"])
def test_gevits_own_models(name, aggregate):
    model = create_model(name, image_size=8).eval()
    wrapped, images = as_if_trained(Invariant(model, "D4", aggregate)), torch.randn(2, 1, 8, 8)
    assert wrapped.head is model.head
    assert wrapped.features(images).shape == (2, 64 if name == "vit_mnist" else 10)
    assert_invariant(wrapped, images)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.body, self.side = nn.Linear(16, 5), backbone(), nn.Linear(1, 16)

    def forward(self, images, condition, *, gain=1.0):
        return {"logits": self.last(self.body(images) * gain + self.side(condition))}


@pytest.mark.parametrize("aggregate", ["mean", "select"])
def test_further_arguments_reach_the_model(aggregate):
    model, images, condition = Conditioned().eval(), torch.randn(3, 2, 6, 7), torch.randn(3, 1)
    expected = model.last(model.side(condition))
    for head in "last", model.last:
        assert (
            error(Invariant(model, "D4", aggregate, head)(images, condition, gain=0), expected)
            < 1e-6
        )


def test_wrapping_leaves_the_model_as_it_was():
    model, images = classifier(), torch.randn(2, 2, 6, 6)
    before, state = model(images), copy.deepcopy(model.state_dict())
    for aggregate in AGGREGATORS:
        assert Invariant(model, "D4", aggregate)(images[:0]).shape == (0, 5)
    assert torch.equal(model(images), before)
    assert model.state_dict().keys() == state.keys()
    assert not any(module.training or module._forward_hooks for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_frozen_parts_stay_in_eval_mode():
    model = nn.Sequential(nn.BatchNorm2d(2), *classifier())
    wrapped = Invariant(model, "C4", "attention")
    model[0].requires_grad_(False)
    assert [wrapped.train().model[index].training for index in (0, 1, -2, -1)] == [
        False,
        True,
        True,
        True,
    ]
    model[1].requires_grad_(False)
    assert [wrapped.train().model[index].training for index in (0, 1, -2, -1)] == [
        False,
        False,
        False,
        True,
    ]
    assert wrapped.aggregator.training


def test_threads_share_a_wrapper():
    wrapped, batches, results = (
        Invariant(classifier(), "D4", "max"),
        torch.randn(4, 9, 2, 16, 16),
        {},
    )
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: wrapped(batches[i])}))
        for i in range(4)
    ]
    for action in "start", "join":
        for thread in threads:
            getattr(thread, action)()
    assert all(error(results[i], wrapped(batches[i])) < 1e-6 for i in range(4))


def test_inference_memory_does_not_grow_with_the_group():
    model, images = classifier(), torch.randn(4, 2, 96, 96)
    run = torch.no_grad()(lambda group: Invariant(model, group)(images))
    small, large = (peak_bytes(lambda g=g: run(g), images.device) for g in ("C8", "D32"))
    assert large < 1.1 * small


@pytest.mark.parametrize("aggregate", ["max", "attention", "select"])
def test_a_wrapped_model_saves_and_loads(tmp_path, aggregate):
    path, images = tmp_path / "wrapped.safetensors", torch.randn(2, 2, 8, 8)
    wrapped, blank = as_if_trained(Invariant(classifier(), "C8", aggregate)), classifier()
    wrapped.save(path)
    before = blank(images)
    assert torch.equal(Invariant.load(path, blank)(images), wrapped(images))
    assert torch.equal(blank(images), before)
    with pytest.raises(ValueError, match=r"Invariant.load\(path, model\)"):
        Invariant.load(path)

    own = as_if_trained(
        Invariant(create_model("vit_mnist", image_size=8, in_channels=2).eval(), "D2", aggregate)
    )
    own.save(path)
    assert torch.equal(Invariant.load(path)(images), own(images))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Invariant(classifier(), aggregate="median"), "unknown aggregate 'median'"),
        (lambda: Invariant(classifier(), head="fc"), "head='fc' is not inside the model"),
        (lambda: Invariant(nn.Sequential(classifier(), nn.Softmax(1))), "cannot find.*Pass head="),
        (lambda: Invariant(backbone(), aggregate="sum", head=False), "has no head; pass head="),
        (lambda: Invariant(backbone(), aggregate="weighted"), "pass feature_dim=16"),
        (lambda: Invariant(nn.Identity(), aggregate="most_certain"), "returns maps.*pass one of"),
        (lambda: Invariant(nn.Identity().eval(), aggregate="select"), "returns maps.*pass one of"),
        (lambda: Invariant(nn.Flatten(2)), "picks or pools"),
        (
            lambda: Invariant(nn.Sequential(backbone(), nn.Linear(16, 1)), aggregate="most_likely"),
            "one output",
        ),
    ],
)
def test_mistakes_say_what_to_pass(build, message):
    with pytest.raises(ValueError, match=message):
        build()(torch.randn(2, 2, 6, 6))


@pytest.mark.parametrize("group", ["D4", "C8"])
def test_maps_in_half_precision(group):
    wrapped, images = Invariant(nn.Conv2d(2, 3, 1), group), torch.randn(1, 2, 8, 8)
    with torch.autocast("cpu"):
        maps = wrapped(images)
    assert maps.dtype == torch.bfloat16
    assert error(maps, wrapped(images)) < 2 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_that_works_in_place_after_the_head_is_not_dropped(mode):
    model, images = nn.Sequential(classifier(), nn.ReLU(inplace=True)), torch.randn(2, 2, 6, 6)
    with mode():
        assert torch.equal(Invariant(model[0], "C1")(images), model[0](images))
        with pytest.raises(ValueError, match="cannot find the model's head"):
            Invariant(model)(images)
