"""The check must notice a graph that is right only at the lengths that it was traced with."""

import copy

import pytest
import torch

from ortops import OrtopsError
from ortops._export.check import require_same_logits
from ortops._export.decoder import Decoder
from ortops._model.folder import ModelFolder


def with_branch(model, taken, **settings):
    """The model, with other logits in the steps for which `taken` is true."""

    def branch(_module, _args, inputs, output):
        output.logits = output.logits * (1.1 if taken(inputs) else 1)

    model = copy.deepcopy(model)
    model.config.update(settings)
    model.register_forward_hook(branch, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("taken", "settings"),
    [
        (lambda x: x["attention_mask"].shape[1] > 220, {"keep_window_size": 220}),
        (lambda x: x["attention_mask"].shape[1] > 100, {}),
        (lambda x: x["input_ids"].shape[1] > 40, {"chunk_size": 40}),
        (lambda x: x["position_ids"].max() >= 250, {"original_max_position_embeddings": 250}),
    ],
    ids=["window", "unnamed", "new tokens", "position"],
)
def test_a_frozen_branch_is_refused(llama, exported, taken, settings):
    decoder = Decoder(with_branch(llama, taken, **settings))
    with pytest.raises(OrtopsError, match="differ from transformers'"):
        require_same_logits(decoder, exported / "model.onnx", ModelFolder(exported))


def test_bfloat16_is_checked(export_of):
    model, exported = export_of("lfm2", dtype="bfloat16")
    decoder = Decoder(with_branch(model, lambda _: True).to(torch.bfloat16))
    with pytest.raises(OrtopsError, match="differ from transformers'"):
        require_same_logits(decoder, exported / "model.onnx", ModelFolder(exported))
