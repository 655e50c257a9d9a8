"""Real models, end to end: their greedy tokens must be those of transformers."""

import itertools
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


def continuations(name, prompts):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    results = []
    for ids in map(torch.tensor, ([prompt] for prompt in prompts)):
        mask = torch.ones_like(ids)
        tokens = model.generate(ids, attention_mask=mask, max_new_tokens=COUNT, do_sample=False)
        results.append(tokens[0, ids.shape[1] :].tolist())
    return results


@pytest.fixture(scope="session")
def expected(tokenizer):
    return continuations(MODEL, map(tokenizer.encode, PROMPTS))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    assert main(["export", MODEL, str(folder)]) == 0
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def report(folder):
    return fuse(folder / "model.onnx", folder / "fused.onnx")


@pytest.fixture(scope="session")
def paged_graph(folder):
    return fuse(folder / "model.onnx", folder / "paged.onnx", paged=True).destination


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


def test_chats_in_chinese_korean_and_emoji(paged_graph, tokenizer):
    texts = ["用中文回答: 中国的首都是哪里?", "한국어로 인사해 주세요.", "Repeat this: 😀🎉🐍"]
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    requests = Generator(paged_graph, device="cpu").generate(chats, max_new_tokens=COUNT)
    assert [list(request.prompt) for request in requests] == prompts
    assert [request.tokens for request in requests] == continuations(MODEL, prompts)
    for request in requests:
        assert request.text == tokenizer.decode(request.tokens, skip_special_tokens=True)
    assert not requests[0].text.isascii()


def test_each_turn_of_a_chat_computes_little_more_than_its_new_tokens(paged_graph):
    def chat(prefix_caching):
        generator = Generator(paged_graph, device="cpu", prefix_caching=prefix_caching)
        messages, requests = [{"role": "system", "content": "Be brief."}], []
        for thing in ("a colour", "a fruit", "a river", "an animal", "a city"):
            messages.append({"role": "user", "content": f"Name {thing}."})
            requests += generator.generate([messages], max_new_tokens=COUNT)
            messages.append({"role": "assistant", "content": requests[-1].text})
        return messages, requests

    messages, requests = chat(prefix_caching=True)
    assert messages == chat(prefix_caching=False)[0]
    for last, request in itertools.pairwise(requests):
        assert len(last.prompt) + len(last.tokens) - request.cached_tokens <= 16  # one block


def test_pythia_continues_a_prompt_from_its_id(ortops):
    import transformers

    name, prompt = "EleutherAI/pythia-70m", "2 + 2 ="
    options = ["--max-new-tokens", COUNT, "--json", "--device=cpu"]
    _, output, _ = ortops("generate", name, "--prompt", prompt, *options)
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(prompt)
    assert [json.loads(output)["tokens"]] == continuations(name, [ids])
