"""Models of timm, transformers and torchvision, with their preprocessing, as gevit classifiers."""

import json
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from gevit.extras import require
from gevit.models import Classifier, ModelConfig
from posthoc.heads import find_head
from posthoc.outputs import run

LIBRARIES = "timm", "hf", "torchvision"
UNTRAINED = "(untrained)"  # names the outputs of a head that the checkpoint lacked


@dataclass(frozen=True, kw_only=True)
class PretrainedConfig(ModelConfig):
    library: str
    architecture: str  # a name; for transformers, its config as JSON


class Pretrained(Classifier):
    """Without `network`, it is built from the config alone, with no download."""

    def __init__(
        self, config: PretrainedConfig, backend: str = "auto", network: nn.Module | None = None
    ) -> None:
        super().__init__(config, backend)
        self.network = _untrained(config) if network is None else network
        self.head_name = find_head(self.network, None).name
        if self.head_name is None:
            raise ValueError(f"{config.preset} is not a classifier: it has no head")
        head = self.head
        if isinstance(head, nn.Linear) and head.out_features != config.num_classes:
            self.network.set_submodule(
                self.head_name, nn.Linear(head.in_features, config.num_classes)
            )

    @property
    def head(self) -> nn.Module:
        return self.network.get_submodule(self.head_name or "")

    def classify(self, inputs: Tensor) -> Tensor:
        return run(self.network, None, inputs)[0]


def is_pretrained_name(source: str) -> bool:
    return source.partition(":")[0] in LIBRARIES and ":" in source


def open_pretrained(source: str) -> Pretrained:
    """`source` is timm:NAME, hf:NAME_OR_FOLDER or torchvision:NAME."""
    library, _, name = source.partition(":")
    openers = {"timm": _timm, "hf": _hf, "torchvision": _torchvision}
    try:
        network, architecture, side, settings = openers[library](name)
    except (RuntimeError, KeyError) as error:
        raise ValueError(f"cannot open {source}: {error}") from error
    config = PretrainedConfig(
        preset=source,
        library=library,
        architecture=architecture,
        image_size=side,
        in_channels=len(settings["mean"]),
        num_classes=len(settings["classes"]),
        mean=tuple(settings["mean"]),
        std=tuple(settings["std"]),
        classes=_with_wordnet_ids(settings["classes"]),
    )
    return Pretrained(config, network=network).eval()


def with_classes(model: Classifier, classes: tuple[str, ...]) -> Classifier:
    """The same model with a new last layer, for other classes."""
    config = replace(model.config, classes=classes, num_classes=len(classes))
    fresh = type(model)(config, model.backend)
    last = [module for module in fresh.head.modules() if list(module.parameters(False))][-1]
    prefix = next(name for name, module in fresh.named_modules() if module is last) + "."
    kept = {
        name: tensor for name, tensor in model.state_dict().items() if not name.startswith(prefix)
    }
    fresh.load_state_dict(kept, strict=False)
    if len(last.get_parameter("weight")) != len(classes):
        raise ValueError(
            f"the head of {config.preset} is not a linear layer, so it cannot take new classes"
        )
    return fresh.train(model.training)


def processor_settings(name: str) -> tuple[int, Any, Any]:
    """The side, mean and deviation of the images that a model of transformers takes."""
    transformers = require("transformers", "pretrained")
    processor = transformers.AutoImageProcessor.from_pretrained(name).to_dict()
    size = dict(processor["crop_size" if processor.get("do_center_crop") else "size"])
    side = size.get("height") or size["shortest_edge"]
    return side, processor["image_mean"], processor["image_std"]


def _with_wordnet_ids(classes: list[str]) -> tuple[str, ...]:
    """Folders of ImageNet's photos go by these."""
    if len(classes) != 1000 or not classes[0].startswith("tench") or not find_spec("timm"):
        return tuple(classes)
    ids = require("timm.data", "pretrained").ImageNetInfo().label_names()
    return tuple(f"{id_} {name.split(',')[0]}" for id_, name in zip(ids, classes, strict=True))


def _timm(name: str) -> tuple[nn.Module, str, int, dict[str, Any]]:
    timm = require("timm", "pretrained")
    network = timm.create_model(name, pretrained=True)
    settings, classes = network.pretrained_cfg, list(map(str, range(network.num_classes)))
    if not classes:
        classes = [UNTRAINED] * 2
        network.reset_classifier(len(classes))
    elif subset := timm.data.infer_imagenet_subset(network):
        info = timm.data.ImageNetInfo(subset)
        classes = [info.label_name_to_description(name) for name in info.label_names()]
    described = {
        "mean": settings["mean"],
        "std": settings["std"],
        "classes": settings.get("label_names") or classes,
    }
    architecture = ".".join(filter(None, [settings["architecture"], settings.get("tag")]))
    return network, architecture, settings["input_size"][-1], described


def _hf(name: str) -> tuple[nn.Module, str, int, dict[str, Any]]:
    transformers = require("transformers", "pretrained")
    kind = transformers.AutoModelForImageClassification
    network, loading = kind.from_pretrained(name, dtype="float32", output_loading_info=True)
    side, mean, std = processor_settings(name)
    classes = [network.config.id2label[index] for index in range(network.config.num_labels)]
    if any(key.startswith("classifier") for key in loading["missing_keys"]):
        classes = [UNTRAINED] * len(classes)
    described = {"mean": mean, "std": std, "classes": classes}
    return network, network.config.to_json_string(use_diff=False), side, described


def _torchvision(name: str) -> tuple[nn.Module, str, int, dict[str, Any]]:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    steps = weights.transforms()
    described = {"mean": steps.mean, "std": steps.std, "classes": weights.meta["categories"]}
    return models.get_model(name, weights=weights), name, steps.crop_size[0], described


def _untrained(config: PretrainedConfig) -> nn.Module:
    if config.library == "timm":
        return require("timm", "pretrained").create_model(
            config.architecture, num_classes=config.num_classes
        )
    if config.library == "hf":
        transformers = require("transformers", "pretrained")
        settings = transformers.AutoConfig.for_model(**json.loads(config.architecture))
        return transformers.AutoModelForImageClassification.from_config(settings).float()
    from torchvision import models

    # With weights, these two rescale their input, and GoogLeNet has no side heads.
    options = {
        "googlenet": {"transform_input": True, "aux_logits": False},
        "inception_v3": {"transform_input": True},
    }
    return models.get_model(config.architecture, **options.get(config.architecture, {}))
