"""The KV cache of a paged model: its tensors, and which sequence owns which block."""

from collections.abc import Hashable, Sequence

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from ortops._errors import OrtopsError, one_line
from ortops._runtime.device import CUDA_PROVIDER


def cache_inputs(session: ort.InferenceSession) -> list[ort.NodeArg]:
    return [given for given in session.get_inputs() if given.name.startswith("past_key_values.")]


def present_name(past_name: str) -> str:
    return past_name.replace("past_key_values", "present", 1)


def session_device(session: ort.InferenceSession) -> tuple[str, int]:
    if session.get_providers()[0] != CUDA_PROVIDER:
        return "cpu", 0
    return "cuda", int(session.get_provider_options()[CUDA_PROVIDER]["device_id"])


def allocate_cache(session: ort.InferenceSession, sizes: dict[int, int]) -> dict[str, ort.OrtValue]:
    """Uninitialised tensors for every cache input, with `sizes` in place of those axes."""
    device = session_device(session)
    tensors = {}
    for given in cache_inputs(session):
        shape = [sizes.get(axis, size) for axis, size in enumerate(given.shape)]
        if not all(isinstance(size, int) for size in shape):
            raise OrtopsError(f"cannot allocate {given.name}: its shape {given.shape} is open")
        element = onnx.TensorProto.DataType.Value(given.type[len("tensor(") : -1].upper())
        try:
            tensors[given.name] = ort.OrtValue.ortvalue_from_shape_and_type(shape, element, *device)
        except Exception as error:  # ORT's exceptions share no narrower base
            raise OrtopsError(
                f"no memory for the cache at {given.name} {shape}; ask for a smaller one "
                f"({one_line(error, 160)})"
            ) from error
    return tensors


def bind_in_place(binding: ort.IOBinding, tensors: dict[str, ort.OrtValue]) -> None:
    for name, tensor in tensors.items():
        binding.bind_ortvalue_input(name, tensor)
        binding.bind_ortvalue_output(present_name(name), tensor)


class PagedCache:
    """The cache tensors of a paged model, on its session's device, and a pool of their blocks.

    A sequence is named by any hashable key. `tokens` is rounded up to whole blocks, which hold 16
    tokens unless the model says otherwise.
    """

    def __init__(self, session: ort.InferenceSession, tokens: int) -> None:
        inputs = cache_inputs(session)
        if not inputs or all(given.name != "block_table" for given in session.get_inputs()):
            raise OrtopsError("this is not a paged model; convert it with `ortops fuse --paged`")
        if tokens < 1:
            raise OrtopsError(f"the cache must hold at least one token, not {tokens}")
        blocks, block_size = inputs[0].shape[:2]
        self.block_size: int = block_size if isinstance(block_size, int) else 16
        self.total_blocks: int = blocks if isinstance(blocks, int) else self._blocks_for(tokens)
        self._tensors = allocate_cache(session, {0: self.total_blocks, 1: self.block_size})
        self._free = list(reversed(range(self.total_blocks)))
        self._owned: dict[Hashable, list[int]] = {}

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def reserve(self, sequence: Hashable, tokens: int) -> bool:
        """Give the sequence room for that many tokens in all. If there is none, change nothing."""
        owned = self._owned.get(sequence, [])
        missing = self._blocks_for(tokens) - len(owned)
        if missing > len(self._free):
            return False
        owned.extend(self._free.pop() for _ in range(missing))
        self._owned[sequence] = owned
        return True

    def release(self, sequence: Hashable) -> None:
        """Take back the sequence's blocks, if it has any."""
        self._free.extend(reversed(self._owned.pop(sequence, [])))

    def block_table(self, sequences: Sequence[Hashable]) -> NDArray[np.int32]:
        """The model's `block_table` input for these sequences; short rows end in -1."""
        rows = [self._owned[sequence] for sequence in sequences]
        table = np.full((len(rows), max(map(len, rows), default=0)), -1, np.int32)
        for row, blocks in zip(table, rows):
            row[: len(blocks)] = blocks
        return table

    def bind(self, binding: ort.IOBinding) -> None:
        """Bind each cache tensor as both past and present, so that steps update it in place."""
        bind_in_place(binding, self._tensors)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
