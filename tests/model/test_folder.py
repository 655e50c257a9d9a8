import pytest
from toy_models import END, write_byte_tokenizer, write_json

from ortops import OrtopsError
from ortops._model.folder import ModelFolder

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({}, None),
        ({"n_positions": 64, "text_config": None}, 64),
        ({"max_position_embeddings": 8, "text_config": {"max_position_embeddings": 64}}, 64),
        ({"thinker_config": {"text_config": {"max_position_embeddings": 64}}}, 64),
        ({"max_position_embeddings": 32, "rope_parameters": YARN}, 128),
        ({"max_position_embeddings": 128, "rope_scaling": YARN}, 128),
        ({"max_position_embeddings": 32, "rope_scaling": {"type": "yarn", "factor": 2}}, 64),
        ({"max_position_embeddings": 32, "rope_scaling": YARN | {"rope_type": "llama3"}}, 32),
    ],
)
def test_the_context_length(tmp_path, config, length):
    write_json(tmp_path / "config.json", **config)
    assert ModelFolder(tmp_path).context_length == length


def test_longrope_switches_at_the_original_context(tmp_path):
    lengths = {"max_position_embeddings": 256, "original_max_position_embeddings": 32}
    write_json(tmp_path / "config.json", **lengths, rope_scaling={"type": "longrope"})
    assert ModelFolder(tmp_path).rotary_switch == 32


def test_the_stop_tokens_are_all_that_any_file_names(tmp_path):
    write_byte_tokenizer(tmp_path, eos_token={"content": "<|end|>"})
    write_json(tmp_path / "config.json", eos_token_id=0, text_config={"eos_token_id": [1, 2]})
    write_json(tmp_path / "generation_config.json", eos_token_id=[3])
    write_json(tmp_path / "genai_config.json", model={"eos_token_id": 4})
    assert ModelFolder(tmp_path).stop_tokens == {0, 1, 2, 3, 4, END}


@pytest.mark.parametrize("named", [".", "onnx", "onnx/model.onnx"])
def test_the_tokenizer_lies_above_an_onnx_subfolder(tmp_path, named):
    (write_byte_tokenizer(tmp_path) / "onnx").mkdir()
    for name in ("model.onnx", "model_q4.onnx"):
        (tmp_path / "onnx" / name).touch()
    folder = ModelFolder(tmp_path / named)
    assert (folder.graph, folder.root) == (tmp_path / "onnx/model.onnx", tmp_path)


def test_of_several_graphs_the_genai_configuration_names_one(tmp_path):
    for name in ("text.onnx", "vision.onnx"):
        (tmp_path / name).touch()
    with pytest.raises(OrtopsError, match=r"several models \(text.onnx, vision.onnx\)"):
        _ = ModelFolder(tmp_path).graph
    write_json(tmp_path / "genai_config.json", model={"decoder": {"filename": "text.onnx"}})
    assert ModelFolder(tmp_path).graph.name == "text.onnx"
