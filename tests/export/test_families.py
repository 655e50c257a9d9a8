"""Each kind of layer, from a checkpoint to transformers' tokens."""

import numpy as np
import onnx
import pytest
import torch

import ortops

LENGTHS, COUNT = (5, 28, 70, 21), 8  # 28 crosses longrope's switch while it decodes
OPERATORS = {
    "qwen3_5": {"VarlenCausalConvWithState", "GatedDeltaNet"},
    "qwen3_next": {"VarlenCausalConvWithState", "GatedDeltaNet", "MoE"},
    "lfm2_moe": {"VarlenCausalConvWithState", "MoE"},
    "gpt_oss": {"MoE"},
    "deepseek_v3": {"MoE"},
    "deepseek_v2": {"MoE"},
    "mixtral": {"MoE"},
    "qwen3_moe": {"MoE"},
    "olmoe": {"GroupedMatMul"},
    "gemma3": set(),
    "gemma4": {"MoE"},
    "phi3": set(),
}


def greedy(model, prompt):
    """Each token from a fresh pass over the whole sequence."""
    ids = list(prompt)
    for _ in range(COUNT):
        ids.append(
            int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())
        )
    return ids[len(prompt) :]


@pytest.mark.parametrize("family", OPERATORS)
def test_generation_gives_transformers_tokens(export_of, family, device, tmp_path):
    model, exported = export_of(family)
    prompts = [np.random.default_rng(n).integers(3, 90, n).tolist() for n in LENGTHS]
    want = [greedy(model, prompt) for prompt in prompts]
    paging = {"paged": True, "last_token_logits": True, "windowed_cache": True}
    for options in ({}, paging):
        path = ortops.fuse(exported, tmp_path, strict=True, **options).destination
        # So small that prompts go in chunks, and requests are preempted.
        generator = ortops.Generator(tmp_path, device=device, cache_tokens=128, max_step_tokens=16)
        for _ in range(2):  # the second time, on slots and blocks that have been used
            requests = generator.generate(prompts, max_new_tokens=COUNT)
            assert [request.tokens for request in requests] == want
    nodes = onnx.load(path, load_external_data=False).graph.node
    assert {node.op_type for node in nodes if node.domain} == {"PagedAttention", *OPERATORS[family]}


def test_states_have_the_names_and_shapes_of_genais_builder(export_of, tmp_path):
    _, exported = export_of("qwen3_5")
    for path in (exported / "model.onnx", ortops.fuse(exported, tmp_path, paged=True).destination):
        graph = onnx.load(path, load_external_data=False).graph
        shapes = {
            value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.output)
        }
        for side in ("past", "present"):
            assert shapes[f"{side}.2.conv"] == ["batch_size", 96, 3]
            assert shapes[f"{side}.2.recurrent"] == ["batch_size", 4, 8, 16]
        keys = [name for name in shapes if name.endswith("key")]
        assert keys == [
            f"{side}.{n}.key" for side in ("past_key_values", "present") for n in (1, 3)
        ]
