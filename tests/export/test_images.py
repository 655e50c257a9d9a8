"""`--inputs-embeds`, fed by the model's own vision tower, against its whole forward pass."""

import numpy as np
import pytest
import torch
from devices import open_session
from passes.running import assert_close, pasts_of

import ortops

IMAGE = slice(3, 7)  # its tokens
LENGTH = 12


def run_with_image(model, **image):
    """The logits, and the arguments that the language model was given."""
    ids = torch.arange(10, 10 + LENGTH)[None]
    ids[0, IMAGE] = model.config.image_token_id
    given = {}
    with model.get_decoder().register_forward_pre_hook(
        lambda _module, _args, kwargs: given.update(kwargs), with_kwargs=True
    ):
        logits = model(input_ids=ids, use_cache=False, **image).logits
    return logits[0].numpy(), given


def run_paged(exported, folder, device, **inputs):
    path = ortops.fuse(exported, folder, paged=True, block_size=LENGTH).destination
    session = open_session(path, device, **({"use_tf32": 0} if device == "cuda" else {}))
    feed = {name: np.asarray(x) for name, x in inputs.items()}
    feed |= {past.name: np.zeros((1, *past.shape[1:]), "f") for past in pasts_of(session)}
    feed["cumulative_sequence_lengths"] = np.int32([0, LENGTH])
    feed["past_sequence_lengths"] = np.int32([0])
    feed["block_table"] = np.int32([[0]])
    feed["attention_metadata"] = np.int32([LENGTH, LENGTH, 0])
    return session.run(["logits"], feed)[0]


@pytest.fixture
def token_types():
    types = torch.zeros(1, LENGTH, dtype=torch.long)
    types[0, IMAGE] = 1
    return types


def test_an_image_has_three_axes_and_deep_features(export_of, token_types, device, tmp_path):
    model, exported = export_of("qwen3_vl", inputs_embeds=True)
    patches = torch.randn(16, 24, generator=torch.Generator().manual_seed(0))
    image = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]])}
    want, given = run_with_image(model, mm_token_type_ids=token_types, **image)
    deep = torch.zeros(LENGTH, 1, 64)
    deep[IMAGE] = torch.stack(list(given["deepstack_visual_embeds"]), 1)
    inputs = {"inputs_embeds": given["inputs_embeds"][0], "deepstack_embeds": deep}
    positions = given["position_ids"][-3:, 0]
    assert_close(run_paged(exported, tmp_path, device, position_ids=positions, **inputs), want)


def test_the_tokens_of_an_image_see_each_other(export_of, token_types, device, tmp_path):
    model, exported = export_of("gemma3", inputs_embeds=True)
    pixels = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    want, given = run_with_image(model, pixel_values=pixels, token_type_ids=token_types)
    spans = np.int32([[[IMAGE.start, IMAGE.stop]]])
    embeds = given["inputs_embeds"][0]
    got = run_paged(exported, tmp_path, device, inputs_embeds=embeds, bidirectional_spans=spans)
    assert_close(got, want)
