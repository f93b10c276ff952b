"""The files that the CSV examples accept, and the cause that they give for each refusal."""

import os
import subprocess
import sys
from importlib import import_module

import pytest
from numpy.testing import assert_array_equal

from examples.csv_table import read_table
from tests.common import ROOT

separators = pytest.mark.parametrize("separator", [",", ";", "\t"])


@pytest.fixture
def file(tmp_path):
    def write(text, separator=",", encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(text.replace("|", separator).encode(encoding))
        return path

    return write


@separators
@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1.5|2\n3|-4e0\n", [1, 2]),
        ("\ufeff1.5|2\r\n3|-4\r\n", [1, 2]),
        ("x|y\n1.5|2\n\n3|-4", ["x", "y"]),
        ("x|x\n1.5|2\n3|-4\n", ["x", "x"]),
        ("living area|sale price\n1.5| 2\n3| -4\n", ["living area", "sale price"]),
        ('"area, m2"|"price"\n"1.5"|2\n3|-4\n', ["area, m2", "price"]),
        ("x|y|\n1.5|2|\n||\n3|-4|\n", ["x", "y"]),
    ],
)
def test_a_table_is_read(file, separator, text, names):
    table = read_table(file(text, separator))
    assert_array_equal(table, [[1.5, 2], [3, -4]])
    assert list(table.columns) == names


@separators
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty, or its first line is blank"),
        ("\n\n", "is empty, or its first line is blank"),
        ("\nx|y\n1|2\n", "is empty, or its first line is blank"),
        ("x|y\n", "has no rows of numbers"),
        ("|\n|\n", "has no rows of numbers"),
        ("Houses\nx|y\n1|2\n", "not have numbers below its first line. If .* is a title"),
        ("House prices\n1|2\n3|4\n", "not have numbers below its first line. If .* is a title"),
        ("House prices|\nx|y\n1|2\n", "not have numbers below its first line. If .* is a title"),
        ("Houses|2024\nx|y|z\n1|2|3\n", "does not match its first line .* is a title"),
        ("x|y\n1|2\n3|4|5\n", "does not match its first line .*line 3"),
        ("price\n1\n2\n", "needs two or more columns"),
        ("x|y\n1|2\n3|\n", "row 3, column 'y' is empty"),
        ("x|y\n1|2\n3\n", "row 3, column 'y' is empty"),
        ("x|y\n1|2\n |4\n", "row 3, column 'x' is empty"),
        ("x|y|z\n1|2|\n3|4|\n", "row 2, column 'z' is empty"),
        ("1||3\n4|5|6\n", "row 1, column 2 is empty"),
        ("x|y\n1|NA\n3|4\n", "row 2, column 'y' is empty or marked as missing"),
        ("x|y\n1|2\nOslo|4\n", "row 3, column 'x' is 'Oslo', not a number"),
        ("x|y\n1|inf\n", "row 2, column 'y' is 'inf', not a number"),
    ],
)
def test_a_refusal_names_its_cause(file, separator, text, message):
    with pytest.raises(SystemExit, match=message):
        read_table(file(text, separator))


def test_a_decimal_comma_is_not_taken_for_a_separator(file):
    with pytest.raises(SystemExit, match=r"is '1,5', not a number such as 1234\.5"):
        read_table(file("x;y\n1,5;2,5\n3,5;4,5\n"))
    with pytest.raises(SystemExit, match="is '5;4', not a number"):
        read_table(file("1,5;2,5\n3,5;4,5\n"))


def test_a_file_that_cannot_be_read(file, tmp_path):
    with pytest.raises(SystemExit, match="cannot be read: No such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(SystemExit, match="is not UTF-8 text"):
        read_table(file("x|y\n1|2\n", encoding="utf-16"))


def test_population_profit_needs_two_columns(file):
    with pytest.raises(SystemExit, match="two columns, population and profit, but has 3"):
        import_module("examples.teaching.population_profit").main(file("1;2;3\n4;5;6\n"))


@pytest.mark.slow
@pytest.mark.parametrize("script", ["three_modes.py", "teaching/population_profit.py"])
def test_a_script_exits_with_the_cause_from_any_folder(file, tmp_path, script):
    command = [sys.executable, ROOT / "examples" / script, file("x;y\n1;2\n3;\n")]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 1 and "row 3, column 'y' is empty" in run.stderr
    assert "Traceback" not in run.stderr
