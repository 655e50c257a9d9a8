"""What the generator needs of a model: one step, from tokens to the tokens that follow."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import onnxruntime as ort

from ortops._generate.block_manager import CacheLayout
from ortops._generate.decoder import LOGPROBS, NEXT_LOGITS, TOKENS, Decoder
from ortops._generate.request import Sequence
from ortops._generate.resampler import Resampler
from ortops._generate.tensors import Device, PackedTensors

NO_TOKEN = -1  # what SampleTokens gives for logits that are not finite


class Runner(ABC):
    layout: CacheLayout

    def __init__(self, decoder: Decoder, device: Device, max_batch: int) -> None:
        self.max_batch = max_batch
        self.vocabulary = decoder.vocabulary
        self.device = device
        self._logits_type = decoder.logits_type
        self._logits = device.empty([max_batch, self.vocabulary], int(self._logits_type))

    def run(self, batch: list[Sequence]) -> Iterator[tuple[Sequence, int, float]]:
        """Compute each sequence from `start` to `end`. Give each one's next token and logprob."""
        batch = self._order(batch)
        results = self._forward(batch)
        results.download()
        tokens, logprobs = results.host[TOKENS].tolist(), results.host[LOGPROBS].tolist()
        rows = [
            row
            for row, s in enumerate(batch)
            if s.edits_logits and s.end == len(s.token_ids) and tokens[row] != NO_TOKEN
        ]
        if rows:
            redrawn = self._resampler.run([batch[row] for row in rows], rows)
            for row, token, logprob in zip(rows, *redrawn):
                tokens[row], logprobs[row] = token, logprob
        return zip(batch, tokens, logprobs)

    def bind_results(self, binding: ort.IOBinding, rows: int) -> PackedTensors:
        """Bind the outputs of a step with that many rows. The logits stay on the device."""
        logits = (int(self._logits_type), [rows, self.vocabulary], self._logits.data_ptr())
        binding.bind_output(NEXT_LOGITS, *self.device, *logits)
        fields = {TOKENS: (np.int32, (rows,)), LOGPROBS: (np.float32, (rows,))}
        results = PackedTensors(self.device, fields)
        results.bind(binding.bind_output)
        return results

    def _order(self, batch: list[Sequence]) -> list[Sequence]:
        return batch

    @abstractmethod
    def _forward(self, batch: list[Sequence]) -> PackedTensors:
        """Run the model, and return what `bind_results` gave."""

    @cached_property
    def _resampler(self) -> Resampler:
        return Resampler(self.device, self._logits, self._logits_type)
