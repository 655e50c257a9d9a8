"""Print what `fp8_compute` costs SmolLM2, as the table of docs/quantization.md.

The model runs as in perplexity.py, but with `ortops.reference`, since our CPU kernel never rounds.
"""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from perplexity import Evaluation, activations, one_prompt

from ortops import reference

E4M3 = ml_dtypes.float8_e4m3fn


class Attention:
    """An e4m3 cache with a scale for each layer's K and V. It notes each layer's error."""

    def __init__(self, fp8_compute: int) -> None:
        self.fp8_compute = fp8_compute
        self.errors: list[float] = []

    def __call__(self, module: Any, *tensors: Any, **_: Any) -> tuple[Any, None]:
        query, key, value = tensors[:3]
        _, kv_heads, tokens, size = key.shape
        node: dict[str, Any] = activations(tensors) | one_prompt(tokens)
        for name in ("key", "value"):
            node[f"{name}_cache"] = np.zeros((1, tokens, kv_heads, size), E4M3)
            node[f"{name[0]}_quant_type"] = "PER_TENSOR"
            node[f"{name[0]}_scale"] = np.abs(node[name]).max().reshape(1) / 448
        results = reference.paged_attention(
            **node, num_heads=query.shape[1], kv_num_heads=kv_heads, fp8_compute=self.fp8_compute
        )
        output = torch.from_numpy(results["output"]).float()[None]
        exact = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        error = output - exact.transpose(1, 2).flatten(2)
        self.errors.append((error.norm() / exact.norm()).item())
        return output, None


def main() -> None:
    evaluation = Evaluation()
    print("| `fp8_compute` | Median layer | Worst layer | Perplexity | Change | KL divergence |")
    print("|---|---:|---:|---:|---:|---:|")
    for fp8_compute in (0, 1):
        attention = Attention(fp8_compute)
        cells, errors = evaluation.cells(attention), attention.errors
        print(f"| {fp8_compute} | {np.median(errors):.1%} | {max(errors):.1%} | {cells} |")


if __name__ == "__main__":
    main()
