import ast
import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

ORDER = ["sae", "posthoc", "gevit", "gevit_kernels"]  # a package may import any to its right


@pytest.mark.parametrize("folder", ["sae", "posthoc", "gevit", "kernels/gevit_kernels"])
def test_imports_run_one_way(folder):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    assert "torch" in imported
    assert not imported & set(ORDER[: ORDER.index(folder.split("/")[-1])])


@pytest.mark.parametrize("package", ["gevit", "posthoc", "sae"])
def test_help_does_not_import_torch(package):
    command = [sys.executable, "-X", "importtime", "-m", package, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "evaluate" in result.stdout
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_a_table_ends_quietly_when_its_reader_has_left():
    code = "from gevit.cli.common import print_table; print_table(['a'], [['b']] * 10_000)"
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        result = subprocess.run([sys.executable, "-c", code], stdout=pipe, stderr=subprocess.PIPE)
    assert not result.stderr


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{n}.md"
            for n in ("layers", "models", "training", "commands", "posthoc", "autoencoders")
        ),
    ],
)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
