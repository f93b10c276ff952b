"""Reads a table of numbers for the examples that take a CSV file."""

import csv
import sys

import numpy as np
import pandas as pd

TITLE = "If the first line is a title, delete it: only column names may come before the numbers."


def read_table(path):
    """Returns a frame of floats, or exits with the cause. A row of column names is optional."""
    try:
        # With sep=None, pandas takes the separator from the first line.
        cells = pd.read_csv(
            path, sep=None, engine="python", header=None, dtype=str, encoding="utf-8-sig"
        )
    except (pd.errors.EmptyDataError, csv.Error):
        sys.exit(f"{path} is empty, or its first line is blank or has no separator.")
    except pd.errors.ParserError as error:
        sys.exit(f"{path} has a row that does not match its first line ({error}). {TITLE}")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
    except OSError as error:
        sys.exit(f"{path} cannot be read: {error.strerror}.")

    cells.columns += 1
    cells = cells.dropna(how="all").dropna(how="all", axis=1)  # as spreadsheets leave them
    has_names = not cells.empty and _numbers(cells.iloc[0].dropna()).isna().any()
    if has_names:
        cells = cells.iloc[1:].rename(columns=cells.iloc[0].dropna())
    if cells.empty:
        sys.exit(f"{path} has no rows of numbers.")

    # Below a title come either the names, or rows that the title's "separator" does not split.
    first, filled_columns = cells.iloc[0].dropna(), cells.notna().any().sum()
    is_text = filled_columns == 1 or first.str.contains(r"[^\W\d]").all()
    if has_names and is_text and _numbers(first).isna().all():
        sys.exit(f"{path} does not have numbers below its first line. {TITLE}")
    if filled_columns < 2:
        sys.exit(f"{path} needs two or more columns of numbers, separated by , or ; or tabs.")

    table = cells.apply(_numbers)
    for row, column in np.argwhere(~np.isfinite(table.to_numpy())):
        cell = cells.iat[row, column]
        place = f"{path}: row {cells.index[row] + 1}, column {cells.columns.tolist()[column]!r}"
        if pd.isna(cell) or not cell.strip():
            sys.exit(f"{place} is empty or marked as missing. Fill it in, or delete the row.")
        sys.exit(f"{place} is {cell!r}, not a number such as 1234.5.")
    return table.reset_index(drop=True)


def _numbers(cells):
    return pd.to_numeric(cells, errors="coerce").astype(float)
