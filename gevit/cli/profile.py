"""`gevit profile`"""

from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gevit.cli.common import DATA_HELP, BatchSize, Root, console, print_table

if TYPE_CHECKING:
    from gevit.profiling import Profile

STUDY_EXAMPLES = 2621  # the study trained on 1% of PatchCamelyon
# The CSV's columns, and their headings and formats in the table.
COLUMNS = {
    "patch_size": ("Patch", ""),
    "window": ("Window", ""),
    "fused_epoch_seconds": ("Fused epoch, s", ",.1f"),
    "fused_epoch": ("Fused was", ""),
    "eager_epoch_seconds": ("Eager epoch, s", ",.1f"),
    "eager_epoch": ("Eager was", ""),
    "speedup": ("Gain", ".1f"),
    "fused_peak_mib": ("Fused, MiB", ",.0f"),
    "eager_peak_mib": ("Eager, MiB", ",.0f"),
    "fused_batch_size": ("Batch", ""),
    "eager_batch_size": ("Eager's batch", ""),
    "test_accuracy": ("Accuracy", ".1%"),
}


def profile(
    patch_sizes: Annotated[str, Option(help="none is gevit_pcam, on pixels.")] = "none,2,3,6,12,16",
    windows: Annotated[str, Option(help="Odd numbers.")] = "3,5",
    data: Annotated[str | None, Option(help=DATA_HELP, show_default="noise")] = None,
    root: Root = None,
    fraction: Annotated[float, Option(help="The share of --data to use.")] = 1.0,
    examples: Annotated[int, Option(min=1, help="Images in an epoch of noise.")] = STUDY_EXAMPLES,
    image_size: Annotated[int, Option(min=1)] = 96,
    batch_size: BatchSize = 8,
    group: Annotated[str, Option(help="Cn or Dn.")] = "C4",
    epochs: Annotated[int | None, Option(min=1, help="Also train each model, on --data.")] = None,
    eager: Annotated[bool, Option(help="Time eager PyTorch too.")] = True,
    out: Annotated[Path, Option(help="The folder for the CSV and the plots.")] = Path("profile"),
) -> None:
    """Time an epoch for each patch size and window, fused beside eager."""
    if epochs and not data:
        raise ValueError("--epochs needs --data to train on")
    cases = list(product(_numbers(windows, "--windows"), _numbers(patch_sizes, "--patch-sizes")))
    from gevit import plots
    from gevit.data import Request, load_data
    from gevit.files import write_csv
    from gevit.profiling import noise_patches, options_for, profile_one
    from gevit.training.setup import set_up

    request = Request(side=image_size)
    splits = (
        load_data(data, request, root, fraction) if data else noise_patches(examples, image_size)
    )
    options: dict[str, Any] = {"group": group, "image_size": image_size, "batch_size": batch_size}
    options |= {"epochs": epochs} if epochs else {}
    plans = [options_for(patch_size, window, options) for window, patch_size in cases]
    for plan in plans:  # a mistake shows now, and not after minutes
        set_up(plan, splits)

    profiles = []
    for (window, patch_size), plan in zip(cases, plans, strict=True):
        console(errors=True).print(f"Timing the patch size {patch_size or 'none'}, window {window}")
        profiles.append(profile_one(splits, plan, eager))
        rows = [_row(profile) for profile in profiles]
        write_csv(
            out / "profile.csv", [COLUMNS, *([row.get(c, "") for c in COLUMNS] for row in rows)]
        )
    shown = {column: look for column, look in COLUMNS.items() if any(column in row for row in rows)}
    cells = (
        [format(row[c], spec) if c in row else "" for c, (_, spec) in shown.items()] for row in rows
    )
    print_table([heading for heading, _ in shown.values()], cells)

    plots.save_figure(plots.plot_epoch_times(profiles), out / "epoch_time.png")
    if epochs:
        plots.save_figure(plots.plot_accuracy_against_time(profiles), out / "accuracy.png")
    console().print(
        f"An epoch is {len(splits.train):,} images of {image_size}x{image_size}. "
        f"The CSV and the plots are in {out}"
    )


def _numbers(text: str, option: str) -> list[int]:
    """0 stands for none."""
    words = text.lower().replace("none", "0").replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words):
        raise ValueError(f"{option} takes numbers with commas between, not {text!r}")
    return list(dict.fromkeys(map(int, words)))


def _row(profile: "Profile") -> dict[str, Any]:
    row: dict[str, Any] = {"patch_size": profile.patch_size or "none", "window": profile.window}
    for name, timing in ("fused", profile.fused), ("eager", profile.eager):
        if timing and not timing.batch_size:
            row[f"{name}_epoch"] = "too large"
        elif timing:
            row[f"{name}_epoch_seconds"] = round(timing.epoch_seconds, 3)
            row[f"{name}_epoch"] = "run" if timing.was_run else "extrapolated"
            row[f"{name}_peak_mib"] = round(timing.peak_bytes / 2**20, 1)
            row[f"{name}_batch_size"] = timing.batch_size
    if profile.eager and profile.eager.batch_size:
        row["speedup"] = round(profile.eager.epoch_seconds / profile.fused.epoch_seconds, 2)
    if profile.test_accuracy is not None:
        row["test_accuracy"] = profile.test_accuracy
    return row
