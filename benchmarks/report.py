"""Writes docs/performance.md and its chart from the saved results: python -m benchmarks.report"""

import json
from collections import defaultdict
from pathlib import Path

FOLDER = Path(__file__).parent
DOCS = FOLDER.parent / "docs"
STEP = "training step"
GRAPH = "fused, CUDA graph"
LIMITS = "matrix product", "loop in registers"
CHARTED = 9  # the first workloads


def by_workload(records, mode):
    workloads = defaultdict(dict)
    for record in records:
        if record.get("mode") == mode:
            workloads[record["name"]][record["implementation"]] = record
    return {name: runs for name, runs in workloads.items() if {"fused", "eager"} <= runs.keys()}


def ratio(runs, slow="eager", fast="fused"):
    return runs[slow]["seconds"] / runs[fast]["seconds"]


def fastest(runs):
    return GRAPH if GRAPH in runs else "fused"


def milliseconds(record):
    value = 1000 * record["seconds"]
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def mebibytes(count):
    return f"{count / 2**20:,.{0 if count > 10 * 2**20 else 1}f}"


def limit(records):
    """The highest rate of multiply-adds that test_limit.py found, and how."""
    rates = [(r["multiply_adds"] / r["seconds"], r["name"]) for r in records if r["name"] in LIMITS]
    return max(rates, default=(0, None))


def ratio_table(records, mode):
    """A header and rows of text. Columns that no workload fills are left out."""
    rows, (peak, _) = [], limit(records)
    for name, runs in by_workload(records, mode).items():
        fused, eager, graphed = runs["fused"], runs["eager"], runs[fastest(runs)]
        row = {
            "Work": name,
            "Batch": str(fused["batch"]),
            "Fused, ms": milliseconds(fused),
            "Eager, ms": milliseconds(eager),
            "Gain": f"{ratio(runs):.1f}x",
            "Fused, MiB": mebibytes(fused["peak_bytes"]),
            "Eager, MiB": mebibytes(eager["peak_bytes"]),
        }
        if graphed is not fused:
            row["As a graph, ms"] = milliseconds(graphed)
            row["Gain as a graph"] = f"{ratio(runs, fast=fastest(runs)):.1f}x"
        if "torch.compile" in runs:
            row["Gain on torch.compile"] = f"{ratio(runs, slow='torch.compile'):.1f}x" + (
                f", {ratio(runs, 'torch.compile', GRAPH):.1f}x as a graph" if GRAPH in runs else ""
            )
        if peak and "multiply_adds" in fused:
            row["Share of limit"] = f"{fused['multiply_adds'] / graphed['seconds'] / peak:.0%}"
        rows.append(row)
    header = list(dict.fromkeys(column for row in rows for column in row))
    return [header, *([row.get(column, "") for column in header] for row in rows)]


def smallest_gains(records):
    cases = [
        (name, mode, runs)
        for mode in ("forward", STEP)
        for name, runs in by_workload(records, mode).items()
    ]
    table = [["Work", "Pass", "Gain", "Fused time over its projections' time"]]
    for name, mode, runs in sorted(cases, key=lambda case: ratio(case[2]))[:6]:
        share = f"{ratio(runs, 'fused', 'projections'):.1f}" if "projections" in runs else ""
        table.append([name, mode, f"{ratio(runs):.1f}x", share])
    return table


def process_table(records, cold):
    rows = [r for r in records if r.get("cold") is cold]
    if cold:
        return [["Preset", "First step, s"], *([r["name"], f"{r['first_step']:.0f}"] for r in rows)]
    return [
        ["Work", "Parameters", "Step, s", "Whole process, MiB"],
        *(
            [r["name"], f"{r['parameters']:,}", f"{r['step']:.3f}", mebibytes(r["process_bytes"])]
            for r in rows
        ),
    ]


def plain_table(records):
    rows = [r for r in records if r.get("plain")]
    return [
        ["Model", "Batch", "Step, ms", "MiB"],
        *([r["name"], str(r["batch"]), milliseconds(r), mebibytes(r["peak_bytes"])] for r in rows),
    ]


def posthoc_table(records):
    whole, alone = (
        {r["name"]: r for r in records if r.get("with_backbone") is kind} for kind in (True, False)
    )
    table = [["Wrapper", "Own time, ms", "Share of the backbone's", "With ResNet-18, ms", "MiB"]]
    for name in whole | alone:
        own, both = ["", ""], ["", ""]
        if name in alone:
            share = alone[name]["seconds"] / whole["backbone, D4"]["seconds"]
            own = [milliseconds(alone[name]), f"{share:.1%}"]
        if name in whole:
            both = [milliseconds(whole[name]), mebibytes(whole[name]["peak_bytes"])]
        table.append([name, *own, *both])
    return table


def search_table(records):
    works = defaultdict(dict)
    for record in records:
        if "search" in record:
            works[record["name"]][record["search"]] = record
    table = [["Work", "Ours, ms", "Peers, ms", "Gain", "Ours, MiB", "Torch, MiB"]]
    for name, runs in works.items():
        each = {who: {"seconds": run["seconds"] / run["count"]} for who, run in runs.items()}
        if "ours" in runs:
            peers = [who for who in runs if who != "ours"]
            table.append(
                [
                    name + ", each query" * (runs["ours"]["count"] > 1),
                    milliseconds(each["ours"]),
                    "; ".join(f"{who} {milliseconds(each[who])}" for who in peers),
                    "; ".join(times(ratio(each, who, "ours")) for who in peers),
                    mebibytes(runs["ours"]["peak_bytes"]),
                    mebibytes(runs["torch"]["peak_bytes"]) if "torch" in runs else "",
                ]
            )
    return table


def times(gain):
    return f"{gain:,.{0 if gain >= 100 else 1}f}x"


def markdown(table):
    header, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def section(results):
    records = results["records"]
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    peak, source = limit(records)
    parts = {
        "Training step": ratio_table(records, STEP),
        "Training step of the models without group attention": plain_table(records),
        "Forward": ratio_table(records, "forward"),
        "Where the gain is smallest": smallest_gains(records),
        "Post-hoc invariance": posthoc_table(records),
        "Search, encoding and autoencoder training": search_table(records),
        "Large inputs": process_table(records, cold=False),
        "Compiling": process_table(records, cold=True),
    }
    return "\n\n".join(
        [
            f"## {results['hardware']}",
            f"With {versions}. The limit is {peak / 1e9:,.0f} billion multiply-adds a second, in a "
            f"{source}.",
            *(f"### {title}\n\n{markdown(table)}" for title, table in parts.items() if table[1:]),
        ]
    )


def saved_results():
    """Files from the same hardware make one section."""
    merged = {}
    for path in sorted((FOLDER / "results").glob("*.json")):
        results = json.loads(path.read_text())
        merged.setdefault(results["hardware"], results | {"records": []})["records"] += results[
            "records"
        ]
    return list(merged.values())


def page(all_results):
    sections = [section(results) for results in all_results]
    return (FOLDER / "method.md").read_text() + "\n" + "\n\n".join(sections) + "\n"


def draw_chart(all_results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3 * len(all_results)), layout="constrained")
    panels = figure.subplots(len(all_results), squeeze=False)[:, 0]
    for axes, results in zip(panels, all_results, strict=True):
        gains = {
            name: ratio(runs, fast=fastest(runs))
            for name, runs in by_workload(results["records"], STEP).items()
        }
        names = list(gains)[:CHARTED]
        axes.bar_label(axes.barh(names, [gains[name] for name in names]), fmt="%.0fx", padding=3)
        axes.invert_yaxis()
        axes.set_title(
            f"Training step: times faster than eager PyTorch\n{results['hardware']}"
            + ", fused as a CUDA graph" * (results["device"] == "cuda"),
            size=10,
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    (DOCS / "performance.md").write_text(page(saved_results()))
    draw_chart(saved_results(), DOCS / "speed.png")
