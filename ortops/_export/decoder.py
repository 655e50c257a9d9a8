"""One step of a transformers language model, as a function of named tensors."""

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]

DEEPSTACK = "deepstack_embeds"
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
#: The inputs that have a column for each cached token too.
WHOLE_SEQUENCE = ("attention_mask", *TOKEN_TYPES)


def token_axis(name: str, tensor: torch.Tensor) -> int:
    """An input's axis of tokens. The batch is the axis before it."""
    return tensor.ndim - 1 if name == "position_ids" else 1


def step_inputs(inputs: Tensors, start: int, end: int) -> Tensors:
    """The inputs of the step that takes the tokens from `start` to `end` of longer sequences."""
    return {
        name: tensor[:, :end].clone()
        if name in WHOLE_SEQUENCE
        else tensor.narrow(token_axis(name, tensor), start, end - start).clone()
        for name, tensor in inputs.items()
    }


class Decoder:
    """The model, and the inputs that its graph takes besides the cache."""

    def __init__(self, model: Any, inputs_embeds: bool = False) -> None:
        self.model, self._inputs_embeds = model, inputs_embeds
        self._config = model.config.get_text_config()
        self._parameters = inspect.signature(model.forward).parameters

    def run(self, inputs: Mapping[str, torch.Tensor], cache: Any) -> torch.Tensor:
        """The logits. Without a cache, this is a fresh pass over whole sequences."""
        arguments: dict[str, Any] = {**inputs, "use_cache": cache is not None}
        # transformers is renaming this argument.
        arguments["cache" if "cache" in self._parameters else "past_key_values"] = cache
        with contextlib.ExitStack() as hooks:
            # transformers takes these features for the image's tokens alone, in a shape that
            # follows the data. Rows of zeros for the text give the same sums.
            if (features := arguments.pop(DEEPSTACK, None)) is not None:
                for index in range(features.shape[2]):
                    add = functools.partial(_add_to_output, features[:, :, index])
                    layer = self.model.get_decoder().layers[index]
                    hooks.enter_context(layer.register_forward_hook(add))
            return self.model(**arguments).logits

    def sample(self, batch: int, length: int, first_position: int = 0) -> Tensors:
        """Seeded inputs for whole sequences, of which row n has n tokens of padding on the left."""
        embedding = self.model.get_input_embeddings()
        random = torch.Generator().manual_seed(0)
        ids = torch.randint(embedding.num_embeddings, (batch, length), generator=random)
        mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
        positions = (mask.cumsum(1) - 1).clamp(min=0) + first_position
        inputs = {"attention_mask": mask, "position_ids": positions}
        if not self._inputs_embeds:
            return {"input_ids": ids, **inputs}
        embeds = embedding(ids)
        return {"inputs_embeds": embeds, **inputs} | self._image_inputs(ids, embeds, positions)

    def _image_inputs(
        self, ids: torch.Tensor, embeds: torch.Tensor, positions: torch.Tensor
    ) -> Tensors:
        """What else the model needs to know of an image, for one that fills tokens 4 to 7."""
        inputs = {}
        is_image = (torch.arange(ids.shape[1]) // 4 == 1).expand_as(ids)
        rope = getattr(self._config, "rope_parameters", None) or {}
        if "mrope_section" in rope or any(
            hasattr(module, "mrope_section") for module in self.model.modules()
        ):
            inputs["position_ids"] = torch.stack([positions + n * is_image for n in range(3)])
        if self._config is not self.model.config:
            inputs |= {name: is_image.long() for name in TOKEN_TYPES if name in self._parameters}
        if width := getattr(self._config, "hidden_size_per_layer_input", None):
            small = ids % self._config.vocab_size_per_layer_input
            table = self.model.get_decoder().embed_tokens_per_layer
            inputs["per_layer_inputs"] = table(small).unflatten(-1, (-1, width))
        vision = getattr(self.model.config, "vision_config", None)
        if depth := len(getattr(vision, "deepstack_visual_indexes", None) or ()):
            features = [embeds.roll(n + 1, -1) * is_image[..., None] for n in range(depth)]
            inputs[DEEPSTACK] = torch.stack(features[: self._config.num_hidden_layers], 2)
        return inputs


def _add_to_output(addend: torch.Tensor, _layer: Any, _inputs: Any, output: Any) -> torch.Tensor:
    return output + addend
