"""Print SmolLM2's perplexity with each cache format, as the table of docs/quantization.md.

The model runs in torch, in fp32, with every attention replaced by our PagedAttention on the CPU.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from numpy.typing import NDArray
from onnx import helper
from tqdm import tqdm
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import ortops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BITS = {
    "uint8": 8,
    "float8e4m3fn": 8,
    "float8e5m2": 8,
    "uint6": 6,
    "uint5": 5,
    "uint4": 4,
    "float4e2m1": 4,
    "uint3": 3,
    "uint2": 2,
}
Format = tuple[str, int] | None  # the codes and the group size, or unquantized
FORMATS: list[tuple[Format, Format]] = [
    (None, None),
    *(((name, 32), (name, 32)) for name in BITS),
    (("uint8", 64), ("uint8", 64)),
    (("uint4", 64), ("uint4", 64)),
    (("uint8", 32), ("uint4", 32)),
]
INPUT_INDEX = {
    "query": 0,
    "key": 1,
    "value": 2,
    "key_cache": 3,
    "value_cache": 4,
    "cumulative_sequence_length": 5,
    "past_seqlens": 6,
    "block_table": 7,
    "k_group_params": 20,
    "v_group_params": 21,
}


class Attention:
    """Stands in for a layer's attention on one prompt."""

    def __init__(self, config: Any, tokens: int, formats: tuple[Format, Format]) -> None:
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, 64
        attributes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": kv_heads}
        rows = (1, tokens, kv_heads)
        caches: dict[str, NDArray[Any]] = {}
        for name, storage in zip(("key", "value"), formats):
            if storage is None:
                caches[f"{name}_cache"] = np.zeros((*rows, size), np.float32)
                continue
            side, (codes, group) = name[0], storage
            caches[f"{name}_cache"] = np.zeros((*rows, size * BITS[codes] // 8), np.uint8)
            caches[f"{side}_group_params"] = np.zeros((*rows, size // group, 2), np.float16)
            attributes[f"{side}_quant_type"] = "PER_GROUP"
            attributes |= {f"{side}_cache_dtype": codes, f"{side}_group_size": group}
        self.bytes_per_token = sum(x.nbytes for x in caches.values()) // tokens
        self.feeds = caches | one_prompt(tokens)
        types = {name: np.dtype(np.float32) for name in ("query", "key", "value")}
        self.session = open_session(types | {k: x.dtype for k, x in self.feeds.items()}, attributes)

    def __call__(self, module: Any, *tensors: Any, **_: Any) -> tuple[Any, None]:
        (output,) = self.session.run(None, self.feeds | activations(tensors))
        return torch.from_numpy(output)[None], None


def activations(tensors: tuple[Any, ...]) -> dict[str, NDArray[Any]]:
    """The Q, K and V that transformers gives an attention function, as PagedAttention's inputs."""
    packed = (x[0].transpose(0, 1).flatten(1).contiguous().numpy() for x in tensors[:3])
    return dict(zip(INPUT_INDEX, packed))


def one_prompt(tokens: int) -> dict[str, NDArray[Any]]:
    """The lengths and the table of a prompt whose cache is a single block."""
    return {
        "cumulative_sequence_length": np.array([0, tokens], np.int32),
        "past_seqlens": np.zeros(1, np.int32),
        "block_table": np.zeros((1, 1), np.int32),
    }


def open_session(types: dict[str, np.dtype[Any]], attributes: dict[str, Any]) -> Any:
    names = {INPUT_INDEX[name]: name for name in types}
    inputs = [names.get(index, "") for index in range(max(names) + 1)]
    node = helper.make_node("PagedAttention", inputs, ["output"], domain="ortops", **attributes)
    values = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in (types | {"output": types["query"]}).items()
    ]
    graph = helper.make_graph([node], "attention", values[:-1], values[-1:])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ortops", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    ortops.register(options)
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


class Evaluation:
    """The model on our text, and how far another attention moves its predictions."""

    def __init__(self) -> None:
        text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
        self.tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self._log_p, self._perplexity = self._predict()
        print(f"{self.tokens.shape[1]} tokens; perplexity {self._perplexity:.2f} in transformers\n")

    def cells(self, attention: Callable[..., tuple[Any, None]]) -> str:
        """The perplexity, its change and the KL divergence."""
        AttentionInterface.register("ortops", attention)
        self.model.set_attn_implementation("ortops")
        log_p, perplexity = self._predict()
        divergence = (self._log_p.exp() * (self._log_p - log_p)).sum(-1).mean().abs().item()
        return f"{perplexity:.2f} | {perplexity / self._perplexity - 1:+.1%} | {divergence:.4f}"

    @torch.no_grad()
    def _predict(self) -> tuple[Any, float]:
        log_p = self.model(self.tokens, use_cache=False).logits[0, :-1].log_softmax(-1)
        return log_p, log_p.gather(1, self.tokens[0, 1:, None]).mean().neg().exp().item()


def main() -> None:
    evaluation = Evaluation()
    config = evaluation.model.config
    print("| K | V | Bytes per token | Perplexity | Change | KL divergence |")
    print("|---|---|---:|---:|---:|---:|")
    for formats in tqdm(FORMATS, leave=False, disable=None):
        attention = Attention(config, evaluation.tokens.shape[1], formats)
        names = " | ".join(f"`{f[0]}`, {f[1]}" if f else "fp32" for f in formats)
        size = attention.bytes_per_token * config.num_hidden_layers
        tqdm.write(f"| {names} | {size:,} | {evaluation.cells(attention)} |")


if __name__ == "__main__":
    main()
