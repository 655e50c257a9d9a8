"""docs/performance.md and its chart show what docs/performance.json holds."""

import runpy
from pathlib import Path
from xml.etree import ElementTree

from ortops._bench.results import Results, Row, load

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
render = runpy.run_path(str(ROOT / "scripts" / "performance.py"))["render"]


def labels(chart):
    """Its words and figures. The shapes and the ticks depend on matplotlib's version."""
    texts = ElementTree.parse(chart).iter("{http://www.w3.org/2000/svg}text")
    return [text.text for text in texts if not text.text.endswith("%")]


def test_the_page_and_its_chart_are_up_to_date(tmp_path):
    page, chart = (DOCS / "performance.md").read_text(), tmp_path / "performance.svg"
    remedy = "run scripts/performance.py"
    assert render(page, load(DOCS / "performance.json"), chart) == page, remedy
    assert labels(chart) == labels(DOCS / chart.name), remedy


def test_a_section_gets_its_own_rows_and_the_prose_stays(tmp_path):
    rows = [Row(name, microseconds={"ours": 2.0}) for name in ("decode", "prefill")]
    others = [Row("decode", microseconds={"ours": 3.0})]
    devices = {"H200": others, "H100": rows, "CPU": others}
    tables = [Results("layers", {"device": name}, {}, x) for name, x in devices.items()]
    page = "Before.\n<!-- table of layers on H.00: ^de -->\n{}<!-- end -->\nAfter.\n"
    table = "\n| Workload | ortops |\n| --- | ---: |\n| decode | 2.00 |\n\n"
    assert render(page.format("| stale |\n"), tables, tmp_path) == page.format(table)
