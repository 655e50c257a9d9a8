"""Write smollm2.npz: Q, K and V before rotary, as SmolLM2 computes them on a paragraph of text.

The first KV head of three layers, with its three query heads, stands in for the model's 9 and 3.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, LAYERS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", (0, 15, 29), 96
HERE = Path(__file__).parent


def main():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = (HERE.parents[2] / "scripts" / "perplexity.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    parts = {"query": [], "key": [], "value": []}
    for layer in LAYERS:
        for name, found in parts.items():
            projection = getattr(model.model.layers[layer].self_attn, f"{name[0]}_proj")
            projection.register_forward_hook(
                lambda _, __, x, found=found: found.append(x[0, :, : x.shape[-1] // 3])
            )
    with torch.no_grad():
        model(tokens[:, :TOKENS])
    arrays = {name: torch.cat(found, dim=-1).half().numpy() for name, found in parts.items()}
    theta = model.config.rope_parameters["rope_theta"]
    np.savez_compressed(HERE / "smollm2.npz", **arrays, theta=theta)


if __name__ == "__main__":
    main()
