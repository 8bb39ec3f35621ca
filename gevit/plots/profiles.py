"""The figures of `gevit profile`."""

from itertools import groupby

from matplotlib.figure import Figure

from gevit.profiling import Profile


def plot_epoch_times(profiles: list[Profile]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    times, memory = figure.subplots(1, 2)
    for colour, (window, members) in enumerate(_by_window(profiles).items()):
        for name, style in ("fused", "o-"), ("eager", "s--"):
            timed = [(_label(p), t) for p in members if (t := getattr(p, name)) and t.batch_size]
            if not timed:
                continue
            labels, timings = zip(*timed, strict=True)
            look = {"color": f"C{colour}", "label": f"{name}, window {window}"}
            times.plot(labels, [t.epoch_seconds for t in timings], style, **look)
            memory.plot(
                labels, [t.peak_bytes / t.batch_size / 2**20 for t in timings], style, **look
            )
    source = "fused run, eager extrapolated" if profiles[0].fused.was_run else "extrapolated"
    times.set(title=f"Epoch time ({source})", ylabel="seconds")
    memory.set(title="Peak memory for each image", ylabel="MiB")
    for axes in times, memory:
        axes.set(xlabel="patch size", yscale="log")
        axes.grid(alpha=0.3)
    times.legend()
    return figure


def plot_accuracy_against_time(profiles: list[Profile]) -> Figure:
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for window, members in _by_window(profiles).items():
        points = [(p.fused.epoch_seconds, 100 * (p.test_accuracy or 0)) for p in members]
        axes.plot(*zip(*points, strict=True), "o", label=f"window {window}")
        for profile, point in zip(members, points, strict=True):
            axes.annotate(_label(profile), point, (5, 4), textcoords="offset points")
    axes.set(title="Accuracy against epoch time, by patch size", xscale="log")
    axes.set(xlabel="epoch time, in seconds", ylabel="test accuracy, in %")
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _by_window(profiles: list[Profile]) -> dict[int, list[Profile]]:
    ordered = sorted(profiles, key=lambda profile: (profile.window, profile.patch_size or 0))
    return {window: list(members) for window, members in groupby(ordered, lambda p: p.window)}


def _label(profile: Profile) -> str:
    return str(profile.patch_size or "none")
