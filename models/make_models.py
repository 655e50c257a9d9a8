"""Write the test models: `python models/make_models.py`, from a checkout with ortops installed.

Inputs come from the kernel tests' seeded generator, and expected outputs from ortops.reference.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

from operators.builders import build, gradient_node, merge_node  # noqa: E402
from operators.cases import Case  # noqa: E402
from operators.nodes import Node  # noqa: E402

CHUNK, MIXED = ((6, 3), (6, 3)), ((0, 5), (9, 1), (4, 2))


def dense(lengths: tuple[tuple[int, int], ...] = CHUNK, **features: object) -> Node:
    """Rows of one length on a growing cache, so that the contract fixes every output element."""
    defaults = {"dtype": "fp32", "dim": 16, "buffers": "growing", "query_seqlens": False}
    return build(Case("dense", lengths, **defaults | features))


def paged(layout: str = "paged", **features: object) -> Node:
    return build(Case(layout, MIXED, **{"dtype": "fp32", "dim": 16, "block": 4} | features))


def sampling() -> Node:
    """A greedy row, and one each for a temperature alone, a top-p and a top-k."""
    inputs = {
        "logits": np.random.default_rng(0).standard_normal((4, 50), np.float32),
        "temperature": np.float32([0, 1, 0.8, 2]),
        "top_p": np.float32([1, 1, 0.6, 1]),
        "top_k": np.int32([0, 0, 0, 5]),
        "seed": np.int64([0, 1, -2, 2**40]),
        "position": np.int32([0, 7, 7, 300]),
    }
    outputs = {"tokens": ((4,), np.int32), "logprobs": ((4,), np.float32)}
    return Node("SampleTokens", inputs, {}, outputs)


def expected_outputs(node: Node) -> dict[str, np.ndarray]:
    results = node.reference()
    return {name: results[name].astype(dtype) for name, (_, dtype) in node.outputs.items()}


def nodes() -> dict[str, Node]:
    forward = paged(read_only=True, lse=True, window=4, softcap=5.0)
    results = expected_outputs(forward)
    parts = (expected_outputs(paged("ragged", lse=True, seed=seed)) for seed in (0, 1))
    qwen = {"gate": True, "norm": "qk", "norm_shift": 1.0, "rotary": 8, "mrope": "interleaved"}
    latent = {"latent": True, "heads": (4, 1), "dim": 24, "v_dim": 16, "rotary": 8}
    return {
        "gqa_prompt_packed": dense(((0, 6),), buffers="no_past", packed=True, rotary=16),
        "gqa_decode_fp16": dense(((8, 1), (8, 1)), dtype="fp16", rotary=16),
        "gqa_chunk_bf16": dense(dtype="bf16", query_seqlens=True, key_mask="left"),
        "gqa_window_softcap_sink": dense(window=4, softcap=5.0, sink="heads"),
        "gqa_bias_scores": dense(bias="nsk", causal=False, qk_output=2),
        "gqa_shared_kv": dense(((6, 3),), shared_kv=True, buffers="no_present", tight=True),
        "gqa_window_cache": dense(window=4, window_rows=4, buffers="separate"),
        "gqa_int8": dense(cache="int8", per_channel="kv", exact=True),
        "gqa_gated_mrope": dense(**qwen),
        "gqa_spans": dense(((0, 9),), spans=True),
        "paged_mixed": paged(rotary=16, tight=True),
        "paged_slots_norm_fp16": paged(dtype="fp16", slot_mapping="odd", norm="qk"),
        "paged_int4": paged(cache="int4", exact=True),
        "paged_fp8": paged(cache="fp8", exact=True),
        "paged_groups": paged(cache="uint4", group=8, v_group=("uint3", 16)),
        "paged_latent": paged(**latent, rotary_offset=16),
        "paged_latent_rope_cache": paged(
            **latent, rotary_offset=16, rope_cache=True, cache="uint8"
        ),
        "paged_read_only": forward,
        "paged_float8_query": paged(read_only=True, float8="e4m3"),
        "paged_grad": gradient_node(forward, np.cos(results["output"]), results),
        "ragged": paged("ragged", causal=False, right_window=1, lse=True),
        "merge": merge_node(*parts),
        "sample_tokens": sampling(),
    }


def write(folder: Path, node: Node) -> None:
    data = folder / "test_data_set_0"
    shutil.rmtree(data, ignore_errors=True)
    data.mkdir(parents=True)
    onnx.save(node.model(), folder / "model.onnx")
    for kind, tensors in (("input", node.inputs), ("output", expected_outputs(node))):
        for index, (name, x) in enumerate(tensors.items()):
            onnx.save_tensor(onnx.numpy_helper.from_array(x, name), data / f"{kind}_{index}.pb")


if __name__ == "__main__":
    for name, node in nodes().items():
        write(HERE / name, node)
