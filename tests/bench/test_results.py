from ortops._bench.report import report, table
from ortops._bench.results import Results, Row, load, merge, save


def results(*rows, suite="layers", device="H200"):
    return Results(suite, {"device": device}, rows=list(rows))


def test_merging_replaces_the_measured_columns_and_nothing_else():
    times = {"ort:flash": 5.0, "ort:default": 9.0, "ours": 4.0}
    saved = [results(Row("a", microseconds=times), Row("b", failures={"ours": "wrong"}))]
    (merged,) = merge(saved, results(Row("b", microseconds={"ours": 2.0}), Row("c")))
    assert merged.rows == [saved[0].rows[0], Row("b", microseconds={"ours": 2.0}), Row("c")]
    (merged,) = merge(saved, results(Row("a", microseconds={"ort:default": 8.0})))
    assert merged.rows[0].microseconds == {"ort:default": 8.0, "ours": 4.0}
    (merged,) = merge(saved, results(Row("a", failures={"ours": "wrong"})))
    assert merged.rows[0].best("ours") is None


def test_figures_of_other_devices_and_suites_are_never_mixed(tmp_path):
    tables = [results(Row("a", microseconds={"ort": 5.0}))]
    others = [results(Row("a"), device="H100"), results(Row("a"), suite="sweep")]
    merged = merge(merge(tables, others[0]), others[1])
    save(merged, tmp_path / "results.json")
    assert load(tmp_path / "results.json") == tables + others


def test_a_table_compares_ours_with_the_fastest_baseline_or_with_the_twin():
    layers = results(
        Row(
            "a", microseconds={"ort:flash": 6.0, "ort:default": 9.0, "bare:cudnn": 1.0, "ours": 4.0}
        ),
        Row("b", microseconds={"sdpa": 100.0, "ours": 150.0}, twin_microseconds=120.0),
    )
    assert table(layers, markdown=True).splitlines() == [
        "| Workload | ORT | SDPA | Bare | ortops | Speed-up | Over its twin |",
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: |",
        "| a | 6.00 |  | 1.00 | 4.00 | 1.50 |  |",
        "| b |  | 100 |  | 150 | 0.67 | 1.25 |",
    ]
    assert "1 of 2 rows take at most 1.03" in report(layers)
    assert "The worst is b, at 1.50 times." in report(layers)


def test_generation_is_shown_in_tokens_a_second():
    row = Row("batch", microseconds={"genai:paged": 2e6, "ours": 5e5}, tokens=1000)
    assert table(results(row)).splitlines()[1].split() == ["batch", "500", "2,000", "4.00"]
