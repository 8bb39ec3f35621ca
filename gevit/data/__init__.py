"""Datasets, split for training."""

from gevit.data.catalogue import NAMES, load_data
from gevit.data.splits import Examples, Request, Splits

__all__ = ["NAMES", "Examples", "Request", "Splits", "load_data"]
