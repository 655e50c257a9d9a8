"""The genai_config.json of a converted model, read off its graph."""

from typing import Any

import onnx_ir as ir

from ortops._errors import OrtopsError
from ortops._model.folder import ModelFolder
from ortops._model.interface import (
    LAST_ROWS,
    WINDOW,
    WINDOWED_BLOCKS,
    WINDOWED_TABLE,
    is_cache,
    is_paged,
)
from ortops.passes.outcome import IN_PLACE

_PLAIN_INPUTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "block_table",
    WINDOWED_TABLE,
    "cumulative_sequence_lengths",
    "past_sequence_lengths",
    "attention_metadata",
    LAST_ROWS,
)
# Each kind of tensor that genai keeps for a layer, with the names of its input and its output.
_LAYER_TENSORS = {
    "key": ("past_key_values.%d.key", "present.%d.key"),
    "value": ("past_key_values.%d.value", "present.%d.value"),
    "conv": ("past.%d.conv", "present.%d.conv"),
    "recurrent": ("past.%d.recurrent", "present.%d.recurrent"),
}
_CHUNK_TOKENS = 256


def describe(folder: ModelFolder, model: ir.Model) -> dict[str, Any]:
    """The configuration, but for the device, the cache's size and the library."""
    inputs = {str(value.name): value for value in model.graph.inputs if not value.is_initializer()}
    layers = {
        kind: [n for n in range(_layer_count(inputs)) if past % n in inputs]
        for kind, (past, _) in _LAYER_TENSORS.items()
    }
    _require_servable(inputs, layers)
    # genai does not compute a sequence again when it crosses longrope's switch.
    context = folder.rotary_switch or folder.context_length
    stop_tokens = sorted(folder.stop_tokens)
    if not context or not stop_tokens:
        raise OrtopsError(
            f"{folder.root} needs the model's config.json, for its context and end-of-text token"
        )
    paged = is_paged(model)
    cache = _shape(inputs[_LAYER_TENSORS["key"][0] % layers["key"][0]])
    heads, head_size = cache[2 if paged else 1], cache[3]
    kinds = [kind for kind in layers if layers[kind]]
    decoder = {
        "filename": str(folder.graph.relative_to(folder.path)),
        "head_size": head_size,
        "hidden_size": folder.config.get("hidden_size", heads * head_size),
        "num_attention_heads": folder.config.get("num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": _layer_count(inputs),
        "inputs": {name: name for name in _PLAIN_INPUTS if name in inputs}
        | {f"past_{kind}_names": _LAYER_TENSORS[kind][0] for kind in kinds},
        "outputs": {"logits": "logits"}
        | {f"present_{kind}_names": _LAYER_TENSORS[kind][1] for kind in kinds},
    }
    pad_token = folder.config.get("pad_token_id")
    logits = next(value for value in model.graph.outputs if value.name == "logits")
    config: dict[str, Any] = {
        "model": {
            "type": "decoder",
            "context_length": context,
            "vocab_size": _shape(logits)[-1],
            "eos_token_id": stop_tokens,
            "pad_token_id": stop_tokens[0] if pad_token is None else pad_token,
            "decoder": decoder,
        },
        "search": {
            "max_length": context,
            "past_present_share_buffer": model.metadata_props.get(IN_PLACE) == "1",
        },
    }
    if paged:
        _describe_engine(config, model, inputs, layers, block_size=cache[1])
    elif layers["conv"] and not layers["recurrent"]:
        # genai's Generator keeps convolution states alone only under this type.
        config["model"]["type"] = "lfm2"
        decoder["conv_cache_size"] = _shape(inputs[f"past.{layers['conv'][0]}.conv"])[-1]
        decoder["layer_types"] = [
            "conv" if n in layers["conv"] else "full_attention" for n in range(_layer_count(inputs))
        ]
    return config


def _describe_engine(
    config: dict[str, Any],
    model: ir.Model,
    inputs: dict[str, ir.Value],
    layers: dict[str, list[int]],
    block_size: int,
) -> None:
    decoder = config["model"]["decoder"]
    if layers["conv"] or layers["recurrent"]:  # only then, since a group allows one head size
        groups = {"paged_kv": "key", "fixed_conv": "conv", "fixed_recurrent": "recurrent"}
        decoder["state_groups"] = [
            {"kind": name, "layer_ids": layers[of]} for name, of in groups.items() if layers[of]
        ]
    batching = {"block_size": block_size}
    config["engine"] = {"dynamic_batching": batching}
    if WINDOWED_TABLE in inputs:
        keys = {n: inputs[_LAYER_TENSORS["key"][0] % n] for n in layers["key"]}
        decoder["sliding_window"] = {
            "window_size": int(model.metadata_props[WINDOW]),
            "layers": [n for n, key in keys.items() if str(_shape(key)[0]) == WINDOWED_BLOCKS],
            "slide_key_value_cache": False,
            "slide_inputs": False,
        }
        # genai gives each request a ring of a window and a chunk, which it cannot share.
        config["search"]["chunk_size"] = _CHUNK_TOKENS
        batching["prefix_caching"] = False


def _require_servable(inputs: dict[str, ir.Value], layers: dict[str, list[int]]) -> None:
    known = {past % n for kind, (past, _) in _LAYER_TENSORS.items() for n in layers[kind]}
    unknown = sorted(inputs.keys() - known - {*_PLAIN_INPUTS})
    if not layers["key"]:
        raise OrtopsError("onnxruntime-genai serves decoders, and this model has no KV cache")
    keys, values = (
        [_shape(inputs[_LAYER_TENSORS[kind][0] % n])[-1] for n in layers[kind]]
        for kind in ("key", "value")
    )
    if keys != values:
        raise OrtopsError(
            "onnxruntime-genai has no cache whose keys and values differ in size, as a latent "
            "one's do; run this model with ortops.Generator"
        )
    if unknown:
        remedy = "; fuse the model without --kv-cache" if is_cache(unknown[0]) else ""
        raise OrtopsError(f"onnxruntime-genai cannot feed the input {unknown[0]}{remedy}")


def _layer_count(inputs: dict[str, ir.Value]) -> int:
    numbers = (int(part) for name in inputs for part in name.split(".") if part.isdecimal())
    return max(numbers, default=-1) + 1


def _shape(value: ir.Value) -> list[Any]:
    return list(value.shape or ())
