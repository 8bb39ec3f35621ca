import json
from pathlib import Path

import pytest
from rich.console import Console
from rich.table import Table

from benchmarks.hardware import environment
from benchmarks.report import ratio_table, search_table

RECORDS = []


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="also run the shape sweep and large inputs"
    )
    parser.addoption("--results", type=Path, help="write the results to this JSON file")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full", False):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(autouse=True)
def record(benchmark):
    yield
    if benchmark.stats:
        stats = benchmark.stats.stats
        RECORDS.append(benchmark.extra_info | {"seconds": stats.median, "rounds": stats.rounds})


@pytest.hookimpl(wrapper=True, tryfirst=True)  # so that the ratios come last
def pytest_terminal_summary(terminalreporter, config):
    yield
    if not RECORDS:
        return
    results = environment() | {"records": RECORDS}
    if path := config.getoption("--results", None):
        path.write_text(json.dumps(results, indent=1) + "\n")
    console = Console(width=160)
    with console.capture() as captured:
        tables = {mode: ratio_table(RECORDS, mode) for mode in ("forward", "training step")}
        for title, (header, *rows) in (tables | {"search": search_table(RECORDS)}).items():
            table = Table(*header, title=f"{title} on {results['hardware']}")
            for row in rows:
                table.add_row(*row)
            if rows:
                console.print(table)
    terminalreporter.write(captured.get())
