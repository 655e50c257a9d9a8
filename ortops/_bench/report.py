"""Results as a table and as a chart."""

from pathlib import Path

from ortops._bench.results import Results, Row, column_of, tera

_TITLES = {
    "exported": "As exported",
    "onnxscript": "onnxscript",
    "ort": "ORT",
    "fa3": "FA3",
    "bare": "Bare",
    "sdpa": "SDPA",
    "ours-no-graph": "ortops, no graph",
    "ours-paged": "ortops, paged",
    "ours-qkv": "ortops, one QKV",
    "ours": "ortops",
}
_BASELINES = {"layers": "ort", "model": "onnxscript"}
_COLORS = {"ours": "#0b6bcb", "ours-paged": "#6fb1f0", "ort": "#8c8c8c", "onnxscript": "#8c8c8c"}


def _columns(results: Results) -> list[str]:
    present = {column_of(peer) for row in results.rows for peer in row.microseconds | row.failures}
    return [column for column in _TITLES if column in present]


def _ratio(top: float | None, bottom: float | None) -> str:
    return f"{top / bottom:.2f}" if top and bottom else ""


def _time(results: Results, row: Row, column: str) -> str:
    if (microseconds := row.best(column)) is None:
        return "failed" if column in map(column_of, row.failures) else ""
    if results.suite == "model":
        return f"{microseconds / 1000:.2f}"
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def _cells(results: Results) -> list[list[str]]:
    columns, baseline = _columns(results), _BASELINES.get(results.suite)
    comparison = f"{_TITLES[baseline]} / ortops" if baseline else "ortops / twin"
    lines = [["Workload", *map(_TITLES.__getitem__, columns), comparison, "Rate", "Of ceiling"]]
    ours = {row.name: row.best("ours") for row in results.rows}
    for row in results.rows:
        time = ours[row.name]
        rate, share = results.rate(row, time) if time else ("", None)
        twin = row.twin_microseconds or ours.get(row.twin)
        ratio = _ratio(row.best(baseline), time) if baseline else _ratio(time, twin)
        times = [_time(results, row, column) for column in columns]
        lines.append([row.name, *times, ratio, rate, f"{share:.0%}" if share else ""])
    return lines


def table(results: Results, markdown: bool = False) -> str:
    lines = _cells(results)
    if markdown:
        lines.insert(1, ["---"] + ["---:"] * (len(lines[0]) - 1))
        body = [f"| {' | '.join(line)} |" for line in lines]
    else:
        first, *widths = (max(map(len, column)) for column in zip(*lines))
        body = [
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
            for name, *cells in lines
        ]
    unit = "Milliseconds a step" if results.suite == "model" else "Microseconds a layer"
    notes = [f"{unit}. " + ", ".join(f"{key}: {value}" for key, value in results.setup.items())]
    if results.ceilings:
        copy, matmul = results.ceilings["copy_tb_s"], results.ceilings["matmul_tflop_s"]
        notes.append(
            f"Ceilings: copy {tera(copy, 'B/s')}, matrix product {tera(matmul, 'FLOP/s')}."
        )
    if "bare" in _columns(results):
        notes.append("Bare: the faster of FA3 and cuDNN, with no rotary and no cache append.")
    for row in results.rows:
        notes += [f"{row.name}, {peer}: {reason}" for peer, reason in row.failures.items()]
    return "\n".join([*body, "", *notes])


def chart(results: Results, path: Path) -> None:
    """Each peer's share of the ceiling, which puts all rows on one axis."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    baseline = _BASELINES.get(results.suite)
    columns = [column for column in _COLORS if column in _columns(results)]
    height = 0.8 / max(len(columns), 1)
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(results.rows)), layout="constrained")
    axes = figure.subplots()
    for place, column in enumerate(columns):
        rows = [(y, row, time) for y, row in enumerate(results.rows) if (time := row.best(column))]
        bars = axes.barh(
            [y - 0.4 + (place + 0.5) * height for y, _, _ in rows],
            [results.rate(row, time)[1] or 0 for _, row, time in rows],
            height,
            color=_COLORS[column],
            label=_TITLES[column],
        )
        if column == "ours" and baseline:
            ratios = (_ratio(row.best(baseline), time) for _, row, time in rows)
            axes.bar_label(bars, [ratio and f"{ratio}x" for ratio in ratios], padding=3, size=8)
    axes.set_yticks(range(len(results.rows)), [row.name for row in results.rows], size=9)
    axes.set_ylim(len(results.rows) - 0.5, -0.5)
    axes.set_xlim(0, max(1.0, axes.get_xlim()[1] * 1.07))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    labels = f"; labels give the speed-up over {_TITLES[baseline]}" if baseline else ""
    axes.set_xlabel(f"Share of the copy or matrix-product ceiling{labels}", size=9)
    axes.set_title(results.setup.get("device", ""), loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(columns) or 1, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ortops"}):
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
