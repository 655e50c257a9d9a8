"""Tokenizers and a decoder that are made in milliseconds, with neither torch nor transformers."""

import json

import numpy as np
import onnx
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

START, END = 256, 257
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_json(path, **content):
    path.write_text(json.dumps(content))


def write_byte_tokenizer(folder, **config):
    """Byte-level BPE, in which token n is byte n."""
    symbols = set(pre_tokenizers.ByteLevel.alphabet())
    others = iter(sorted(symbol for symbol in symbols if ord(symbol) > 255))
    vocabulary = {chr(n) if chr(n) in symbols else next(others): n for n in range(256)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    return _save(backend, folder, config)


def write_piece_tokenizer(folder, **config):
    """Llama 2's kind: a space before each piece of text, and single bytes for rare characters."""
    pieces = [*(f"<0x{n:02X}>" for n in range(256)), "<|start|>", "<|end|>", *"▁abc", "▁a"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), *steps])
    backend.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", START)]
    )
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    return _save(backend, folder, config)


def _save(backend, folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    defaults = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", **defaults | config)
    return folder


def write_bigram_model(folder, table, **save_options):
    """A decoder whose logits are the row of `table` for its last token."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        bigram (int64[B, S] input_ids, float[B, 1, P, 4] "past_key_values.0.key")
            => (float[B, S, {table.shape[1]}] logits, float[B, 1, P, 4] "present.0.key") {{
            logits = Gather(table, input_ids)
            "present.0.key" = Identity("past_key_values.0.key")
        }}
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(table), "table"))
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx", **save_options)
    return folder


def write_scripted_model(folder, script, **save_options):
    """A model with the byte tokenizer, which answers each token of `script` with the next."""
    table = np.zeros((END + 1, END + 1))
    table[list(script[:-1]), list(script[1:])] = 20
    return write_bigram_model(write_byte_tokenizer(folder), table, **save_options)
