"""A seeded checkpoint, transformers' logits on it, and its conversion for each stack."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ortops._bench.folders import drafting, run_module
from ortops._bench.generation.loads import Llama, Load

CHECKPOINT = "checkpoint"
EXPECTED_LOGITS = "expected_logits.npz"
_CHECKED_TOKENS = 4
_GENAI_BLOCK_SIZE = 256


def folder_of(peer: str) -> str:
    return peer.replace(":", "-")


def write_checkpoint(folder: Path, model: Llama, loads: Sequence[Load], device: str) -> None:
    """Also saves, for each greedy load, the logits of its last request's first few tokens."""
    import tokenizers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(
        num_hidden_layers=model.layers,
        hidden_size=model.hidden,
        intermediate_size=model.mlp,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
        vocab_size=model.vocabulary,
        max_position_embeddings=model.context,
        eos_token_id=model.vocabulary - 1,
    )
    torch.manual_seed(0)
    with torch.device(device):
        llama = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    # Logits about as peaked as a trained model's, which sampling's cost depends on.
    llama.lm_head.weight.data.normal_(0, 2.7 / model.hidden**0.5)
    llama.lm_head.weight.data[-1] = 0  # so that no request ends early

    def next_logits(load: Load) -> np.ndarray:
        ids, rows = load.prompts(model)[-1], []
        for _ in range(_CHECKED_TOKENS):
            logits = llama(torch.tensor([ids], device=device), logits_to_keep=1).logits[0, 0]
            ids.append(int(logits.argmax()))
            rows.append(logits.float().cpu().numpy())
        return np.stack(rows)

    with torch.no_grad():
        expected = {load.name: next_logits(load) for load in loads if not load.sampled}
    symbols = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    with drafting(folder / CHECKPOINT) as draft:
        llama.save_pretrained(draft)
        transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(draft)
        np.savez(draft / EXPECTED_LOGITS, **expected)  # type: ignore[arg-type]


def convert_for_ortops(folder: Path) -> None:
    with drafting(folder / folder_of("ours")) as draft:
        export = draft.with_name("export")
        run_module("ortops", "export", folder / CHECKPOINT, export, "--dtype=float16")
        flags = ("--paged", "--last-token-logits", "--norms", "--pack-qkv")
        run_module("ortops", "fuse", export, draft, *flags)


def convert_for_genai(folder: Path, model: Llama, layout: str, on_gpu: bool) -> None:
    """Writes the builder's model in that layout, and a copy that loads the override."""
    stock, overridden = (folder / folder_of(f"{name}:{layout}") for name in ("genai", "override"))
    options = ["hf_token=false", "prune_lm_head=true", f"enable_cuda_graph={on_gpu}".lower()]
    if layout == "paged":
        blocks = model.cache_tokens // _GENAI_BLOCK_SIZE
        options += ["use_paged_attention=true", f"num_blocks={blocks}"]
        options += [f"max_batch_size={model.max_batch}"]
    if not stock.exists():
        with drafting(stock) as draft:
            run_module(
                "onnxruntime_genai.models.builder",
                *("-i", folder / CHECKPOINT, "-o", draft, "-c", draft.with_name("cache")),
                *("-p", "fp16", "-e", "cuda", "--extra_options", *options),
            )
            if not on_gpu:  # the builder writes a paged model only for CUDA
                _drop_providers(draft / "genai_config.json")
    if not overridden.exists():
        with drafting(overridden) as draft:
            shutil.copytree(stock, draft, copy_function=_share_weights)
            run_module("ortops", "genai", draft)


def _drop_providers(path: Path) -> None:
    config = json.loads(path.read_bytes())
    config["model"]["decoder"]["session_options"]["provider_options"] = []
    path.write_text(json.dumps(config))


def _share_weights(source: str, target: str) -> None:
    (os.link if source.endswith(".data") else shutil.copy)(source, target)
