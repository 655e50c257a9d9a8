"""Greedy tokens from onnxruntime-genai, for prompts of token ids."""

import json

import numpy as np
import pytest


def import_genai():
    return pytest.importorskip("onnxruntime_genai")


def read_config(folder):
    return json.loads((folder / "genai_config.json").read_text())


def start_generator(folder, prompts, count):
    """genai's Generator, after one batch of prompts that are padded as its tokenizer does it."""
    og = import_genai()
    model, width = og.Model(str(folder)), max(map(len, prompts))
    pad = read_config(folder)["model"]["pad_token_id"]
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=width + count, batch_size=len(prompts), do_sample=False)
    generator = og.Generator(model, params)
    generator.append_tokens(np.int32([[*p, *[pad] * (width - len(p))] for p in prompts]))
    return generator


def run_generator(folder, prompts, count):
    generator, width = start_generator(folder, prompts, count), max(map(len, prompts))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[width:].tolist() for row in range(len(prompts))]


def run_engine(folder, prompts, count):
    og = import_genai()
    config = og.Config(str(folder))
    if "gpu_utilization_factor" in read_config(folder)["engine"]["dynamic_batching"]:
        config.overlay('{"engine": {"dynamic_batching": {"gpu_utilization_factor": 0.005}}}')
    model = og.Model(config)  # other tests share the GPU
    engine, requests = og.Engine(model), []
    for prompt in prompts:
        request = engine.create_request()
        options = og.TurnOptions(request)
        options.set_max_generated_tokens(count)
        request.begin_turn(np.array(prompt, np.int32), options)
        requests.append(request)
    tokens, events = [[] for _ in prompts], engine.create_event_buffer(16)
    while engine.has_pending_requests():
        for event in engine.run(events):
            if int(event.flags) & int(og.EngineEventFlags.TOKEN):
                tokens[requests.index(event.request)].append(event.token)
    return tokens
