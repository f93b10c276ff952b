"""Tables and the chart. `python -m benchmarks.report` refreshes docs/benchmarks.md."""

import json
import re
from pathlib import Path

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"


def markdown(rows):
    columns = [
        name
        for name in dict.fromkeys(key for row in rows for key in row)
        if any(row.get(name) is not None for row in rows)
    ]

    def cell(row, name):
        value = row.get(name)
        text = "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
        if name == "copies" and row.get("at most") and value > row["at most"]:
            return f"**{text}** (over)"
        missed = name == "ratio" and row.get("target") and value < row["target"]
        return f"**{text}** (short)" if missed else text

    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row, name) for name in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows):
    """Each whole script against its best rival."""
    from matplotlib import pyplot

    slowest_first = sorted(rows, key=lambda row: -row["ratio"])
    best = sorted(
        {row["work"]: row for row in slowest_first}.values(), key=lambda row: row["ratio"]
    )
    figure, ax = pyplot.subplots(figsize=(8, 0.45 * len(best) + 0.8), layout="constrained")
    labels = [f"{row['work']}\nagainst {row['rival']}" for row in best]
    bars = ax.barh(labels, [row["ratio"] for row in best], 0.6)
    ax.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    ax.axvline(1, color="lightgrey", zorder=0)
    ax.set(xlabel="best rival's time ÷ jaxgd's, whole script")
    ax.margins(x=0.1)
    ax.tick_params(labelsize=8)
    figure.savefig(DOCS / "figures" / "speed.png", dpi=110)


def main():
    results = {
        path.stem: json.loads(path.read_text())["suites"]
        for path in (HERE / "results").glob("*.json")
    }
    page = DOCS / "benchmarks.md"

    def table(match):
        rows = [row for suite in match[3].split() for row in results[match[2]][suite]]
        # First calls here depend on what earlier rows compiled; `first_calls` measures them.
        rows = [{name: row[name] for name in row if " first " not in name} for row in rows]
        return f"{match[1]}\n\n{markdown(rows)}\n\n<!-- end -->"

    page.write_text(
        re.sub(r"(<!-- (\S+) ([\w ]+) -->).*?<!-- end -->", table, page.read_text(), flags=re.S)
    )
    chart(results["cpu"]["whole_scripts"])


if __name__ == "__main__":
    main()
