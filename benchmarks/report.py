"""Tables and the chart. `python -m benchmarks.report` refreshes those in docs/performance.md."""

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


def chart(suites):
    from matplotlib import pyplot

    names = ("mini_batches", "full_batches", "networks")
    rows = [
        row
        for name in names
        for row in suites[name]
        if "ratio" in row and row["target"] and "squared" not in row["work"]
    ][::-1]
    figure, ax = pyplot.subplots(figsize=(9, 0.27 * len(rows) + 1), layout="constrained")
    bars = ax.barh(
        [f"{row['work']}: {row['rival']}" for row in rows], [row["ratio"] for row in rows], 0.6
    )
    ax.bar_label(bars, fmt="%.1f", padding=18, fontsize=8)
    ax.plot([row["target"] for row in rows], range(len(rows)), "k|", label="target")
    ax.set(xlabel="rival's time ÷ jaxgd's, repeat call", ylim=(-1, len(rows)))
    ax.margins(x=0.14)
    ax.tick_params(labelsize=8)
    ax.legend(loc="lower right")
    figure.savefig(DOCS / "figures" / "speed.png", dpi=110)


def main():
    results = {
        path.stem: json.loads(path.read_text())["suites"]
        for path in (HERE / "results").glob("*.json")
    }
    page = DOCS / "performance.md"

    def table(match):
        rows = [row for suite in match[3].split() for row in results[match[2]][suite]]
        # First calls here depend on what earlier rows compiled; `first_calls` measures them.
        rows = [{name: row[name] for name in row if " first " not in name} for row in rows]
        return f"{match[1]}\n\n{markdown(rows)}\n\n<!-- end -->"

    page.write_text(
        re.sub(r"(<!-- (\S+) ([\w ]+) -->).*?<!-- end -->", table, page.read_text(), flags=re.S)
    )
    chart(results["cpu"])


if __name__ == "__main__":
    main()
