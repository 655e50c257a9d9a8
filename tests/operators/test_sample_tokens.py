"""SampleTokens against the exact distribution, and draw by draw against the reference."""

import functools

import ml_dtypes
import numpy as np
import pytest
from devices import Buffer, open_session
from onnx import helper

from operators.nodes import make_model, value_info
from ortops import reference

SETTINGS = {
    "temperature": np.float32,
    "top_p": np.float32,
    "top_k": np.int32,
    "seed": np.int64,
    "position": np.int32,
}
OUTPUTS = {"tokens": np.int32, "logprobs": np.float32}


@functools.cache
def session(device, dtype):
    node = helper.make_node("SampleTokens", ["logits", *SETTINGS], list(OUTPUTS), domain="ortops")
    inputs = [value_info("logits", dtype, 2), *(value_info(*x, 1) for x in SETTINGS.items())]
    outputs = [value_info(*x, 1) for x in OUTPUTS.items()]
    return open_session(make_model([node], inputs, outputs), device)


def feed(logits, **settings):
    defaults = {"temperature": 1, "top_p": 1, "top_k": 0, "seed": 0, "position": 0}
    return {"logits": logits} | {
        name: np.broadcast_to(value, len(logits)).astype(SETTINGS[name])
        for name, value in (defaults | settings).items()
    }


def run(device, inputs):
    runner = session(device, inputs["logits"].dtype)
    binding = runner.io_binding()
    buffers = {name: Buffer.of(device, value) for name, value in inputs.items()}
    outputs = {name: Buffer(device, [len(inputs["logits"])], t) for name, t in OUTPUTS.items()}
    for name, buffer in (buffers | outputs).items():
        buffer.bind(binding.bind_output if name in outputs else binding.bind_input, name)
    runner.run_with_iobinding(binding)
    return [buffer.read() for buffer in outputs.values()]


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, [0.0225, 0.25, 0.0025, 0.09]),
        ({"temperature": np.inf}, [1, 1, 1, 1]),
        ({"temperature": 1e-44}, [0, 1, 0, 0]),
        ({"temperature": 0, "top_p": 0.9}, [0, 1, 0, 0]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.9}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0.15, 0.5, 0, 0.3]),
        ({"top_k": 99}, [0.15, 0.5, 0.05, 0.3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),  # top-p is a share of what top-k keeps
    ],
)
def test_draws_follow_the_exact_distribution(device, settings, weights, varying):
    draws = 20_000
    logits = np.float32([*np.log([0.15, 0.5, 0.05, 0.3]), -np.inf])
    inputs = feed(np.tile(logits, (draws, 1)), **settings, **{varying: np.arange(draws)})
    counts = np.bincount(run(device, inputs)[0], minlength=5)
    exact = np.divide([*weights, 0], sum(weights))
    assert np.all(np.abs(counts - draws * exact) <= 4 * np.sqrt(draws * exact * (1 - exact)))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("vocabulary", [1, 33, 1025, 50_257])
def test_each_row_gets_the_references_token_for_its_own_settings(device, dtype, vocabulary):
    random, rows = np.random.default_rng(vocabulary), 24
    spread = random.choice([0, 0.1, 3], (rows, 1))  # with 0, every logit ties
    inputs = feed(
        (random.standard_normal((rows, vocabulary)) * spread).astype(dtype),
        temperature=random.choice([0, 0.3, 1, 2], rows),
        top_p=random.choice([0.001, 0.51, 0.9, 1], rows),
        top_k=random.choice([0, 1, 7, 1000], rows),
        seed=random.integers(-(2**63), 2**63, rows),
        position=random.integers(2**31, size=rows),
    )
    tokens, logprobs = run(device, inputs)
    expected = reference.sample_tokens(**inputs)
    np.testing.assert_array_equal(tokens, expected["tokens"])
    np.testing.assert_allclose(logprobs, expected["logprobs"], atol=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_no_distribution_gets_no_token_and_harms_no_other(device, temperature):
    logits = np.float32(
        [[0, np.nan, 1], [0, -np.nan, 1], [0, np.inf, 1], [-np.inf] * 3, [-np.inf, 2, -np.inf]]
    )
    tokens, logprobs = run(device, feed(logits, temperature=temperature, top_p=0.5, top_k=2))
    assert tokens.tolist() == [-1, -1, -1, -1, 1]
    np.testing.assert_array_equal(logprobs, [np.nan] * 4 + [0])


def test_settings_of_another_length_are_refused(device):
    inputs = feed(np.zeros((2, 3), np.float32)) | {"top_p": np.ones(1, np.float32)}
    with pytest.raises(Exception, match="input 'top_p' has shape"):
        run(device, inputs)
