"""The models that are timed before and after fusion, and the shapes of their inputs."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    name: str
    file: str  # in the models' folder, as Optimum names it
    shapes: Mapping[str, tuple[int, ...]]  # of the inputs that match a pattern, after the batch
    batches: tuple[int, int]  # on the CPU and on a GPU; 0 leaves the row out
    seeded: str = ""  # the architecture that stands in when the file is missing
    opset: int = 18  # of the stand-in

    def batch(self, device: str) -> int:
        return self.batches[device == "cuda"]


def _text(tokens: int) -> dict[str, tuple[int, ...]]:
    return {"*_ids": (tokens,), "attention_mask": (tokens,)}


def _decoder(new: int, cached: int, encoded: int, width: int) -> dict[str, tuple[int, ...]]:
    """Whisper-tiny and Flan-T5-small both have 6 heads of 64."""
    return {
        "input_ids": (new,),
        "encoder_hidden_states": (encoded, width),
        "encoder_attention_mask": (encoded,),
        "past_key_values.*.decoder.*": (6, cached, 64),
        "past_key_values.*.encoder.*": (6, encoded, 64),
    }


_AUDIO = {"input_features": (80, 3000)}
_IMAGE = {"pixel_values": (3, 224, 224)}
_LATENTS = {"hidden_states": (4096, 640), "encoder_hidden_states": (77, 2048)}

MODELS = (
    Model("minilm-16", "minilm/model.onnx", _text(16), (1, 0), "minilm"),
    Model("minilm-128", "minilm/model.onnx", _text(128), (8, 256), "minilm"),
    Model("minilm-128-opset23", "minilm/opset23.onnx", _text(128), (0, 256), "minilm", opset=23),
    Model("whisper-encoder", "whisper/encoder_model.onnx", _AUDIO, (1, 16), "whisper-encoder"),
    Model(
        "whisper-decoder-32",
        "whisper/decoder_model.onnx",
        _decoder(32, 0, 1500, 384),
        (1, 32),
        "whisper-decoder",
    ),
    Model(
        "whisper-step", "whisper/decoder_with_past_model.onnx", _decoder(1, 32, 1500, 384), (1, 32)
    ),
    Model("t5-encoder-256", "t5/encoder_model.onnx", _text(256), (2, 64), "t5-encoder"),
    Model(
        "t5-decoder-32", "t5/decoder_model.onnx", _decoder(32, 0, 256, 512), (2, 128), "t5-decoder"
    ),
    Model("t5-step", "t5/decoder_with_past_model.onnx", _decoder(1, 32, 256, 512), (2, 128)),
    Model("dinov2-224", "dinov2/model.onnx", _IMAGE, (1, 64), "dinov2"),
    Model("diffusion-4k", "diffusion/model.onnx", _LATENTS, (0, 2), "diffusion"),
    Model(
        "diffusion-4k-opset23", "diffusion/opset23.onnx", _LATENTS, (0, 2), "diffusion", opset=23
    ),
)
