import json

import pytest


def test_the_command_measures_saves_merges_and_redraws(ortops, tmp_path):
    saved, merged, chart = (tmp_path / name for name in ("run.json", "all.json", "chart.svg"))
    options = ("--device=cpu", "--threads=1", "--merge", merged)
    status, shown, _ = ortops("bench", "smollm2", "--json", saved, *options)
    assert status == 0
    (row,) = json.loads(saved.read_text())["rows"]
    times = row["microseconds"]
    assert f"{times['ort:default'] / times['ours']:.2f}" in shown.splitlines()[1].split()
    assert ortops("bench", "--load", saved)[1] == shown

    assert ortops("bench", "--suite=sweep", "--count=1", "--peers=ours", *options)[0] == 0
    assert [table["suite"] for table in json.loads(merged.read_text())] == ["layers", "sweep"]
    markdown = ortops("bench", "--load", merged, "--markdown", "--chart", chart)[1]
    assert markdown.startswith("| Workload | ORT | ortops | Speed-up |\n")
    assert "cpu-smollm2-32" in chart.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["("], "not a regular expression"),
        (["nothing"], "no row of that suite matches"),
        (["--peers=vllm"], "no peer is named 'vllm'; there are default, ort, ort:default, ours"),
        (["--suite=model"], "needs a GPU"),
        (["--prepare"], "needs --models"),
        (["--merge", __file__], "was not written by `ortops bench`"),
    ],
)
def test_bad_arguments_are_named(ortops, arguments, message):
    status, _, errors = ortops("bench", "--device=cpu", *arguments)
    assert status == 1
    assert message in errors
