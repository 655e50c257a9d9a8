import os
import subprocess
import sys

import pytest

from ortops import OrtopsError
from ortops._model.cache import cached_conversion
from ortops._model.folder import ModelFolder
from ortops._model.staging import scratch_folder, staged, staged_model


def make(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (len(name), len(name)))
    return folder


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def convert(source, graph):
    with staged_model(graph, ModelFolder(source)) as draft:
        draft.write_text("converted")


A = {"model.onnx": "a", "tokenizer.json": "a", "chat_template.jinja": "a"}
B = {"model.onnx": "b", "tokenizer.json": "b"}


@pytest.mark.parametrize("second", [B, {"model.onnx": "bare"}])
def test_a_replaced_model_takes_its_companions_with_it(tmp_path, second):
    convert(make(tmp_path / "a", A), tmp_path / "out/model.onnx")
    convert(make(tmp_path / "b", second), tmp_path / "out/model.onnx")
    assert contents(tmp_path / "out") == second | {"model.onnx": "converted"}


@pytest.mark.parametrize("touched", ["tokenizer.json", "model.safetensors", "other.onnx"])
def test_files_that_were_edited_or_serve_another_model_are_refused(tmp_path, touched):
    convert(make(tmp_path / "a", B | {"tokenizer.json": "a"}), tmp_path / "out/model.onnx")
    (tmp_path / "out" / touched).write_text("the user's")
    os.utime(tmp_path / "out" / touched, (1, 1))
    before = contents(tmp_path / "out")
    with pytest.raises(OrtopsError, match=r"tokenizer\.json belongs to another model"):
        convert(make(tmp_path / "b", B), tmp_path / "out/model.onnx")
    assert contents(tmp_path / "out") == before


def test_a_tokenizer_that_the_user_supplies_for_a_bare_model_stays(tmp_path):
    source, out = make(tmp_path / "a", {"a.onnx": ""}), make(tmp_path / "out", {"vocab.json": "x"})
    for _ in range(2):
        convert(source, out / "model.onnx")
    assert contents(out) == {"vocab.json": "x", "model.onnx": "converted"}


def test_one_file_converted_into_another_takes_nothing_along(tmp_path):
    convert(make(tmp_path / "a", A) / "model.onnx", tmp_path / "out/fused.onnx")
    assert contents(tmp_path / "out") == {"fused.onnx": "converted"}


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), staged(tmp_path / "new/folder") as scratch:
        (scratch / "half").write_text(str(1 / 0))
    assert not any(tmp_path.iterdir())


def test_the_next_write_clears_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    killed = (
        "import os, pathlib, sys; from ortops._model.staging import staged\n"
        "with staged(pathlib.Path(sys.argv[1])) as s: (s / 'half').touch(); os._exit(0)"
    )
    with scratch_folder(tmp_path) as live:
        subprocess.run([sys.executable, "-c", killed, tmp_path], check=True)
        assert any(tmp_path.rglob("half"))
        with staged(tmp_path):
            assert live.exists()
    assert not any(tmp_path.iterdir())


def test_the_cache_keeps_one_copy_that_follows_its_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTOPS_CACHE", str(tmp_path / "cache"))
    source, conversions = tmp_path / "weights", []

    def copy(folder):
        conversions.append(source.read_text())
        (folder / source.read_text()).touch()

    for text in ("old", "new"):
        source.write_text(text)
        os.utime(source, (1, 1))  # as after a copy that keeps times
        for _ in range(2):
            assert [*contents(cached_conversion("label", "model", [source], copy))] == [text]
    assert conversions == ["old", "new"]
    assert len(os.listdir(tmp_path / "cache/models")) == 1
