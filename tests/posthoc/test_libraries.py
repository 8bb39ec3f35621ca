"""Models of other libraries, and the published ViT."""

import pytest
import torch
from safetensors.torch import load_file
from torchvision import models

from gevit import create_model
from gevit.data import Examples
from posthoc import Invariant
from posthoc.aggregators import AGGREGATORS
from posthoc.comparison import Comparison
from posthoc.finetuning import Wrapped
from posthoc.pretrained import open_pretrained, with_classes
from tests.helpers import SHARED, error, needs_shared
from tests.posthoc.test_invariant import as_if_trained, assert_invariant

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 16,
}
MODELS = {
    "torchvision resnet": (models.resnet18, "fc", 512),
    "torchvision mobilenet": (models.mobilenet_v3_small, "classifier.3", 1024),
    "torchvision squeezenet": (models.squeezenet1_1, "classifier", 1000),
    "torchvision vit": (lambda: models.VisionTransformer(32, 16, 1, 2, 16, 16), "heads.head", 16),
    "timm convnext": (lambda: timm.create_model("convnext_atto"), "head.fc", 320),
    "timm vit": (lambda: timm.create_model("test_vit", img_size=32), "head", 64),
    "timm backbone": (lambda: timm.create_model("test_resnet", num_classes=0), None, 96),
    "hf vit": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**TINY)),
        "classifier",
        16,
    ),
    "hf dinov2": (lambda: transformers.Dinov2Model(transformers.Dinov2Config(**TINY)), None, 16),
    "hf resnet": (
        lambda: transformers.ResNetModel(
            transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[8, 12])
        ),
        None,
        12,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_head_is_found(name):
    build, head, width = MODELS[name]
    wrapped, images = (
        Invariant(build().eval(), "C4", "weighted"),
        torch.randn(1, 3, *[32 if "vit" in name else 48] * 2),
    )
    assert wrapped.place.name == head
    assert wrapped.features(pixel_values=images).shape == (1, width)
    if name != "torchvision vit":  # its head starts at 0
        assert_invariant(as_if_trained(wrapped), images)


@pytest.mark.parametrize("source", ["timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"])
def test_real_models_are_invariant_under_every_aggregator(source, tmp_path):
    try:
        model = open_pretrained(source)
    except (OSError, ValueError) as problem:
        pytest.skip(f"{source} cannot be downloaded: {problem}")
    noise = torch.nn.functional.interpolate(torch.randn(3, 5, 5)[None], 42, mode="bicubic")[0]
    images = torch.stack([noise, noise + noise.mT])
    for aggregate in AGGREGATORS:
        wrapped = Invariant(model.network, "D4", aggregate, chunk_size=16)
        assert_invariant(as_if_trained(wrapped), images)

    renamed = Invariant(with_classes(model, ("a", "b", "c")))
    renamed.save(tmp_path / "model.safetensors")
    assert error(Invariant.load(tmp_path / "model.safetensors")(images), renamed(images)) < 1e-6
    assert error(renamed.features(images), Invariant(model).features(images)) < 1e-6


@needs_shared
def test_the_published_vit_gains_as_the_study_found():
    model = create_model("vit_mnist", checkpoint=SHARED / "published/checkpoints/vit_mnist.pt")
    digits, passes = load_file(SHARED / "published/rotated_digits.safetensors"), []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    comparison = Comparison(Wrapped(Invariant(model, "C16")))
    scores = comparison.accuracies(Examples(digits["images"], digits["labels"]), 100)
    assert sum(passes) == 16 * 1000
    table = {"plain": 43.1, "tta": 68.4, "mean": 73.8, "max": 72.5, "most_certain": 84.7}
    assert all(100 * scores[name] >= figure - 2 for name, figure in table.items()), scores
    assert scores["sum"] == scores["most_likely"] == scores["tta"]
    assert scores["weighted"] == scores["attention"] == scores["mean"]
