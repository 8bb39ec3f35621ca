"""Pictures of what a model does. Each function returns a matplotlib figure."""

from gevit.plots.canvas import save_figure
from gevit.plots.inside import plot_attention, plot_features, plot_positions
from gevit.plots.profiles import plot_accuracy_against_time, plot_epoch_times
from gevit.plots.turning import plot_turning

__all__ = [
    "plot_accuracy_against_time",
    "plot_attention",
    "plot_epoch_times",
    "plot_features",
    "plot_positions",
    "plot_turning",
    "save_figure",
]
