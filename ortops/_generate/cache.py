"""The cache tensors of a paged model, and `PagedCache`, which offers them to users' own loops."""

from array import array
from collections.abc import Hashable, Sequence

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from ortops._errors import OrtopsError, require_whole
from ortops._generate.block_manager import NO_BLOCK, BlockManager, BlockTable, CacheLayout
from ortops._generate.state_slots import StateSlots
from ortops._generate.tensors import Device, element_type, fixed_shape
from ortops._model.interface import (
    WINDOW,
    WINDOWED_BLOCKS,
    cache_inputs,
    present_name,
    state_inputs,
)

MAX_BATCH = 32
MAX_STEP_TOKENS = 1024
_BLOCK_SIZE = 16
_WINDOWED_SHARE = 16  # by default, the windowed pool holds this many times fewer tokens


def plan_cache(
    session: ort.InferenceSession, tokens: int, windowed_tokens: int | None, step_tokens: int
) -> CacheLayout:
    """The pools for a paged model. The windowed one always holds a window and a step."""
    inputs = cache_inputs(session)
    if not inputs or all(given.name != "block_table" for given in session.get_inputs()):
        raise OrtopsError("this is not a paged model; convert it with `ortops fuse --paged`")
    blocks, block_size = inputs[0].shape[:2]
    block_size = block_size if isinstance(block_size, int) else _BLOCK_SIZE
    layout = CacheLayout(
        block_size, blocks if isinstance(blocks, int) else -(-tokens // block_size)
    )
    windowed = [given.shape[0] == WINDOWED_BLOCKS for given in inputs]
    if not any(windowed):
        return layout
    window = int(session.get_modelmeta().custom_metadata_map.get(WINDOW, 0))
    if not window:
        raise OrtopsError(f"the model has a windowed cache, but no metadata entry {WINDOW}")
    wanted = windowed_tokens or (tokens if all(windowed) else tokens // _WINDOWED_SHARE)
    least = layout.blocks_for(window + step_tokens) + 1  # neither end need be a block's
    windowed_blocks = min(max(layout.blocks_for(wanted), least), layout.blocks)
    return CacheLayout(block_size, layout.blocks, windowed_blocks, window)


def allocate_cache(session: ort.InferenceSession, layout: CacheLayout) -> dict[str, ort.OrtValue]:
    device, tensors = Device.of(session), {}
    for given in cache_inputs(session):
        blocks = layout.windowed_blocks if given.shape[0] == WINDOWED_BLOCKS else layout.blocks
        shape = fixed_shape(given, {0: blocks, 1: layout.block_size})
        tensors[given.name] = device.empty(shape, element_type(given))
    return tensors


def bind_in_place(binding: ort.IOBinding, tensors: dict[str, ort.OrtValue]) -> None:
    for name, tensor in tensors.items():
        binding.bind_ortvalue_input(name, tensor)
        binding.bind_ortvalue_output(present_name(name), tensor)


def fill_table(table: NDArray[np.int32], rows: Sequence["array[int]"]) -> NDArray[np.int32]:
    table.fill(NO_BLOCK)
    entries, width = table.ravel().data, table.shape[1]  # NumPy's own slicing is far slower
    for index, blocks in enumerate(rows):
        entries[index * width : index * width + len(blocks)] = blocks
    return table


class PagedCache:
    """The cache tensors of a paged model, on its session's device, and a pool of their blocks.

    A sequence is named by any hashable key.

    Args:
        session: the model's.
        tokens: the cache's size. It is rounded up to whole blocks, which hold 16 tokens unless
            the model says otherwise.
        windowed_tokens: the size of the sliding-window layers' pool, if they have one. It is at
            least the window and 1024 tokens more, and by default a sixteenth of `tokens`.
        max_sequences: how many sequences of a hybrid model have a slot for their states.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        tokens: int,
        *,
        windowed_tokens: int | None = None,
        max_sequences: int = MAX_BATCH,
    ) -> None:
        require_whole(
            1, tokens=tokens, windowed_tokens=windowed_tokens, max_sequences=max_sequences
        )
        layout = plan_cache(session, tokens, windowed_tokens, MAX_STEP_TOKENS)
        self.block_size: int = layout.block_size
        self.total_blocks: int = layout.blocks
        self._tensors = allocate_cache(session, layout)
        self._states = StateSlots(session, max_sequences) if state_inputs(session) else None
        self._blocks = BlockManager(layout)
        self._tables: dict[Hashable, BlockTable] = {}

    @property
    def free_blocks(self) -> int:
        return self._blocks.pool.free

    @property
    def nbytes(self) -> int:
        """The memory that the cache takes."""
        states = self._states.nbytes if self._states else 0
        return states + sum(tensor.tensor_size_in_bytes() for tensor in self._tensors.values())

    def reserve(self, sequence: Hashable, tokens: int, *, past: int = 0) -> bool:
        """Give the sequence room for that many tokens in all. If there is none, it gets nothing.

        `past` is how many it has computed. Windowed blocks behind those go back to their pool.
        """
        if (
            self._states
            and sequence not in self._tables
            and len(self._tables) == self._states.slots
        ):
            return False
        table = self._tables.get(sequence) or BlockTable()
        if not self._blocks.reserve(table, tokens, past, tokens):
            return False
        self._tables[sequence] = table
        return True

    def release(self, sequence: Hashable) -> None:
        """Take back the sequence's blocks and its slot, if it has any."""
        self._blocks.release(self._tables.pop(sequence, BlockTable()))
        if self._states:
            self._states.release(sequence)

    def block_table(self, sequences: Sequence[Hashable]) -> NDArray[np.int32]:
        """The model's `block_table` input for these sequences; short rows end in -1."""
        return _new_table([self._tables[sequence].blocks for sequence in sequences])

    def windowed_block_table(self, sequences: Sequence[Hashable]) -> NDArray[np.int32]:
        """The model's `block_table_windowed` input, with -1 behind the window too."""
        return _new_table([self._tables[sequence].windowed for sequence in sequences])

    def bind(self, binding: ort.IOBinding, sequences: Sequence[Hashable] = ()) -> None:
        """Bind each cache tensor as both past and present, so that steps update it in place.

        For a hybrid model, call this before each step, with the step's sequences in their order.
        """
        bind_in_place(binding, self._tensors)
        if self._states:
            if not sequences or not all(sequence in self._tables for sequence in sequences):
                raise OrtopsError("this model has states: give bind the step's reserved sequences")
            self._states.arrange(sequences)
            self._states.bind(binding, len(sequences))


def _new_table(rows: Sequence["array[int]"]) -> NDArray[np.int32]:
    return fill_table(np.empty((len(rows), max(map(len, rows), default=0)), np.int32), rows)
