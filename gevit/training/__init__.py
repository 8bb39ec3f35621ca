"""The one trainer, for every model."""

from gevit.training.evaluation import accuracy
from gevit.training.loop import fit
from gevit.training.recipe import Recipe
from gevit.training.step import make_accelerator

__all__ = ["Recipe", "accuracy", "fit", "make_accelerator"]
