"""From the options of `gevit train` to data, a model and a recipe that fit each other."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gevit.data import NAMES, Request, Splits, load_data
from gevit.models import PRESETS, Classifier, create_model, save_model
from gevit.models.factory import check_preset
from gevit.models.vit import ViTConfig
from gevit.seeding import seeded
from gevit.training.recipe import PRESET_RECIPES, Recipe

DEFAULTS: dict[str, Any] = {
    "model": "hybrid_lifted",
    "backend": "auto",
    "data": "digits",
    "root": None,
    "fraction": 1.0,
    "data_seed": 0,
    "group": None,
    "window": None,
    "patch_size": None,
    "image_size": None,
}
# By default, there are as many epochs as show the model this many images.
IMAGES_SEEN, MOST_EPOCHS = 64_000, 50


@dataclass(frozen=True)
class Setup:
    model: Classifier
    data: Splits
    recipe: Recipe
    settings: dict[str, Any]  # every option, with the defaults filled in
    title: str
    save_model: Callable[[Path], None]
    # For a model that is trained already: what the trainer runs, which may be only a part of it.
    trainee: tuple[Classifier, Splits] | None = None


def with_whole_paths(options: dict[str, Any]) -> dict[str, Any]:
    """So that a run resumes from any working directory."""
    options = dict(options)
    if options.get("root"):
        options["root"] = str(Path(options["root"]).resolve())
    if "data" in options and options["data"] not in NAMES:
        options["data"] = str(Path(options["data"]).resolve())
    return options


def read_data(options: dict[str, Any], request: Request) -> Splits:
    root = options["root"] and Path(options["root"])
    return load_data(options["data"], request, root, options["fraction"])


def set_up(options: dict[str, Any], data: Splits | None = None) -> Setup:
    options = DEFAULTS | options
    check_preset(options["model"])
    preset = PRESETS[options["model"]]
    side = options["image_size"] or (preset.image_size if isinstance(preset, ViTConfig) else None)
    largest_side = max(preset.image_size, Request.largest_side)
    data = data or read_data(options, Request(options["data_seed"], None, side, largest_side))
    sample = data.train[:1].images

    epochs = min(max(round(IMAGES_SEEN / len(data.train)), 1), MOST_EPOCHS)
    chosen: dict[str, Any] = {"epochs": epochs, "augment": data.augment}
    recipe = Recipe.of(chosen | PRESET_RECIPES.get(options["model"], {}) | options)

    overrides = {"patch_size": options["patch_size"]} if options["patch_size"] else {}
    with seeded(recipe.seed):
        model = create_model(
            options["model"],
            options["group"],
            options["window"],
            len(data.classes),
            backend=options["backend"],
            in_channels=sample.shape[1],
            image_size=side or min(sample.shape[2:]),
            mean=data.mean,
            std=data.std,
            **overrides,
        )
    if model.config.image_size < model.smallest_side:
        raise ValueError(
            f"{options['model']} needs images of at least {model.smallest_side} pixels a side, "
            f"not {model.config.image_size}; pass --image-size, or choose another model"
        )
    filled = {
        name: getattr(model.config, name, None)
        for name in ("group", "window", "patch_size", "image_size")
    }
    count = sum(parameter.numel() for parameter in model.parameters())
    details = ", ".join(filter(None, [filled["group"], f"{count:,} parameters"]))
    settings, title = options | filled | asdict(recipe), f"{options['model']} ({details})"
    return Setup(model, data, recipe, settings, title, partial(save_model, model))
