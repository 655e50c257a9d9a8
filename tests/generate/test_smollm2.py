"""A real model, end to end: its greedy tokens must be those of transformers."""

import json
import shutil

import numpy as np
import onnxruntime as ort
import pytest

from ortops import Generator, fuse, register
from ortops._cli import main

pytestmark = pytest.mark.network

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "def fibonacci(n):",
]
COUNT = 20


@pytest.fixture(scope="session")
def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture(scope="session")
def expected(tokenizer):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    results = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=COUNT, do_sample=False)
        results.append(tokens[0, inputs["input_ids"].shape[1] :].tolist())
    return results


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    assert main(["export", MODEL, str(folder)]) == 0
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def report(folder):
    return fuse(folder / "model.onnx", folder / "fused.onnx")


def test_every_layer_is_fused(report):
    assert (report.fused, report.left, report.in_place) == (30, 0, True)


def test_each_prompt_alone_with_the_cache_in_place(report, expected, device):
    requests = Generator(report.destination, device=device).generate(PROMPTS, max_new_tokens=COUNT)
    assert [request.tokens for request in requests] == expected


def test_a_left_padded_batch_with_a_growing_cache(report, tokenizer, expected):
    options = ort.SessionOptions()
    register(options)
    session = ort.InferenceSession(report.destination, options, providers=["CPUExecutionProvider"])
    batch = tokenizer(PROMPTS, padding=True, return_tensors="np")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    assert not mask[0, 0]
    names = [given.name for given in session.get_inputs()]
    past, steps = [np.zeros((len(PROMPTS), 3, 0, 64), np.float32)] * 60, []
    for _ in range(COUNT):
        positions = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
        logits, *past = session.run(None, dict(zip(names, [ids, mask, positions, *past])))
        ids, mask = logits[:, -1:].argmax(-1), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        steps.append(ids)
    assert [
        row[: len(wanted)] for row, wanted in zip(np.hstack(steps).tolist(), expected)
    ] == expected


def test_the_generate_command_in_a_paged_batch(ortops, folder, tokenizer, expected, tmp_path):
    prompts = [f"--prompt={prompt}" for prompt in PROMPTS]
    status, output, errors = ortops(
        "generate", folder, *prompts, "--max-new-tokens", COUNT, "--json"
    )
    shutil.rmtree(tmp_path / "cache")
    assert status == 0, errors
    assert "one at a time" not in errors
    records = [json.loads(line) for line in output.splitlines()]
    assert [record["tokens"] for record in records] == expected
    texts = tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert [record["text"] for record in records] == texts
