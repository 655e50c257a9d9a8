"""Models that onnxruntime-genai's builder made, run by onnxruntime-genai on our kernels."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ortops._model import genai as _genai

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Once upon a time, in a village at the foot of a mountain,"]
COUNT = 20


@pytest.fixture(scope="module")
def og():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return pytest.importorskip("onnxruntime_genai")


@pytest.fixture
def build(og, tmp_path):
    def build(source, precision, provider, *options):
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source]
        command += ["-o", tmp_path / "model", "-c", tmp_path / "cache", "-p", precision]
        command += ["-e", provider, "--extra_options", "hf_token=false", *options]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-2000:]
        return tmp_path / "model"

    yield build
    shutil.rmtree(tmp_path / "model", ignore_errors=True)


@pytest.fixture(scope="module")
def smollm2():
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def run_dense(og, folder):
    """Each prompt's greedy tokens, and the logits after the last prompt."""
    model, results = og.Model(str(folder)), []
    for prompt in PROMPTS:
        ids = og.Tokenizer(model).encode(prompt)
        params = og.GeneratorParams(model)
        params.set_search_options(max_length=len(ids) + COUNT, do_sample=False)
        generator = og.Generator(model, params)
        generator.append_tokens(ids)
        logits = generator.get_logits().copy()
        while not generator.is_done():
            generator.generate_next_token()
        results.append(generator.get_sequence(0)[len(ids) :].tolist())
    return results, logits


def run_engine(og, folder, prompts):
    model = og.Model(str(folder))
    engine, requests = og.Engine(model), []
    for prompt in prompts:
        request = engine.create_request()
        options = og.TurnOptions(request)
        options.set_max_generated_tokens(COUNT)
        request.begin_turn(np.array(prompt, np.int32), options)
        requests.append(request)
    tokens, events = [[] for _ in prompts], engine.create_event_buffer(16)
    while engine.has_pending_requests():
        for event in engine.run(events):
            if int(event.flags) & int(og.EngineEventFlags.TOKEN):
                tokens[requests.index(event.request)].append(event.token)
    return tokens


@pytest.mark.network
def test_the_override_leaves_smollm2s_greedy_tokens_unchanged(og, build, smollm2, ortops, device):
    folder = build(smollm2, "fp32" if device == "cpu" else "fp16", device)
    stock, stock_logits = run_dense(og, folder)
    assert ortops("genai", folder)[0] == 0
    ours, our_logits = run_dense(og, folder)
    assert ours == stock
    assert len(ours[1]) == COUNT
    # Other kernels round otherwise, so equal bits would mean that the override did nothing.
    assert 0 < np.abs(our_logits - stock_logits).max() < (1e-3 if device == "cpu" else 0.5)


def test_the_engine_serves_a_paged_model(og, build, checkpoint, greedy, ortops, device):
    options = ["use_paged_attention=true", "paged_block_size=16", "num_blocks=32"]
    folder = build(checkpoint, "fp16", "cuda", *options)
    if device == "cpu":  # the builder pages only for GPUs, since ORT has no CPU kernel for it
        config = json.loads((folder / "genai_config.json").read_text())
        config["model"]["decoder"]["session_options"]["provider_options"] = []
        (folder / "genai_config.json").write_text(json.dumps(config))
    assert ortops("genai", folder)[0] == 0
    prompts = [list(prompt.encode()) for prompt in PROMPTS]
    assert run_engine(og, folder, prompts) == [greedy(prompt, COUNT) for prompt in prompts]


def write_config(folder, **options):
    config = {"model": {"decoder": {"session_options": options}}, "search": {"top_k": 5}}
    (folder / "genai_config.json").write_text(json.dumps(config))
    return config


def test_preparing_a_folder_changes_one_setting_and_may_be_repeated(ortops, tmp_path):
    config = write_config(tmp_path, log_id="mine")
    config["model"]["decoder"]["session_options"]["custom_ops_library"] = "libortops_override.so"
    for _ in range(2):
        assert ortops("genai", tmp_path)[0] == 0
        assert json.loads((tmp_path / "genai_config.json").read_text()) == config
    names = {"genai_config.json", "libortops.so", "libortops_override.so"}
    assert {file.name for file in tmp_path.iterdir()} == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"custom_ops_library": "libmine.so"}, "already loads libmine.so"),
        ({"provider_options": [{"cuda": {}}]}, "CPU-only build"),
    ],
)
def test_a_folder_that_would_not_work_is_left_alone(
    ortops, tmp_path, monkeypatch, options, message
):
    monkeypatch.setattr(_genai, "cuda_architectures", list)
    config = write_config(tmp_path, **options)
    status, _, errors = ortops("genai", tmp_path)
    assert status == 1
    assert message in errors
    assert [json.loads(file.read_text()) for file in tmp_path.iterdir()] == [config]
