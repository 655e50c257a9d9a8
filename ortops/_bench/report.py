"""Results as a table and as a chart."""

from pathlib import Path

from ortops._bench.results import Results, Row, tera

_TITLES = {
    "genai": "genai",
    "override": "genai with the override",
    "ort": "ORT",
    "sdpa": "SDPA",
    "fa3": "FA3",
    "bare": "Bare",
    "ours": "ortops",
}
_GREY = "#8c8c8c"
_COLORS = {"ours": "#0b6bcb", "override": "#6fb1f0", "ort": _GREY, "sdpa": "#ccc", "genai": _GREY}


def _columns(results: Results) -> list[str]:
    present = {column for row in results.rows for column in row.columns}
    return [column for column in _TITLES if column in present] + sorted(present - {*_TITLES})


def _unit(results: Results) -> str:
    if any(row.tokens for row in results.rows):
        return "Tokens a second"
    return "Milliseconds" if results.suite in ("model", "fusion") else "Microseconds"


def _figure(row: Row, column: str, unit: str) -> str:
    if (microseconds := row.best(column)) is None:
        return "failed" if column in row.columns else ""
    if row.tokens:
        return f"{row.tokens / microseconds * 1e6:,.0f}"
    time = microseconds / 1000 if unit == "Milliseconds" else microseconds
    return f"{time:.{2 if time < 10 else 1 if time < 100 else 0}f}"


def _cells(results: Results, row: Row) -> dict[str, str]:
    unit = _unit(results)
    cells = {"Workload": row.name}
    cells |= {_TITLES.get(name, name): _figure(row, name, unit) for name in _columns(results)}
    time, speedup, twin = row.best("ours"), row.speedup(), row.twin_microseconds
    rate, share = results.rate(row, time) if time and results.ceilings else ("", None)
    return cells | {
        "Speed-up": f"{speedup:.2f}" if speedup else "",
        "Over its twin": f"{time / twin:.2f}" if time and twin else "",
        "Rate": rate,
        "Of ceiling": f"{share:.0%}" if share else "",
    }


def table(results: Results, markdown: bool = False) -> str:
    rows = [_cells(results, row) for row in results.rows]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    lines = [titles, *([row[title] for title in titles] for row in rows)]
    if markdown:
        lines.insert(1, ["---"] + ["---:"] * (len(titles) - 1))
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in lines
    )


def describe_setup(results: Results) -> str:
    versions = ", ".join(f"{key} {x}" for key, x in results.setup.items() if key != "device")
    text = f"{results.setup['device']}; {versions}."
    if results.ceilings:
        copy, matmul = results.ceilings["copy_tb_s"], results.ceilings["matmul_tflop_s"]
        text += f"\nCeilings: copy {tera(copy, 'B/s')}, matrix product {tera(matmul, 'FLOP/s')}."
    return text


def describe_slowest(results: Results) -> str:
    """How many rows are no slower than their baseline, and which is the worst."""
    costs = {row.name: 1 / speedup for row in results.rows if (speedup := row.speedup())}
    if not costs:
        return ""
    level, worst = sum(cost <= 1.03 for cost in costs.values()), max(costs, key=costs.__getitem__)
    return (
        f"{level} of {len(costs)} rows take at most 1.03 times their baseline's time.\n"
        f"The worst is {worst}, at {costs[worst]:.2f} times."
    )


def report(results: Results, markdown: bool = False) -> str:
    notes = [f"{_unit(results)}. {describe_setup(results)}", describe_slowest(results)]
    if "bare" in _columns(results):
        notes.append("Bare: the faster of FA3 and cuDNN, with no rotary and no cache append.")
    for row in results.rows:
        notes += [f"{row.name}, {peer}: {reason}" for peer, reason in row.failures.items()]
    return "\n".join([table(results, markdown), "", *filter(None, notes)])


def chart(results: Results, path: Path) -> None:
    """Shares of the ceiling, or else of the fastest peer's speed: both put all rows on one axis."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    def share(row: Row, time: float) -> float:
        fastest = min(row.microseconds.values())
        return results.rate(row, time)[1] if results.ceilings else fastest / time

    columns = [column for column in _COLORS if column in _columns(results)]
    height = 0.8 / max(len(columns), 1)
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(results.rows)), layout="constrained")
    axes = figure.subplots()
    for place, column in enumerate(columns):
        rows = [(y, row, time) for y, row in enumerate(results.rows) if (time := row.best(column))]
        bars = axes.barh(
            [y - 0.4 + (place + 0.5) * height for y, _, _ in rows],
            [share(row, time) for _, row, time in rows],
            height,
            color=_COLORS[column],
            label=_TITLES[column],
        )
        if column == "ours":
            speedups = (row.speedup() for _, row, _ in rows)
            axes.bar_label(bars, [f"{x:.2f}x" if x else "" for x in speedups], padding=3, size=8)
    axes.set_yticks(range(len(results.rows)), [row.name for row in results.rows], size=9)
    axes.set_ylim(len(results.rows) - 0.5, -0.5)
    axes.set_xlim(0, max(1.0, axes.get_xlim()[1] * 1.07))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    whole = "the copy or matrix-product ceiling" if results.ceilings else "the best speed"
    axes.set_xlabel(f"Share of {whole}; labels give the speed-up", size=9)
    axes.set_title(results.setup["device"], loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(columns) or 1, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ortops"}):
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
