import json
import platform
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from pytest_benchmark.plugin import get_cpu_info
from rich.console import Console
from rich.table import Table

from benchmarks.report import ratio_table
from benchmarks.workloads import DEVICE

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


def environment():
    if DEVICE.type == "cuda":
        hardware, compiler = torch.cuda.get_device_name(), "triton"
    else:
        processor, vectors = get_cpu_info()["brand_raw"], torch.backends.cpu.get_cpu_capability()
        hardware = f"{torch.get_num_threads()} cores of {processor} ({vectors})"
        compiler = "numba"
    versions = {"python": platform.python_version()} | {p: version(p) for p in ("torch", compiler)}
    return {"device": DEVICE.type, "hardware": hardware, "versions": versions}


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
        for mode in "forward", "training step":
            header, *rows = ratio_table(RECORDS, mode)
            table = Table(*header, title=f"{mode} on {results['hardware']}")
            for row in rows:
                table.add_row(*row)
            console.print(table)
    terminalreporter.write(captured.get())
