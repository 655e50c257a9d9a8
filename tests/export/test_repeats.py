"""Which layers are traced, and which are copies. Every export is checked against transformers."""

import pytest

from export.families import GEMMA4, build, layers
from ortops._export.cache import TracedCache
from ortops._export.decoder import Decoder, step_inputs
from ortops._export.repeats import find_templates

GPT2 = {"vocab_size": 96, "n_embd": 16, "n_head": 2, "n_layer": 3}
SHARING = GEMMA4 | layers(*["full_attention"] * 5) | {"enable_moe_block": False}


@pytest.mark.parametrize(
    ("family", "settings", "templates"),
    [
        ("gpt2", GPT2, [0, 0, 0]),
        ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True}, [None] * 3),
        ("gemma4_text", SHARING, [0, 0, None, 3, 3]),
    ],
    ids=["alike", "a constant differs", "later layers share the third's keys"],
)
def test_only_layers_that_compute_alike_are_copied(family, settings, templates):
    decoder = Decoder(model := build(family, settings))
    inputs, cache = decoder.sample(2, 7), TracedCache(model)
    decoder.run(step_inputs(inputs, 0, 4), cache)
    calls = find_templates(model, cache, lambda: decoder.run(step_inputs(inputs, 4, 7), cache))
    assert [call.template for call in calls] == templates
