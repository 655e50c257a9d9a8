"""Steps of a paged model. On CUDA, decode steps replay from captured graphs."""

import itertools
import warnings
from bisect import bisect_left

import numpy as np
import onnxruntime as ort

from ortops._errors import OrtopsError, one_line
from ortops._generate.cache import allocate_cache, bind_in_place, fill_table, plan_cache
from ortops._generate.decoder import Decoder
from ortops._generate.request import Sequence
from ortops._generate.resampler import sampler_inputs
from ortops._generate.runner import Runner
from ortops._generate.sampling import SAMPLER_INPUTS
from ortops._generate.state_slots import StateSlots
from ortops._generate.tensors import Device, PackedTensors
from ortops._model.interface import LAST_ROWS, WINDOWED_TABLE

_INPUTS = [
    "input_ids",
    "position_ids",
    "cumulative_sequence_lengths",
    "past_sequence_lengths",
    "block_table",
    WINDOWED_TABLE,
    LAST_ROWS,
    "attention_metadata",
]
_NO_GRAPH = -1
_SHORTEST_CONTEXT = 1024


class PagedRunner(Runner):
    def __init__(
        self,
        decoder: Decoder,
        options: ort.SessionOptions,
        device: Device,
        *,
        max_batch: int,
        cache_tokens: int,
        windowed_tokens: int | None,
        step_tokens: int,
    ) -> None:
        decoder.require_only(_INPUTS)
        self.session, captures = _open(decoder, options, device)
        super().__init__(decoder, device, max_batch if decoder.can_batch else 1)
        self.layout = plan_cache(self.session, cache_tokens, windowed_tokens, step_tokens)
        self.cache = allocate_cache(self.session, self.layout)
        self.states = StateSlots(self.session, self.max_batch) if decoder.has_states else None
        self.input_ranks = {given.name: len(given.shape) for given in self.session.get_inputs()}
        # Kernels are planned for a graph's bound on the length, so it should not be far too large.
        longest = min(decoder.context_length or self.layout.capacity, self.layout.capacity)
        self._contexts = _buckets(_SHORTEST_CONTEXT, longest, factor=4)
        self._batches = _buckets(1, self.max_batch, factor=2)
        self._graphs: dict[tuple[int, int], _Step] = {}
        if captures:
            self.capture_graphs()

    def capture_graphs(self) -> None:
        """Capture with padding rows alone: ORT runs a graph's nodes several times to capture it."""
        for graph_id, (rows, context) in enumerate(
            itertools.product(self._batches, self._contexts)
        ):
            step = _Step(self, rows, tokens=rows, longest=(1, context), graph_id=graph_id + 1)
            try:
                step.run([])
            except Exception as error:  # ORT's exceptions share no narrower base
                self._graphs.clear()
                return _warn_of_no_graphs(error)
            self._graphs[rows, context] = step

    def _order(self, batch: list[Sequence]) -> list[Sequence]:
        if not self.states:
            return batch
        self.states.retain(sequence for sequence in batch if sequence.start)
        batch = self.states.cheapest_order(batch)
        self.states.arrange(batch)
        return batch

    def _forward(self, batch: list[Sequence]) -> PackedTensors:
        counts = [sequence.end - sequence.start for sequence in batch]
        length = max([len(sequence.token_ids) for sequence in batch])
        if self._graphs and max(counts) == 1:
            rows = self._batches[bisect_left(self._batches, len(batch))]
            step = self._graphs[rows, self._contexts[bisect_left(self._contexts, length)]]
        else:
            step = _Step(self, len(batch), sum(counts), (max(counts), length), _NO_GRAPH)
        return step.run(batch)


class _Step:
    """Tensors at fixed addresses, for steps of one shape.

    `longest` bounds a sequence's new tokens and its length. A row beyond the batch is padding,
    with one token and no blocks.
    """

    def __init__(
        self, runner: PagedRunner, rows: int, tokens: int, longest: tuple[int, int], graph_id: int
    ) -> None:
        self._session, self._rows, wanted = runner.session, rows, runner.input_ranks
        table = (np.int32, (rows, runner.layout.blocks_for(longest[1])))
        fields: dict[str, tuple[type, tuple[int, ...]]] = {
            "input_ids": (np.int64, (tokens,)),
            "position_ids": (
                np.int64,
                (3, tokens) if wanted.get("position_ids") == 2 else (tokens,),
            ),
            "cumulative_sequence_lengths": (np.int32, (rows + 1,)),
            "past_sequence_lengths": (np.int32, (rows,)),
            "block_table": table,
            WINDOWED_TABLE: table,
            LAST_ROWS: (np.int32, (rows,)),
            **{name: (dtype, (rows,)) for name, dtype in SAMPLER_INPUTS.items()},
        }
        self._inputs = PackedTensors(
            runner.device, {n: f for n, f in fields.items() if n in wanted}
        )
        self._inputs.host["cumulative_sequence_lengths"][:] = range(rows + 1)  # as in decoding
        self._inputs_bound = False
        self._binding = self._session.io_binding()
        bind_in_place(self._binding, runner.cache)
        if runner.states:
            runner.states.bind(self._binding, rows)
        if "attention_metadata" in wanted:
            self._bounds = np.array([*longest, 0], np.int32)
            self._binding.bind_cpu_input("attention_metadata", self._bounds)
        self._results = runner.bind_results(self._binding, rows)
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(graph_id))

    def run(self, batch: list[Sequence]) -> PackedTensors:
        self._fill(batch)
        self._inputs.upload()
        # Binding copies an input that a node on another device reads, so it follows the upload.
        # Only a captured graph runs again, and it has no such node.
        if not self._inputs_bound:
            self._inputs.bind(self._binding.bind_input)
            self._inputs_bound = True
        self._session.run_with_iobinding(self._binding, self._options)
        return self._results

    def _fill(self, batch: list[Sequence]) -> None:
        inputs, padding = self._inputs.host, [0] * (self._rows - len(batch))
        token_ids = inputs["input_ids"]
        cumulative, past = inputs["cumulative_sequence_lengths"], inputs["past_sequence_lengths"]
        if len(token_ids) == self._rows:
            token_ids[:] = [sequence.token_ids[sequence.start] for sequence in batch] + padding
        else:
            chunks = [sequence.token_ids[sequence.start : sequence.end] for sequence in batch]
            token_ids[:] = np.frombuffer(b"".join(chunks), np.int32)
            cumulative[1:] = np.cumsum([len(chunk) for chunk in chunks])
        past[:] = [sequence.start for sequence in batch] + padding
        fill_table(inputs["block_table"], [sequence.table.blocks for sequence in batch])
        for name, values in sampler_inputs(batch).items():
            inputs[name][: len(values)] = values
        if WINDOWED_TABLE in inputs:
            fill_table(inputs[WINDOWED_TABLE], [sequence.table.windowed for sequence in batch])
        if LAST_ROWS in inputs:
            inputs[LAST_ROWS][:] = cumulative[1:] - 1
        if "position_ids" in inputs:  # text has the same position on every axis
            shifts = (past - cumulative[:-1]).repeat(np.diff(cumulative))
            inputs["position_ids"][:] = np.arange(len(token_ids)) + shifts


def _open(
    decoder: Decoder, options: ort.SessionOptions, device: Device
) -> tuple[ort.InferenceSession, bool]:
    """A session, and whether it can capture graphs."""
    if device.kind == "cuda":
        try:
            return decoder.open(options, device, cuda_graph=True), True
        except OrtopsError as error:
            if "graph capture" not in str(error):
                raise
            _warn_of_no_graphs(error.__cause__ or error)
    return decoder.open(options, device), False


def _warn_of_no_graphs(cause: BaseException) -> None:
    warnings.warn(f"decoding without CUDA graphs: {one_line(cause)}", stacklevel=5)


def _buckets(first: int, last: int, factor: int) -> list[int]:
    return [first, *_buckets(first * factor, last, factor)] if first < last else [last]
