"""Models, their presets, and their files."""

from gevit.models.checkpoints import load_model, save_model
from gevit.models.factory import create_model
from gevit.models.gevit import GEViT, GEViTConfig
from gevit.models.presets import PRESETS

__all__ = ["PRESETS", "GEViT", "GEViTConfig", "create_model", "load_model", "save_model"]
