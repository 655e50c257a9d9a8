"""Steps of a paged model. On CUDA, decode steps replay from one graph for each batch size."""

import math
import warnings
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from ortops._errors import OrtopsError
from ortops._generate.cache import PagedCache, session_device
from ortops._generate.runner import (
    BEST_TOKENS,
    LAST_ROWS,
    NEXT_LOGITS,
    Chunk,
    Prediction,
    check_inputs,
    open_model,
)

_NO_GRAPH = -1
_ALIGNMENT = 256


class _Step:
    """Buffers at fixed addresses for steps of one shape.

    The inputs are views into one buffer, so that a step costs a single copy to the device.
    """

    def __init__(
        self, runner: "PagedRunner", batch: int, tokens: int, blocks: int, graph_id: int
    ) -> None:
        self._session = session = runner.session
        self._device = session_device(session)
        fields: dict[str, tuple[type, tuple[int, ...]]] = {
            "input_ids": (np.int64, (tokens,)),
            "position_ids": (np.int64, (3, tokens)),
            "cumulative_sequence_lengths": (np.int32, (batch + 1,)),
            "past_sequence_lengths": (np.int32, (batch,)),
            "block_table": (np.int32, (batch, blocks)),
            LAST_ROWS: (np.int32, (batch,)),
        }
        check_inputs(session, [*fields, "attention_metadata"])
        self._wanted = {given.name for given in session.get_inputs()}
        self._offsets, end = {}, 0
        for name, (_, shape) in fields.items():
            self._offsets[name] = end
            end += -(-8 * math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        self._staging = np.zeros(end, np.uint8)
        self._inputs: dict[str, NDArray[np.integer]] = {
            name: np.ndarray(shape, dtype, self._staging.data, self._offsets[name])
            for name, (dtype, shape) in fields.items()
        }
        self._packed = self._allocate([end], np.uint8)
        self._best = self._allocate([batch], np.int64)
        self._logits = self._allocate([batch, runner.vocabulary], np.float32)
        # Upper bounds on a sequence's new and total tokens, true of every step of this shape.
        self._bounds = np.array([tokens - batch + 1, blocks * runner.cache.block_size, 0], np.int32)

        self._binding = session.io_binding()
        runner.cache.bind(self._binding)
        self._binding.bind_ortvalue_output(BEST_TOKENS, self._best)
        self._binding.bind_ortvalue_output(NEXT_LOGITS, self._logits)
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(graph_id))
        self._replays = graph_id != _NO_GRAPH
        self._inputs_bound = False

    def run(
        self, chunks: Sequence[Chunk], table: NDArray[np.int32], with_logits: bool
    ) -> Prediction:
        self._fill(chunks, table)
        self._packed.update_inplace(self._staging)
        # Binding copies an input that a node on another device reads. A captured graph has no
        # such node; any other session must bind again.
        if not (self._replays and self._inputs_bound):
            self._bind_inputs()
        self._session.run_with_iobinding(self._binding, self._options)
        logits = self._logits.numpy()[: len(chunks)].copy() if with_logits else None
        return Prediction(self._best.numpy()[: len(chunks)].copy(), logits)

    def _fill(self, chunks: Sequence[Chunk], table: NDArray[np.int32]) -> None:
        """A row beyond the chunks gets one token and no blocks, so it reads and writes nothing."""
        inputs = self._inputs
        spare = len(inputs["block_table"]) - len(chunks)
        counts = np.array([len(chunk.tokens) for chunk in chunks] + [1] * spare)
        cached = np.array([chunk.cached for chunk in chunks] + [0] * spare)
        ends = counts.cumsum()
        inputs["input_ids"][:] = [token for chunk in chunks for token in chunk.tokens] + [0] * spare
        inputs["cumulative_sequence_lengths"][1:] = ends
        inputs["past_sequence_lengths"][:] = cached
        inputs[LAST_ROWS][:] = ends - 1
        if "position_ids" in self._wanted:  # text has the same position on every axis
            inputs["position_ids"][:] = np.arange(ends[-1]) + (cached + counts - ends).repeat(
                counts
            )
        inputs["block_table"].fill(-1)
        inputs["block_table"][: table.shape[0], : table.shape[1]] = table

    def _bind_inputs(self) -> None:
        for name, view in self._inputs.items():
            if name in self._wanted:
                address = self._packed.data_ptr() + self._offsets[name]
                self._binding.bind_input(name, *self._device, view.dtype.type, view.shape, address)
        if "attention_metadata" in self._wanted:
            self._binding.bind_cpu_input("attention_metadata", self._bounds)
        self._inputs_bound = True

    def _allocate(self, shape: list[int], dtype: type) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype, *self._device)


def _open_with_graphs(
    model: onnx.ModelProto, folder: Path, device: str
) -> tuple[ort.InferenceSession, bool]:
    """A session, and whether its decode steps are to be replayed."""
    if device == "cuda":
        try:
            return open_model(model, folder, device, cuda_graph=True), True
        except OrtopsError as error:
            if "graph capture" not in str(error):
                raise
            warnings.warn(
                "decoding without CUDA graphs: ONNX Runtime cannot capture this model", stacklevel=4
            )
    return open_model(model, folder, device), False


class PagedRunner:
    def __init__(
        self,
        model: onnx.ModelProto,
        folder: Path,
        device: str,
        *,
        vocabulary: int,
        max_batch: int,
        cache_tokens: int,
        context: int | None,
    ) -> None:
        self.session, self.replays = _open_with_graphs(model, folder, device)
        self.cache = PagedCache(self.session, cache_tokens)
        self.vocabulary = vocabulary
        self.max_batch = max_batch
        self.capacity = self.cache.total_blocks * self.cache.block_size
        self._widest_table = -(
            -min(context or self.capacity, self.capacity) // self.cache.block_size
        )
        self._decode_steps: dict[int, _Step] = {}

    def reserve(self, sequence: Hashable, tokens: int) -> bool:
        return self.cache.reserve(sequence, tokens)

    def release(self, sequence: Hashable) -> None:
        self.cache.release(sequence)

    def run(self, chunks: Sequence[Chunk], with_logits: bool) -> Prediction:
        table = self.cache.block_table([chunk.sequence for chunk in chunks])
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        if self.replays and tokens == len(chunks):
            batch = min(1 << (tokens - 1).bit_length(), self.max_batch)
            if batch not in self._decode_steps:
                self._decode_steps[batch] = _Step(self, batch, batch, self._widest_table, batch)
            step = self._decode_steps[batch]
        else:
            step = _Step(self, len(chunks), tokens, table.shape[1], _NO_GRAPH)
        return step.run(chunks, table, with_logits)
