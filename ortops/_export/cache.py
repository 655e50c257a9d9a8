"""transformers' cache, as a flat set of named tensors that a graph can take and return."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from ortops._errors import OrtopsError

STATEFUL_LAYERS = frozenset({"conv", "linear_attention"})
_GROWING = ("key", "value")


def layer_types(model: Any) -> list[str]:
    return list(getattr(model.config.get_text_config(), "layer_types", None) or ())


def grows(name: str) -> bool:
    """Whether a cache tensor gains a row with each token, as keys and values do."""
    return name.endswith(_GROWING)


def past_name(name: str) -> str:
    """The graph input for a tensor such as `3.key` or `0.conv`, as onnxruntime-genai names it."""
    return f"past_key_values.{name}" if grows(name) else f"past.{name}"


class FlatCache(DynamicCache):
    """Keeps every key. Given a config, the cache would crop windowed layers in Python, and a graph
    would keep whichever branch the sample took.
    """

    def __init__(self, model: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        if STATEFUL_LAYERS.intersection(kinds := layer_types(model)):
            self.layers += [
                LinearAttentionLayer() if kind in STATEFUL_LAYERS else DynamicLayer()
                for kind in kinds
            ]
        self.write(tensors)

    def read(self) -> dict[str, torch.Tensor]:
        return {
            f"{index}.{part}": tensor
            for index, layer in enumerate(self.layers)
            if isinstance(layer, DynamicLayer) and layer.is_initialized
            for part, tensor in zip(_GROWING, (layer.keys, layer.values))
        }

    def write(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name in filter(grows, tensors):
            index, part = name.split(".")
            self.layers += [DynamicLayer() for _ in range(len(self.layers), int(index) + 1)]
            layer, tensor = self.layers[int(index)], tensors[name]
            layer.dtype, layer.device, layer.is_initialized = tensor.dtype, tensor.device, True
            setattr(layer, f"{part}s", tensor)


class TracedCache(FlatCache):
    """Also holds the states of convolutions and recurrences, which ORT's operators update."""

    def __init__(self, model: Any) -> None:
        self.states: dict[str, torch.Tensor] = {}
        self.layer_index = 0  # of the layer that is running
        super().__init__(model, {})

    def read(self) -> dict[str, torch.Tensor]:
        tensors = super().read() | self.states
        return dict(sorted(tensors.items(), key=lambda item: int(item[0].split(".")[0])))

    def write(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().write(tensors)
        self.states.update({name: state for name, state in tensors.items() if not grows(name)})

    def update_conv_state(
        self, new: torch.Tensor, layer_idx: int, state_idx: int = 0, **_: Any
    ) -> torch.Tensor:
        """transformers would prepend the state here. The operator takes it as an input instead."""
        if state_idx:
            raise OrtopsError("it keeps several convolution states in one layer")
        self.layer_index = layer_idx
        return new

    def update_recurrent_state(self, state: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return state
