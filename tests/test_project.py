"""The manual, the layering and the package as installed."""

import ast
import graphlib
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
    "_version _warnings _optional _backend _status _options _loss_forms _checks losses",
    "_trees",
    "_staging stop",
    "_data",
    "_objective",
    "_methods _verdict",
    "_loop",
    "_result",
    "_run",
    "_checkpoint _sweep",
    "_api",
    "diagnostics _uncertainty",
    "estimators plot __init__",
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page)), page.name, "exec"), {})


def imports():
    """For each module of the package, those that it imports, as dotted names below `jaxgd`."""
    paths = sorted((ROOT / "jaxgd").rglob("*.py"))
    modules = {".".join(p.relative_to(ROOT / "jaxgd").with_suffix("").parts): p for p in paths}

    def used_by(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxgd"):
                for alias in node.names:
                    whole = [*node.module.split(".")[1:], alias.name]
                    yield ".".join(whole if ".".join(whole) in modules else whole[:-1])

    return {name: set(used_by(path)) for name, path in modules.items()}


def test_imports_run_one_way_between_folders_and_within_them():
    level = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    for module, used in imports().items():
        own = module.split(".")[0]
        for folder in {name.split(".")[0] for name in used} - {own}:
            assert level[folder] < level[own], (module, folder)
    graphlib.TopologicalSorter(imports()).prepare()  # raises on a cycle


def test_the_loop_and_the_driver_name_no_method():
    for module, used in imports().items():
        if module.startswith(("_loop", "_run", "_verdict")):
            assert {name for name in used if name.startswith("_methods")} <= {"_methods.contract"}


def test_importing_needs_no_experimental_module():
    for path in (ROOT / "jaxgd").rglob("*.py"):
        assert not re.search(r"^(from|import) .*experimental", path.read_text(), re.M), path


@pytest.mark.slow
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
