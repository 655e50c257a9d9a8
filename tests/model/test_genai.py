"""onnxruntime-genai on our kernels, with its builder's models and with ours."""

import functools
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from genai_runs import import_genai, read_config, run_engine, run_generator, start_generator
from tiny_llama import END_OF_TEXT

from ortops import Generator, fuse
from ortops._model import genai as _genai

PROMPTS = [
    list(b"The capital of France is"),
    list(b"Once upon a time, in a village at the foot of a mountain,"),
]
COUNT = 12  # up to here the best two logits are 0.05 apart or more, so fp16 picks the same
PAGED = ("fp16", "cuda", "use_paged_attention=true", "paged_block_size=16", "num_blocks=32")


def build(source, folder, precision, provider, *options):
    import_genai()
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source]
    command += ["-o", folder / "model", "-c", folder / "cache", "-p", precision]
    command += ["-e", provider, "--extra_options", "hf_token=false", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return folder / "model"


def dense(device):
    return ("fp32", "cpu") if device == "cpu" else ("fp16", "cuda", "enable_cuda_graph=true")


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    """A new copy of the tiny Llama, as the builder writes it with these settings."""
    once = functools.cache(lambda *how: build(checkpoint, tmp_path_factory.mktemp("built"), *how))
    return lambda *how: shutil.copytree(once(*how), tmp_path_factory.mktemp("copy") / "model")


@pytest.fixture(scope="module")
def expected(greedy):
    return [greedy(prompt, COUNT) for prompt in PROMPTS]


@pytest.mark.network
def test_the_override_leaves_smollm2s_greedy_tokens_unchanged(ortops, device, tmp_path):
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.safetensors", "*.txt"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    folder = build(source, tmp_path, *dense(device))
    prompts = [[504, 3575, 282, 4649, 314]]  # The capital of France is

    def run():
        logits = start_generator(folder, prompts, COUNT).get_logits().copy()
        return run_generator(folder, prompts, COUNT), logits

    stock, stock_logits = run()
    assert ortops("genai", folder)[0] == 0
    ours, our_logits = run()
    shutil.rmtree(folder)
    assert ours == stock
    # Other kernels round otherwise, so equal bits would mean that the override did nothing.
    assert 0 < np.abs(our_logits - stock_logits).max() < (1e-3 if device == "cpu" else 0.5)


def test_the_builders_dense_model_serves_a_batch_of_unequal_prompts(
    built, expected, ortops, device
):
    folder = built(*dense(device))
    assert ortops("genai", folder)[0] == 0
    assert run_generator(folder, PROMPTS, COUNT) == expected


def test_the_engine_serves_the_builders_paged_model(built, expected, ortops, device):
    folder = built(*PAGED)  # the builder pages only for GPUs, since ORT has no CPU kernel for it
    assert ortops("genai", folder, "--device", device)[0] == 0
    assert run_engine(folder, PROMPTS, COUNT) == expected


@pytest.mark.parametrize("paged", [False, True])
def test_our_generator_loads_the_builders_folder_as_it_is(built, expected, device, paged):
    generator = Generator(built(*(PAGED if paged else dense(device))), device=device)
    requests = generator.generate(PROMPTS, max_new_tokens=COUNT)
    assert [request.tokens for request in requests] == expected


def test_a_builders_folder_that_we_have_paged_gets_a_new_configuration(
    built, expected, ortops, device, tmp_path
):
    fuse(built(*dense(device)), tmp_path / "paged", paged=True)
    assert ortops("genai", tmp_path / "paged", "--device", device)[0] == 0
    assert run_engine(tmp_path / "paged", PROMPTS, COUNT) == expected


def test_the_generator_serves_a_fused_model(fused, greedy, expected, ortops, device, tmp_path):
    folder = shutil.copytree(fused, tmp_path / "copy")
    assert ortops("genai", folder, "--device", device)[0] == 0
    assert run_generator(folder, PROMPTS, COUNT) == expected
    chat = [*PROMPTS[0], END_OF_TEXT, *PROMPTS[0]]  # that token also pads
    assert run_generator(folder, [chat], COUNT) == [greedy(chat, COUNT)]


@pytest.mark.parametrize("model", ["paged", "paged_last"])
def test_the_engine_serves_a_paged_model(model, expected, ortops, device, tmp_path, request):
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "copy")
    assert ortops("genai", folder, "--device", device)[0] == 0
    providers = read_config(folder)["model"]["decoder"]["session_options"]["provider_options"]
    assert [entry["cuda"]["enable_cuda_graph"] for entry in providers] == ["1"] * (device == "cuda")
    assert run_engine(folder, PROMPTS, COUNT) == expected


def test_a_node_with_an_unknown_attribute_is_refused(built, ortops):
    folder = built(*dense("cpu"))
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    node = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    node.attribute.append(onnx.helper.make_attribute("from_the_future", 1))
    onnx.save(model, folder / "model.onnx")
    status, _, errors = ortops("genai", folder)
    assert (status, "from_the_future" in errors) == (1, True)
    assert not list(folder.glob("*.so"))


def test_a_quantized_cache_is_refused_with_the_remedy(exported, ortops, tmp_path):
    fuse(exported, tmp_path / "paged", paged=True, kv_cache="uint4")
    status, _, errors = ortops("genai", tmp_path / "paged")
    assert (status, "without --kv-cache" in errors) == (1, True)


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
