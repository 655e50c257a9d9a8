"""Each kind of cache in onnxruntime-genai, and in the padded steps that CUDA graphs replay."""

import json

import numpy as np
import pytest
from genai_runs import run_engine, run_generator

from export.test_families import COUNT, greedy
from ortops import Generator, fuse
from ortops._generate.prepare import prepare

PROMPTS = [np.random.default_rng(n).integers(3, 90, n).tolist() for n in (5, 21, 18)]
FAMILIES = ["qwen3_5", "lfm2_moe", "gpt_oss", "gemma4", "phi3"]
PAGING = {"paged": True, "last_token_logits": True, "windowed_cache": True}


def convert(exported, folder, stop=0, **options):
    fuse(exported, folder, **options)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_genai_gives_transformers_tokens(export_of, family, ortops, device, tmp_path):
    model, exported = export_of(family)
    want = [greedy(model, prompt) for prompt in PROMPTS]
    stop = min(set(range(96)).difference(*want, *PROMPTS))  # so that no answer ends early
    dense = convert(exported, tmp_path / "dense", stop)
    status, _, errors = ortops("genai", dense, "--device", device)
    assert (status, "unequal length" in errors) == (0, family != "phi3")
    assert run_generator(dense, PROMPTS[1:2], COUNT) == want[1:2]
    paged = convert(exported, tmp_path / "paged", stop, **PAGING)
    assert ortops("genai", paged, "--device", device)[::2] == (0, "")
    assert run_engine(paged, PROMPTS, COUNT) == want


@pytest.mark.parametrize("paged", [False, True])
def test_genai_is_not_given_a_latent_cache(export_of, ortops, paged, tmp_path):
    folder = convert(export_of("deepseek_v3")[1], tmp_path / "model", paged=paged)
    status, _, errors = ortops("genai", folder)
    assert (status, "latent" in errors) == (1, True)


@pytest.mark.parametrize("family", [*FAMILIES, "deepseek_v3"])
def test_decode_steps_replay_with_padding_rows(export_of, family, device, tmp_path):
    model, exported = export_of(family)
    fuse(exported, tmp_path, **PAGING)
    generator = Generator(tmp_path, device=device, cache_tokens=256, max_batch=8)
    if device == "cpu":  # it has no graphs, but can take the same path
        generator._runner.capture_graphs()
    assert generator._runner._graphs
    # The first requests end first, so the others move to other rows and to smaller graphs.
    counts = [2, 5, COUNT]
    requests = [generator.submit(p, max_new_tokens=n) for p, n in zip(PROMPTS, counts)]
    while generator.pending:
        generator.step()
    assert [r.tokens for r in requests] == [greedy(model, p)[:n] for p, n in zip(PROMPTS, counts)]


def test_generate_gives_sliding_windows_their_own_pool(export_of, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTOPS_CACHE", str(tmp_path))
    exported = str(export_of("gpt_oss")[1])
    converted = prepare(exported, device="cpu", dtype=None, weights=None, kv_cache=None)
    layout = Generator(converted, device="cpu")._runner.layout
    assert (layout.window, layout.windowed_blocks < layout.blocks / 10) == (8, True)
