"""Rewrite the tables and the chart of docs/performance.md from docs/performance.json.

`ortops bench --merge docs/performance.json` updates the figures. In the page, what stands between
`<!-- PART of SUITE on DEVICE: ROWS -->` and `<!-- end -->` is replaced. DEVICE and ROWS are regular
expressions. Of several devices that match, the one that was added last is shown.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ortops._bench.report import chart, describe_setup, describe_slowest, table
from ortops._bench.results import Results, load

DOCS = Path(__file__).parents[1] / "docs"
_SECTION = re.compile(r"(<!-- (\w+) of (\w+) on (.+?): (.+?) -->\n)(?s:.*?)(<!-- end -->)")


def render(page: str, tables: list[Results], chart_path: Path) -> str:
    """The page with today's figures. Its chart is written to `chart_path`."""

    def draw(results: Results) -> str:
        chart(results, chart_path)
        return f"![Each workload's share of the card's ceiling]({chart_path.name})"

    parts: dict[str, Callable[[Results], str]] = {
        "table": lambda results: table(results, markdown=True),
        "setup": describe_setup,
        "summary": describe_slowest,
        "chart": draw,
    }

    def fill(section: re.Match[str]) -> str:
        opening, part, suite, device, pattern, closing = section.groups()
        for results in reversed(tables):
            rows = [row for row in results.rows if re.search(pattern, row.name)]
            if rows and results.suite == suite and re.search(device, results.setup["device"]):
                return f"{opening}\n{parts[part](replace(results, rows=rows))}\n\n{closing}"
        return f"{opening}\nNot measured.\n\n{closing}"

    return _SECTION.sub(fill, page)


if __name__ == "__main__":
    path, figures = DOCS / "performance.md", load(DOCS / "performance.json")
    path.write_text(render(path.read_text(), figures, DOCS / "performance.svg"))
