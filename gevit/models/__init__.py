"""Models, their presets and their files."""

from gevit.models.base import Classifier, ModelConfig
from gevit.models.checkpoints import load_model, save_model
from gevit.models.factory import create_model, open_model
from gevit.models.presets import PRESETS

__all__ = [
    "PRESETS",
    "Classifier",
    "ModelConfig",
    "create_model",
    "load_model",
    "open_model",
    "save_model",
]
