"""Models that commit 96eb398 converted, and caches that it wrote, still give its results."""

from pathlib import Path

import numpy as np
import pytest
from devices import open_session

import ortops


@pytest.fixture(params=["dense", "paged", "quantized", "latent", "latent_quantized"])
def model(request):
    return Path(__file__).with_name(f"{request.param}.onnx")


@pytest.fixture
def stored(model):
    with np.load(model.with_suffix(".npz")) as arrays:
        yield arrays


@pytest.mark.parametrize("step", ["prompt", "decode"])
def test_a_step_gives_the_stored_logits_and_caches(model, stored, step, device):
    session = open_session(model, device, use_tf32=0)
    feed = {given.name: stored[f"{step}/{given.name}"] for given in session.get_inputs()}
    for output, got in zip(session.get_outputs(), session.run(None, feed)):
        expected = stored[f"{step}/{output.name}"]
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, err_msg=output.name)


def test_the_generator_gives_the_stored_tokens(model, stored, device):
    generator = ortops.Generator(model, device=device, cache_tokens=256)
    requests = generator.generate(stored["prompts"].tolist(), max_new_tokens=6)
    assert [request.tokens for request in requests] == stored["tokens"].tolist()
