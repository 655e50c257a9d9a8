"""What `ortops export` writes, and what it refuses."""

import json
import shutil

import numpy as np
import onnx
import pytest
import tokenizers
import transformers
from safetensors.numpy import load_file, save_file

from export.families import BASE, build, layers
from ortops._export.load import convert_tokenizer


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_export_writes_a_standard_model_with_its_cache_and_tokenizer(exported):
    onnx.checker.check_model(exported / "model.onnx")
    graph = onnx.load(exported / "model.onnx", load_external_data=False).graph
    cache = ["0.key", "0.value", "1.key", "1.value"]
    tokens = ["input_ids", "attention_mask", "position_ids"]
    assert [x.name for x in graph.input] == tokens + [f"past_key_values.{n}" for n in cache]
    assert [x.name for x in graph.output] == ["logits"] + [f"present.{n}" for n in cache]
    assert {"config.json", "tokenizer.json"} < {file.name for file in exported.iterdir()}


def test_a_checkpoint_that_lacks_weights_is_not_exported(ortops, checkpoint, tmp_path):
    broken = shutil.copytree(checkpoint, tmp_path / "broken")
    edit_config(broken, num_hidden_layers=3)
    status, _, errors = ortops("export", broken, tmp_path / "out")
    assert status == 1
    assert "it lacks model.layers.2." in errors.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_tokenizer_and_configuration_are_copied_byte_for_byte(checkpoint, exported):
    companions = contents(checkpoint)
    del companions["model.safetensors"]
    assert companions.items() < contents(exported).items()


def test_a_tokenizer_is_converted_where_there_is_no_tokenizer_json(checkpoint, tmp_path):
    original = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    old = shutil.copytree(checkpoint, tmp_path / "old")
    (old / "tokenizer.json").unlink()
    original.model.save(str(old))  # vocab.json and merges.txt
    convert_tokenizer(old, tmp_path)
    converted, text = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), "né  42"
    assert converted.encode(text).ids == original.encode(text).ids


def test_a_checkpoint_is_not_changed_by_an_export_into_it(ortops, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "both")
    assert ortops("export", folder, folder, "--dtype=float16")[0] == 0
    after = contents(folder)
    assert after.pop("model.onnx") and after.pop("model.onnx.data")
    assert after == contents(checkpoint)


def test_another_models_folder_is_refused_before_any_work(ortops, checkpoint, tmp_path):
    build("llama").save_pretrained(tmp_path)
    before = contents(tmp_path)
    status, _, errors = ortops("export", checkpoint, tmp_path)
    assert status == 1 and "belongs to another model" in errors and len(errors.splitlines()) == 1
    assert contents(tmp_path) == before


def test_mxfp4_experts_are_unpacked(ortops, tmp_path):
    build("gpt_oss", **layers("full_attention")).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        scales = weights[f"{name}_scales"] = np.full((experts, outputs, inputs // 32), 125, "u1")
        weights[f"{name}_blocks"] = np.full((*scales.shape, 16), 0x77, "u1")  # 7 stands for 6.0
    save_file(weights, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert ortops("export", tmp_path, tmp_path / "out")[0] == 0
    stored = onnx.load(tmp_path / "out" / "model.onnx").graph.initializer
    (down,) = (x for x in stored if x.name.endswith("experts.down_proj"))
    assert np.unique(onnx.numpy_helper.to_array(down)).tolist() == [6 / 4]


def test_weights_that_cannot_be_unpacked_are_refused(ortops, tmp_path):
    settings = {"quant_method": "gptq", "bits": 4}
    transformers.LlamaConfig(quantization_config=settings).save_pretrained(tmp_path)
    status, _, errors = ortops("export", tmp_path, tmp_path / "out")
    assert status == 1 and "quantized with gptq" in errors


MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "attn_layer_indices": [1], "num_hidden_layers": 2}
REFUSALS = {
    "bamba": (BASE | MAMBA, "Mamba"),
    "minimax": (BASE | layers("linear_attention", "full_attention"), "minimax linear_attention"),
    "rwkv": ({"vocab_size": 96, "hidden_size": 16, "num_hidden_layers": 2}, "rwkv layers"),
    "bert": (BASE, "an encoder"),
    "llama": (
        BASE | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        "dynamic rotary",
    ),
}


@pytest.mark.parametrize("family", REFUSALS)
def test_other_kinds_of_layer_are_refused_by_name(ortops, family, tmp_path):
    settings, cause = REFUSALS[family]
    build(family, settings).save_pretrained(tmp_path)
    status, _, errors = ortops("export", tmp_path, tmp_path / "out")
    assert status == 1 and cause in errors.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "config",
    [
        transformers.WhisperConfig(),
        transformers.ViTConfig(),
        transformers.LlamaConfig(architectures=["LlamaForSequenceClassification"]),
    ],
    ids=lambda config: config.model_type,
)
def test_what_is_no_causal_language_model_is_refused_in_one_line(ortops, config, tmp_path):
    config.save_pretrained(tmp_path)
    status, _, errors = ortops("export", tmp_path, tmp_path / "out")
    assert status == 1 and len(errors.splitlines()) == 1
    assert "not a causal language model" in errors
