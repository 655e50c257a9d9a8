"""Steps of a model with a contiguous cache, one sequence at a time."""

from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
import onnx

from ortops._errors import OrtopsError
from ortops._generate.cache import allocate_cache, bind_in_place, present_name
from ortops._generate.runner import (
    BEST_TOKENS,
    NEXT_LOGITS,
    Chunk,
    Prediction,
    check_inputs,
    metadata,
    open_model,
)


class DenseRunner:
    """Updates the cache in place where the fuser has allowed it, and else lets it grow."""

    max_batch = 1

    def __init__(self, model: onnx.ModelProto, folder: Path, device: str, capacity: int) -> None:
        self.capacity = capacity
        self._device = device
        self._session = open_model(model, folder, device)
        check_inputs(self._session, ["input_ids", "attention_mask", "position_ids"])
        self._in_place = metadata(model, "ortops.in_place") == "1"
        rows = capacity if self._in_place else 0
        self._initial = self._cache = allocate_cache(self._session, {0: 1, 2: rows})
        if not self._cache:
            raise OrtopsError("the model has no past_key_values inputs; export it with its cache")

    def reserve(self, sequence: Hashable, tokens: int) -> bool:
        return tokens <= self.capacity

    def release(self, sequence: Hashable) -> None:
        """Nothing to do: the next sequence starts again from the first row."""

    def run(self, chunks: Sequence[Chunk], with_logits: bool) -> Prediction:
        ((_, cached, tokens),) = chunks
        total = cached + len(tokens)
        feed = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, total)),
            "position_ids": np.arange(cached, total)[None],
        }
        binding = self._session.io_binding()
        for given in self._session.get_inputs():
            if given.name in feed:
                value = feed[given.name]
                if len(given.shape) == 3:  # text has the same position on every axis
                    value = np.stack([value] * 3)
                dtype = np.int32 if given.type == "tensor(int32)" else np.int64
                binding.bind_cpu_input(given.name, value.astype(dtype))
        binding.bind_output(BEST_TOKENS)
        binding.bind_output(NEXT_LOGITS, "cpu" if with_logits else self._device)
        if self._in_place:
            bind_in_place(binding, self._cache)
        else:
            for name, tensor in (self._cache if cached else self._initial).items():
                binding.bind_ortvalue_input(name, tensor)
                binding.bind_output(present_name(name), self._device)
        self._session.run_with_iobinding(binding)
        best, logits, *presents = binding.get_outputs()
        if not self._in_place:
            self._cache = dict(zip(self._cache, presents))
        return Prediction(best.numpy().copy(), logits.numpy().copy() if with_logits else None)
