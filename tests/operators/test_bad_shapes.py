"""A wrong shape, type or attribute is an error that names it, on either device."""

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from operators.builders import build, gradient_node, merge_node
from operators.cases import Case
from operators.nodes import SIGNATURES, ints

ORT_ERRORS = (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.RuntimeException)
STEP = ((5, 3), (0, 2))


def small(layout, **features):
    return build(Case(layout, STEP, "fp16", dim=16, lse=True, buffers="separate", **features))


def backward():
    forward = small("paged", read_only=True)
    results = {name: np.zeros(*spec) for name, spec in forward.outputs.items()}
    return gradient_node(forward, results["output"], results)


def merge():
    part = {"output": np.ones((5, 64), np.float16), "lse": np.zeros((5, 4), np.float32)}
    return merge_node(part, part)


EVERYTHING = {"rotary": 8, "position_ids": True, "norm": "qk", "sink": "heads", "spans": True}
NODES = {
    "dense": lambda: small("dense", **EVERYTHING, bias="bnsk", key_mask="left"),
    "dense-packed": lambda: small("dense", packed=True, gate=True, rotary=8, mrope="sections"),
    "dense-int4": lambda: small("dense", cache="int4", per_channel="kv", qk_output=1),
    "dense-window": lambda: small("dense", window=4, window_rows=6),
    "paged": lambda: small("paged", **EVERYTHING, slot_mapping="natural", tight=True),
    "paged-int8": lambda: small("paged", cache="int8", per_channel="k"),
    "paged-groups": lambda: small("paged", cache="uint3", group=8),
    "paged-read-only": lambda: small("paged", read_only=True),
    "latent": lambda: small("paged", latent=True, heads=(4, 1), v_dim=8, rope_cache=True),
    "ragged": lambda: small("ragged", keys=(8, 2)),
    "merge": merge,
    "backward": backward,
}


def attempt(node, device):
    """The message of the error that loading or running gives, or None."""
    try:
        node.session(device).run(None, node.inputs)
    except ORT_ERRORS as error:
        return str(error)
    return None


def resized(x, axis, change):
    shape = list(x.shape)
    shape[axis] += change
    return np.resize(x, shape)


def resize(axis, change):
    return lambda x: resized(x, axis, change)


def cast(dtype):
    return lambda x: x.astype(dtype)


def drop(_):
    return None


BAD_INPUTS = [
    ("dense", "query", resize(2, 1)),
    ("dense", "query", lambda x: x[0]),
    ("dense", "query", cast(np.float64)),
    ("dense", "key", resize(0, 1)),
    ("dense", "key", resize(1, -1)),
    ("dense", "key", resize(2, 2)),
    ("dense", "key", cast(np.float32)),
    ("dense", "value", drop),
    ("dense", "value", resize(2, 1)),
    ("dense", "past_key", resize(1, 1)),
    ("dense", "past_key", resize(3, 8)),
    ("dense", "past_value", resize(2, -1)),
    ("dense", "past_value", drop),
    ("dense", "past_value", cast(np.float32)),
    ("dense", "seqlens_k", resize(0, 1)),
    ("dense", "seqlens_k", cast(np.int64)),
    ("dense", "total_sequence_length", lambda x: ints(0)),
    ("dense", "total_sequence_length", lambda x: ints(-4)),
    ("dense", "total_sequence_length", lambda x: ints([x, x])),
    ("dense", "cos_cache", drop),
    ("dense", "sin_cache", resize(1, 1)),
    ("dense", "position_ids", resize(1, 1)),
    ("dense", "position_ids", cast(np.int32)),
    ("dense", "attention_bias", resize(3, -1)),
    ("dense", "attention_bias", resize(1, -1)),
    ("dense", "attention_bias", lambda x: x[0]),
    ("dense", "head_sink", resize(0, -1)),
    ("dense", "q_norm_weight", resize(0, -1)),
    ("dense", "query_seqlens", resize(0, -1)),
    ("dense", "key_mask", resize(0, -1)),
    ("dense", "key_mask", cast(np.int64)),
    ("dense", "bidirectional_spans", resize(2, 1)),
    ("dense-packed", "query", resize(2, 1)),
    ("dense-packed", "position_ids", lambda x: x[0]),
    ("dense-int4", "k_scale", drop),
    ("dense-int4", "v_scale", resize(3, -1)),
    ("dense-int4", "v_scale", cast(np.float16)),
    ("paged", "query", lambda x: x[None]),
    ("paged", "key", resize(0, -1)),
    ("paged", "key_cache", resize(2, 1)),
    ("paged", "key_cache", cast(np.float32)),
    ("paged", "value_cache", resize(0, -1)),
    ("paged", "value_cache", drop),
    ("paged", "cumulative_sequence_length", resize(0, -3)),
    ("paged", "past_seqlens", resize(0, -1)),
    ("paged", "block_table", resize(0, -1)),
    ("paged", "block_table", cast(np.int64)),
    ("paged", "slot_mapping", resize(0, -1)),
    ("paged", "position_ids", resize(0, -1)),
    ("paged", "attention_metadata", lambda x: ints([-1, 8])),
    ("paged", "attention_metadata", lambda x: ints([3, 8, 9])),
    ("paged", "attention_metadata", lambda x: ints([3])),
    ("paged-int8", "k_scale", resize(2, -1)),
    ("paged-groups", "key_cache", resize(3, -1)),
    ("paged-groups", "k_group_params", resize(3, -1)),
    ("paged-groups", "v_group_params", drop),
    ("paged-read-only", "kv_seqlens", resize(0, -1)),
    ("latent", "rope_cache", resize(3, -1)),
    ("latent", "rope_cache", cast(np.float32)),
    ("ragged", "value", resize(0, -1)),
    ("ragged", "cumulative_key_length", resize(0, -1)),
    ("ragged", "query_starts", resize(0, 1)),
    ("merge", "output_b", resize(0, -1)),
    ("merge", "lse_b", resize(1, -1)),
    ("merge", "lse_a", cast(np.float16)),
    ("backward", "output_grad", resize(0, -1)),
    ("backward", "output", resize(1, -4)),
    ("backward", "lse", resize(1, -1)),
]

BAD_ATTRIBUTES = [
    ("dense", "num_heads", None),
    ("dense", "num_heads", 0),
    ("dense", "kv_num_heads", 0),
    ("dense", "kv_num_heads", 3),
    ("dense", "local_window_size", 0),
    ("dense", "sliding_window_cache", 1),
    ("dense", "qk_output", 1),
    ("dense", "softcap", float("nan")),
    ("dense", "scale", float("inf")),
    ("dense", "k_quant_type", "PER_ROW"),
    ("dense-packed", "mrope_sections", [1, 1, 1]),
    ("dense-packed", "mrope_sections", [2, 2]),
    ("dense-packed", "mrope_sections", [5, 0, -1]),
    ("dense-int4", "qk_output", 3),
    ("dense-int4", "kv_cache_bit_width", 3),
    ("dense-int4", "k_quant_type", "PER_GROUP"),
    ("dense-window", "local_window_size", 7),
    ("paged", "rotary_offset", 16),
    ("paged", "rotary_offset", -8),
    ("paged", "kv_cache_layout", "FUSED"),
    ("paged", "k_cache_dtype", "int8"),
    ("paged-int8", "k_quant_type", "NONE"),
    ("paged-groups", "k_cache_dtype", "uint7"),
    ("paged-groups", "v_group_size", 0),
    ("latent", "scale", None),
    ("latent", "v_head_size", 24),
    ("ragged", "num_heads", -4),
]


def labelled(rows):
    return [pytest.param(*row, id=f"{row[0]}-{row[1]}") for row in rows]


@pytest.mark.parametrize("name", NODES)
def test_the_unchanged_nodes_run(name, device):
    assert attempt(NODES[name](), device) is None


@pytest.mark.parametrize(("base", "name", "change"), labelled(BAD_INPUTS))
def test_bad_input_is_named(base, name, change, device):
    node = NODES[base]()
    assert name in (attempt(node.with_inputs(**{name: change(node.inputs[name])}), device) or "")


@pytest.mark.parametrize(("base", "name", "value"), labelled(BAD_ATTRIBUTES))
def test_bad_attribute_is_named(base, name, value, device):
    assert name in (attempt(NODES[base]().with_attributes(**{name: value}), device) or "")


def test_error_says_what_was_given_and_what_is_accepted(device):
    node = NODES["dense"]().with_inputs(head_sink=np.zeros(77, np.float16))
    message = attempt(node, device).partition("head_sink")[2]
    assert "77" in message
    assert "4" in message


@pytest.mark.parametrize("base", NODES)
def test_every_axis_of_every_input_is_checked_or_free(base, device):
    """Under a sanitizer, a size that is neither shows as a read out of bounds."""
    node = NODES[base]()
    session, names = node.session(device), SIGNATURES[node.op][0].split()
    before = session.run(None, node.inputs)
    for name, x in node.inputs.items():
        for axis, size in enumerate(x.shape):
            for change in {-size, -1, 1, size}:
                try:
                    session.run(None, node.inputs | {name: resized(x, axis, change)})
                except ORT_ERRORS as error:
                    assert any(word in str(error) for word in names), (name, axis, change)
    for again, first in zip(session.run(None, node.inputs), before):
        np.testing.assert_allclose(again, first, atol=1e-3)


@pytest.mark.parametrize("base", NODES)
def test_extreme_attributes_and_missing_inputs_never_crash(base):
    node = NODES[base]()
    integers = [name for name, value in node.attributes.items() if isinstance(value, int)]
    integers += ["local_window_size", "right_window_size"] * (base != "merge")
    variants = [{name: x} for name in integers for x in (-(2**63), -2, 2**31, 2**63 - 1)]
    nodes = [node.with_attributes(**variant) for variant in variants]
    nodes += [node.with_inputs(**{name: None}) for name in node.inputs]
    messages = [attempt(variant, "cpu") for variant in nodes]
    assert any(messages)
    assert not [message for message in messages if message and "bad_alloc" in message]
