import json

import numpy as np
import onnxruntime as ort
import pytest

import ortops
from ortops import Generator, OrtopsError, PagedCache, Sampling
from ortops._generate.sampling import draw

PROMPTS = [
    np.random.default_rng(n).integers(256, size=n).tolist() for n in (1, 5, 37, 16, 9, 70, 3)
]
COUNT = 12


@pytest.fixture(scope="module")
def expected(greedy):
    return [greedy(prompt, COUNT) for prompt in PROMPTS]


def tokens(generator, prompts=PROMPTS, **options):
    requests = generator.generate(prompts, max_new_tokens=COUNT, **options)
    return [request.tokens for request in requests]


@pytest.mark.parametrize("model", ["exported", "fused", "paged", "paged_last"])
@pytest.mark.parametrize("max_step_tokens", [8, 1024])
def test_greedy_tokens_are_those_of_transformers(model, max_step_tokens, device, expected, request):
    folder = request.getfixturevalue(model)
    generator = Generator(folder, device=device, max_step_tokens=max_step_tokens)
    assert generator.device == device
    assert tokens(generator) == expected


@pytest.mark.parametrize("model", ["paged", "paged_last"])
def test_decode_steps_replay_from_padded_fixed_buffers(model, device, expected, request):
    generator = Generator(request.getfixturevalue(model), device=device, max_batch=6)
    assert generator._runner.replays == (device == "cuda")
    generator._runner.replays = True  # the CPU has no graphs, but can take the same path
    for count in (7, 3, 1, 5, 3):
        assert tokens(generator, PROMPTS[:count]) == expected[:count]
    assert set(generator._runner._decode_steps) >= {1, 4, 6}


def test_requests_are_recomputed_when_blocks_run_out(paged, device, expected):
    generator = Generator(paged, device=device, cache_tokens=84, max_step_tokens=32)
    runner, fed = generator._runner, []
    run = runner.run
    runner.run = lambda chunks, **options: fed.extend(chunks) or run(chunks, **options)
    assert tokens(generator) == expected
    assert sum(chunk.cached == 0 for chunk in fed) > len(PROMPTS)
    assert runner.cache.free_blocks == runner.cache.total_blocks == 21


@pytest.mark.parametrize("seed", range(4))
def test_requests_join_and_leave_between_steps(paged, device, expected, seed):
    random = np.random.default_rng(seed)
    generator = Generator(paged, device=device, cache_tokens=96, max_batch=4, max_step_tokens=24)
    requests = []
    while len(requests) < 20 or generator.pending:
        if len(requests) < 20 and random.random() < 0.3:
            index, count = random.integers(len(PROMPTS)), random.integers(1, COUNT + 1)
            request = generator.submit(PROMPTS[index], max_new_tokens=count)
            requests.append((request, expected[index][:count]))
        if requests and random.random() < 0.1:
            generator.cancel(requests[random.integers(len(requests))][0])
        generator.step()
    for request, wanted in requests:
        cancelled = request.finish_reason == "cancelled"
        assert request.tokens == (wanted[: len(request.tokens)] if cancelled else wanted)
    assert generator._runner.cache.free_blocks == 24


def test_a_seed_gives_the_same_tokens_in_any_batch(paged, fused, device, expected):
    sampling = Sampling(temperature=0.8, top_p=0.9, seed=7)
    crowded = tokens(Generator(paged, device=device, cache_tokens=84), sampling=sampling)
    assert crowded == tokens(Generator(fused, device=device), sampling=sampling)
    assert crowded != expected


def test_an_end_of_text_token_stops_a_request(paged_copy, expected):
    stop = expected[2][4]
    (paged_copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, stop]}))
    (request,) = Generator(paged_copy, device="cpu").generate([PROMPTS[2]])
    assert request.finish_reason == "stop"
    assert request.tokens == expected[2][: expected[2].index(stop) + 1]


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [
        ([1] * 60, 6, "never fit in the cache of 64"),
        ([1] * 300, 1, "never fit in the model's context of 256"),
        ([], 1, "empty"),
        ([1, 257], 1, "token 257 is outside"),
        ([-1], 1, "token -1 is outside"),
        ([1], 0, "max_new_tokens must be at least 1"),
    ],
)
def test_a_bad_request_is_refused_at_once(paged, prompt, count, message):
    generator = Generator(paged, device="cpu", cache_tokens=64)
    with pytest.raises(OrtopsError, match=message):
        generator.generate([[1, 2], prompt], max_new_tokens=count)
    assert generator.pending == 0


def test_a_request_may_fill_the_cache_exactly(paged, greedy):
    generator = Generator(paged, device="cpu", cache_tokens=48)
    assert tokens(generator, [PROMPTS[2]]) == [greedy(PROMPTS[2], 48 - 37 + 1)]


def open_session(folder):
    options = ort.SessionOptions()
    ortops.register(options)
    return ort.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])


def test_the_cache_hands_out_and_frees_blocks(paged):
    cache = PagedCache(open_session(paged), tokens=18)
    assert (cache.block_size, cache.total_blocks) == (4, 5)
    assert cache.reserve("a", 5) and cache.reserve("b", 4) and cache.reserve("a", 9)
    assert cache.block_table(["b", "a"]).tolist() == [[2, -1, -1], [0, 1, 3]]
    assert not cache.reserve("b", 9)
    assert cache.reserve("a", 1)
    assert cache.free_blocks == 1
    cache.release("a")
    cache.release("a")
    assert cache.free_blocks == 4
    assert cache.reserve("b", 20)
    assert sorted(cache.block_table(["b"])[0]) == [0, 1, 2, 3, 4]


def test_the_cache_needs_a_paged_model(fused):
    with pytest.raises(OrtopsError, match="not a paged model"):
        PagedCache(open_session(fused), tokens=16)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(1.0), [0.15, 0.5, 0.05, 0.3]),
        (Sampling(0.5), [0.0225, 0.25, 0.0025, 0.09]),
        (Sampling(1.0, top_p=0.7), [0, 0.5, 0, 0.3]),
        (Sampling(1.0, top_p=0.9), [0.15, 0.5, 0, 0.3]),
        (Sampling(1.0, top_p=1e-9), [0, 1, 0, 0]),
        (Sampling(1e-320), [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(sampling, weights):
    logits, random = np.log(np.float32([0.15, 0.5, 0.05, 0.3])), np.random.default_rng(0)
    counts = np.bincount([draw(logits, sampling, random) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, np.divide(weights, sum(weights)), atol=0.025)
    assert not counts[np.equal(weights, 0)].any()
