"""Steps of a model with a contiguous cache, one sequence at a time."""

import numpy as np
import onnxruntime as ort

from ortops._errors import OrtopsError
from ortops._generate.block_manager import CacheLayout
from ortops._generate.cache import bind_in_place
from ortops._generate.decoder import Decoder
from ortops._generate.request import Sequence
from ortops._generate.resampler import sampler_inputs
from ortops._generate.runner import Runner
from ortops._generate.tensors import Device, PackedTensors, element_type, fixed_shape, numpy_type
from ortops._model.interface import cache_inputs, present_name, state_inputs

_INPUTS = ["input_ids", "attention_mask", "position_ids", "num_logits_to_keep", "use_cache_branch"]


class DenseRunner(Runner):
    """Updates the cache in place where the model allows it, and else lets it grow.

    To the scheduler, the cache is a single block.
    """

    def __init__(
        self, decoder: Decoder, options: ort.SessionOptions, device: Device, cache_tokens: int
    ) -> None:
        decoder.require_only(_INPUTS)
        self._session = session = decoder.open(options, device)
        super().__init__(decoder, device, max_batch=1)
        self.layout = CacheLayout(min(decoder.context_length or cache_tokens, cache_tokens), 1)
        self._feeds = [(x.name, len(x.shape), numpy_type(x)) for x in session.get_inputs()]
        rows = max(self.layout.capacity, decoder.window) if decoder.in_place else 0
        cache = {
            given.name: device.empty(fixed_shape(given, {0: 1, 2: rows}), element_type(given))
            for given in cache_inputs(session)
        }
        if not cache:
            raise OrtopsError("the model has no past_key_values inputs; export it with its cache")
        states = {
            given.name: device.zeros(fixed_shape(given, {0: 1}), element_type(given))
            for given in state_inputs(session)
        }
        self._in_place = cache if decoder.in_place else {}
        # Each of these is replaced by a step's output.
        self._first_past = self._past = states if decoder.in_place else states | cache

    def _forward(self, batch: list[Sequence]) -> PackedTensors:
        (sequence,) = batch
        start, end = sequence.start, sequence.end
        values = sampler_inputs(batch) | {
            "input_ids": [sequence.token_ids[start:end]],
            "attention_mask": np.ones((1, end)),
            "position_ids": [range(start, end)],
            "num_logits_to_keep": 1,
            "use_cache_branch": start > 0,
        }
        binding = self._session.io_binding()
        for name, rank, dtype in self._feeds:
            if name in values:
                value = np.array(values[name], dtype, ndmin=rank)
                # Text has the same position on each axis of a multimodal model's.
                binding.bind_cpu_input(name, value.repeat(3, 0) if rank == 3 else value)
        for name, tensor in (self._past if start else self._first_past).items():
            binding.bind_ortvalue_input(name, tensor)
            binding.bind_output(present_name(name), *self.device)
        bind_in_place(binding, self._in_place)
        results = self.bind_results(binding, 1)
        self._session.run_with_iobinding(binding)
        self._past = dict(zip(self._past, binding.get_outputs()))
        return results
