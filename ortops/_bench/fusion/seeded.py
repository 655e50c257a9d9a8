"""Export seeded stand-ins for real models, with the same layers and the same input names."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ortops._bench.folders import drafting

Inputs = dict[str, tuple[int | str, ...]]  # shapes after the batch; a name is a dynamic length
_SAMPLE_SIZES = {"batch": 2, "tokens": 7, "encoded": 11}
_TEXT: Inputs = {"input_ids": ("tokens",), "attention_mask": ("tokens",)}


class _Attention(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (
            nn.Linear(inputs, width) for inputs in (width, context, context, width)
        )

    def forward(self, x: torch.Tensor, context: torch.Tensor | None = None) -> torch.Tensor:
        normed = self.norm(x)
        context = normed if context is None else context
        projected = self.query(normed), self.key(context), self.value(context)
        heads = (y.unflatten(-1, (-1, 64)).transpose(1, 2) for y in projected)
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class _DiffusionBlock(nn.Module):
    """Latent pixels attend to each other and then to a caption, at the sizes of SDXL's UNet."""

    def __init__(self, width: int = 640, caption: int = 2048) -> None:
        super().__init__()
        self.pixels, self.caption = _Attention(width, width), _Attention(width, caption)
        wide = 4 * width
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width)
        )

    def forward(
        self, hidden_states: torch.Tensor, encoder_hidden_states: torch.Tensor
    ) -> tuple[torch.Tensor]:
        x = self.caption(self.pixels(hidden_states), encoder_hidden_states)
        return (x + self.mlp(x),)


def _transformer(kind: str, **settings: Any) -> nn.Module:
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
    return transformers.AutoModel.from_config(config)


def _bert_like(kind: str, layers: int, heads: int, **settings: Any) -> nn.Module:
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads}
    return _transformer(kind, hidden_size=384, intermediate_size=1536, **sizes, **settings)


def _t5() -> nn.Module:
    sizes = {"num_layers": 8, "num_heads": 6, "d_ff": 1024}
    # torch cannot export T5's use of SDPA.
    return _transformer("t5", feed_forward_proj="gated-gelu", attn_implementation="eager", **sizes)


# Whisper's default configuration is that of whisper-tiny.
_ARCHITECTURES: dict[str, tuple[Callable[[], nn.Module], Inputs]] = {
    "minilm": (lambda: _bert_like("bert", 6, 12), _TEXT),
    "dinov2": (
        lambda: _bert_like("dinov2", 12, 6, image_size=224, patch_size=14),
        {"pixel_values": (3, 224, 224)},
    ),
    "whisper-encoder": (lambda: _transformer("whisper").encoder, {"input_features": (80, 3000)}),
    "whisper-decoder": (
        lambda: _transformer("whisper").decoder,
        {"input_ids": ("tokens",), "encoder_hidden_states": ("encoded", 384)},
    ),
    "t5-encoder": (lambda: _t5().encoder, _TEXT),
    "t5-decoder": (
        lambda: _t5().decoder,
        {
            "input_ids": ("tokens",),
            "encoder_hidden_states": ("encoded", 512),
            "encoder_attention_mask": ("encoded",),
        },
    ),
    "diffusion": (
        _DiffusionBlock,
        {"hidden_states": ("tokens", 640), "encoder_hidden_states": ("encoded", 2048)},
    ),
}


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors)))[0]


def export_seeded(architecture: str, path: Path, half: bool, opset: int) -> None:
    build, inputs = _ARCHITECTURES[architecture]
    dtype = torch.float16 if half else torch.float32
    torch.manual_seed(0)
    model = _FirstOutput(build(), [*inputs]).to(dtype).eval()
    samples, dynamic = [], []
    for name, shape in inputs.items():
        axes = ("batch", *shape)
        sizes = [_SAMPLE_SIZES[size] if isinstance(size, str) else size for size in axes]
        samples.append(
            torch.ones(sizes, dtype=torch.int64 if name.endswith(("_ids", "_mask")) else dtype)
        )
        dynamic.append({axis: size for axis, size in enumerate(axes) if isinstance(size, str)})
    # The exporter's notes and warnings concern nobody who only wants timings.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with drafting(path) as draft, contextlib.redirect_stderr(None):
        torch.onnx.export(
            model,
            tuple(samples),
            draft,
            input_names=[*inputs],
            dynamic_shapes=(tuple(dynamic),),
            opset_version=opset,
            external_data=False,
            verbose=False,
        )
