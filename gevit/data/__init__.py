"""Datasets, split for training."""

from gevit.data.digits import rotated_digits
from gevit.data.splits import Examples, Splits

__all__ = ["Examples", "Splits", "rotated_digits"]
