"""The generator on a tiny Llama, against transformers."""

import gc
import itertools
import json
import sys
import tracemalloc

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ortops import Generator, OrtopsError, Sampling
from ortops._generate import paged_runner

PROMPTS = [
    np.random.default_rng(n).integers(256, size=n).tolist() for n in (1, 5, 37, 16, 9, 70, 3)
]
COUNT = 12


@pytest.fixture(scope="module")
def expected(greedy):
    return [greedy(prompt, COUNT) for prompt in PROMPTS]


def load(folder, device="cpu", **options):
    return Generator(folder, device=device, threads=1, **options)


def tokens(generator, prompts=PROMPTS, **options):
    requests = generator.generate(prompts, **{"max_new_tokens": COUNT} | options)
    return [request.tokens for request in requests]


@pytest.mark.parametrize("model", ["exported", "fused", "paged", "paged_last"])
@pytest.mark.parametrize("max_step_tokens", [8, 1024])
def test_greedy_tokens_are_those_of_transformers(model, max_step_tokens, device, expected, request):
    generator = load(request.getfixturevalue(model), device, max_step_tokens=max_step_tokens)
    assert generator.device == device
    assert tokens(generator) == expected


def test_logprobs_are_those_of_transformers(paged_last, llama, device):
    import torch

    generator = load(paged_last, device)
    (request,) = generator.generate([PROMPTS[1]], max_new_tokens=6, sampling=Sampling(2.0, seed=0))
    with torch.no_grad():
        logits = llama(torch.tensor([[*request.prompt, *request.tokens]])).logits[0, 4:-1]
    wanted = logits.log_softmax(-1)[range(6), request.tokens]
    np.testing.assert_allclose(request.logprobs, wanted, atol=1e-3)


@pytest.mark.parametrize("model", ["paged", "paged_last"])
def test_decode_steps_replay_from_padded_fixed_buffers(model, device, expected, request):
    generator = load(request.getfixturevalue(model), device, max_batch=6)
    if device == "cpu":  # it has no graphs, but can take the same path
        generator._runner.capture_graphs()
    assert list(generator._runner._graphs) == [(rows, 256) for rows in (1, 2, 4, 6)]
    for count in (7, 3, 1, 5, 3):
        assert tokens(generator, PROMPTS[:count]) == expected[:count]


@pytest.mark.parametrize("seed", range(3))
def test_prefix_caching_changes_no_token_under_preemption_cancellation_and_eviction(
    paged, device, seed
):
    random = np.random.default_rng(seed)
    crowded = load(paged, device, cache_tokens=96, max_batch=4, max_step_tokens=24)
    histories, jobs = [PROMPTS[5]], []
    while len(jobs) < 25 or crowded.pending:
        if len(jobs) < 25 and random.random() < 0.4:
            prompt = [*histories[random.integers(len(histories))][: random.integers(70)], len(jobs)]
            options = {
                "max_new_tokens": random.integers(1, COUNT + 1),
                "sampling": Sampling(random.choice([0, 0.9]), 0.9, seed=len(jobs)),
            }
            jobs.append((crowded.submit(prompt, **options), options))
        if jobs and random.random() < 0.1:
            crowded.cancel(jobs[random.integers(len(jobs))][0])
        histories += [[*r.prompt, *r.tokens] for r in crowded.step() if r.finish_reason]
    alone = load(paged, device, prefix_caching=False)
    for request, options in jobs:
        (wanted,) = alone.generate([request.prompt], **options)
        cut = len(request.tokens) if request.finish_reason == "cancelled" else None
        assert (request.tokens, wanted.cached_tokens) == (wanted.tokens[:cut], 0)
    assert sum(request.cached_tokens for request, _ in jobs) > 50


def test_a_sequence_moves_to_a_graph_for_longer_contexts(paged_last, device, greedy, monkeypatch):
    monkeypatch.setattr(paged_runner, "_SHORTEST_CONTEXT", 10)
    generator = load(paged_last, device, max_batch=2)
    if device == "cpu":
        generator._runner.capture_graphs()
    assert {context for _, context in generator._runner._graphs} == {10, 40, 160, 256}
    assert tokens(generator, PROMPTS[1:3]) == [greedy(prompt, COUNT) for prompt in PROMPTS[1:3]]


def test_a_model_whose_capture_fails_decodes_without_graphs(paged, expected, monkeypatch):
    generator = load(paged)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="without CUDA graphs"):
        patch.setattr(generator._runner.session, "run_with_iobinding", lambda *_: 1 / 0)
        generator._runner.capture_graphs()
    assert tokens(generator) == expected


def test_a_seed_gives_the_same_tokens_in_any_batch(paged, fused, device, expected):
    settings = [
        Sampling(0.8, 0.9, seed=7),
        Sampling(top_p=0.5),
        Sampling(1.5, seed=2**70, top_k=5, repetition_penalty=1.5),
        Sampling(presence_penalty=3),
    ]
    jobs = list(zip(PROMPTS, itertools.cycle(settings)))
    crowded, alone = load(paged, device, cache_tokens=84), load(fused, device)
    requests = [crowded.submit(prompt, max_new_tokens=COUNT, sampling=s) for prompt, s in jobs]
    while crowded.pending:
        crowded.step()
    results = [request.tokens for request in requests]
    assert results == [tokens(alone, [prompt], sampling=s)[0] for prompt, s in jobs]
    assert results[0] != expected[0] and results[1] == expected[1]


def test_an_end_of_text_token_stops_a_request(paged_copy, expected):
    stop = expected[2][4]
    (paged_copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, stop]}))
    (request,) = load(paged_copy).generate([PROMPTS[2]])
    assert request.finish_reason == "stop"
    assert request.tokens == expected[2][: expected[2].index(stop) + 1]


def test_a_request_may_fill_the_cache_exactly_and_no_more(paged, greedy):
    generator = load(paged, cache_tokens=48)
    assert tokens(generator, [PROMPTS[2]]) == [greedy(PROMPTS[2], 48 - 37 + 1)]
    with pytest.raises(OrtopsError, match="never fit in the cache of 48"):
        generator.submit(PROMPTS[2], max_new_tokens=COUNT + 1)
    with pytest.raises(OrtopsError, match="never fit in the model's context of 256"):
        generator.submit([1] * 300)


def change_embeddings(folder, change):
    model = onnx.load(folder / "model.onnx")
    table = next(t for t in model.graph.initializer if list(t.dims) == [257, 256])
    changed = change(onnx.numpy_helper.to_array(table).copy())
    table.CopyFrom(onnx.numpy_helper.from_array(changed, table.name))
    onnx.save(model, folder / "model.onnx")


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, 0.9, 0, presence_penalty=1)])
def test_logits_that_are_not_finite_end_only_their_request(paged_copy, device, sampling):
    change_embeddings(paged_copy, lambda table: np.vstack([table[:256], table[256:] * np.inf]))
    generator = load(paged_copy, device, cache_tokens=32)
    with pytest.warns(UserWarning, match="request 0 failed: its logits are not finite"):
        bad, good = generator.generate([[3, 256], [3, 4]], max_new_tokens=4, sampling=sampling)
    assert (bad.finish_reason, bad.tokens, good.finish_reason) == ("error", [], "length")
    assert tokens(generator, [[3, 4]], max_new_tokens=4, sampling=sampling) == [good.tokens]
    with pytest.raises(OrtopsError, match="not finite"):
        list(generator.stream([256], max_new_tokens=1))


def test_a_request_whose_logits_are_not_finite_shares_no_block(paged_copy, device, greedy):
    change_embeddings(paged_copy, lambda table: np.vstack([table[:256], table[256:] * np.inf]))
    generator = load(paged_copy, device)
    bad, good = (generator.submit([*PROMPTS[4], last], max_new_tokens=3) for last in (256, 1))
    while generator.pending:
        generator.step()
    assert (bad.finish_reason, good.cached_tokens) == ("error", 0)
    assert good.tokens == greedy(good.prompt, 3)


def test_a_request_on_which_the_model_or_its_hook_raises_fails_alone(paged_copy, expected):
    change_embeddings(paged_copy, lambda table: table[:256])
    generator = load(paged_copy)
    good = [generator.submit(prompt, max_new_tokens=COUNT) for prompt in PROMPTS[:3]]
    out_of_range = generator.submit([256])
    hooked = generator.submit([1], logits_hook=lambda request, logits: 1 / 0)
    good += [generator.submit(prompt, max_new_tokens=COUNT) for prompt in PROMPTS[3:]]
    while generator.pending:
        generator.step()
    assert [request.tokens for request in good] == expected
    assert "the model failed" in out_of_range.error
    assert "ZeroDivisionError" in hooked.error


def interrupt_at(line_number):
    """A trace function that raises KeyboardInterrupt at that line of those that ortops runs."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith("ortops"):
            return None
        if event == "line" and next(lines) == line_number:
            raise KeyboardInterrupt
        return trace

    return trace


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_steps_survive_an_interrupt_at_any_line(paged):
    generator, previous = load(paged, cache_tokens=12), sys.gettrace()
    options = {"max_new_tokens": 3, "sampling": Sampling(1.0, seed=0), "stop": "never"}
    results = set()
    for line_number in itertools.count():
        generator._scheduler.reset()
        requests = [
            generator.submit([1, 2, 3, 4, n][:length], **options) for n, length in ((5, 5), (6, 4))
        ]
        interrupted = False
        sys.settrace(interrupt_at(line_number))
        try:
            while generator.pending:
                generator.step()
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.settrace(previous)
        while generator.pending:
            generator.step()
        results.add(tuple((*r.tokens, len(r.logprobs), r.text, r.finish_reason) for r in requests))
        if not interrupted and line_number > 500:
            break
    assert len(results) == 1


def test_memory_is_flat_over_many_requests(paged):
    generator = load(paged, cache_tokens=256)

    def traced_after(rounds):
        for n in rounds:
            tokens(generator, [[n, m, 1, 2, 3] for m in range(100)], max_new_tokens=1)
        gc.collect()
        sys._clear_type_cache()  # it holds up to 4096 of the names that C code has looked up
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        warm, later = traced_after(range(5)), traced_after(range(5, 25))
    finally:
        tracemalloc.stop()
    assert later - warm < 10_000  # 5 bytes for each request


def test_session_options_reach_the_session(paged):
    options = ort.SessionOptions()
    options.logid = "mine"
    used = Generator(paged, device="cpu", threads=2, session_options=options)._runner.session
    assert used.get_session_options().logid == "mine"
    assert used.get_session_options().intra_op_num_threads == 2
