"""The manual, the layering and the package as installed."""

import ast
import json
import re
import subprocess
import sys

import matplotlib
import pytest

from tests.common import ROOT, output_of, start_python

matplotlib.use("Agg")
blocks = lambda page: re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks(page)]
LAYERS = [
    "_version _warnings _optional _trees _options losses",
    "_staging",
    "_parts stop",
    "_engine",
    "_inputs",
    "_history _messages",
    "_result",
    "_driver _sweep_result",
    "_minimize",
    "_sweep _textbook",
    "diagnostics",
    "estimators plot __init__",
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page)), page.name, "exec"), {})


def test_imports_run_one_way():
    level = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    for path in (ROOT / "jaxgd").rglob("*.py"):
        own = path.relative_to(ROOT / "jaxgd").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxgd"):
                for used in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert used == own or level[used] < level[own], (path, used)


def test_no_extra_is_imported_and_a_missing_one_is_named():
    code = """
import sys, jaxgd
extras = ["sklearn", "matplotlib", "pandas", "orbax"]
assert not set(extras) & set(sys.modules)
sys.modules.update(dict.fromkeys(extras))
for use in (lambda: jaxgd.plot, lambda: jaxgd.estimators, lambda: jaxgd.load(".")):
    try:
        use()
    except ModuleNotFoundError as error:
        print(error)
"""
    remedies = re.findall(r"pip install ([\w-]+)", output_of(start_python("-c", code)))
    assert remedies == ["matplotlib", "scikit-learn", "orbax-checkpoint"]


@pytest.mark.slow
def test_the_quick_benchmark_reports_ratios(tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "--quick",
        "sparse_features",
        "--json",
        tmp_path / "out.json",
    ]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    (row,) = json.loads((tmp_path / "out.json").read_text())["suites"]["sparse_features"]
    assert row["ratio"] > 0 and row["note"] is None  # both reached the same loss
