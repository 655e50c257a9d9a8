"""The convolution and recurrent states of a hybrid model's sequences."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import onnx
import onnxruntime as ort

from ortops._generate.tensors import Device, element_type, fixed_shape, numpy_type
from ortops._model.interface import present_name, state_inputs

Key = TypeVar("Key", bound=Hashable)

# The pools are declared as 32-bit words, so that one kind of graph moves states of any type.
_MOVE = """
    states_{n} = Gather(pool_{n}, sources)
    shape_{n} = Shape(states_{n})
    targets_{n} = Expand(targets, shape_{n})
    moved_{n} = ScatterElements(pool_{n}, targets_{n}, states_{n})
"""


class StateSlots:
    """A slot for each sequence's states.

    The model reads and writes row b of each state for sequence b of the step. So the first slots
    are bound in place, and states move between slots only when the step's sequences change.
    """

    def __init__(self, session: ort.InferenceSession, slots: int) -> None:
        self.slots = slots
        self._device = Device.of(session)
        self._inputs = state_inputs(session)
        self._slot_of: dict[Hashable, int] = {}
        self._pools = []
        for given in self._inputs:
            words = math.prod(fixed_shape(given, {0: 1})) * numpy_type(given).itemsize // 4
            # The row after the slots stays zero.
            self._pools.append(self._device.zeros([slots + 1, words], onnx.TensorProto.FLOAT))
        self._open_mover()

    @property
    def nbytes(self) -> int:
        return sum(pool.tensor_size_in_bytes() for pool in self._pools)

    def release(self, sequence: Hashable) -> None:
        self._slot_of.pop(sequence, None)

    def retain(self, sequences: Iterable[Hashable]) -> None:
        """Release every other sequence."""
        self._slot_of = {sequence: self._slot_of[sequence] for sequence in sequences}

    def cheapest_order(self, sequences: Sequence[Key]) -> list[Key]:
        """These sequences, in the order that leaves most of them in their slots."""
        count = len(sequences)
        staying = {self._slot_of.get(sequence, count): sequence for sequence in sequences}
        moving = (s for s in sequences if self._slot_of.get(s, count) >= count)
        return [staying[slot] if slot in staying else next(moving) for slot in range(count)]

    def arrange(self, sequences: Sequence[Hashable]) -> None:
        """Put these sequences' states in the first slots. A new sequence starts from zeros."""
        wanted = {sequence: slot for slot, sequence in enumerate(sequences)}
        others = {slot: other for other, slot in self._slot_of.items() if other not in wanted}
        displaced = [other for slot, other in others.items() if slot < len(wanted)]
        wanted.update(
            zip(displaced, (s for s in range(len(wanted), self.slots) if s not in others))
        )
        moves = [
            (self._slot_of.get(sequence, self.slots), slot)
            for sequence, slot in wanted.items()
            if self._slot_of.get(sequence) != slot
        ]
        if moves:
            sources, targets = np.array(moves, np.int32).T
            self._binding.bind_cpu_input("sources", sources.copy())
            self._binding.bind_cpu_input("targets", targets[:, None].copy())
            self._mover.run_with_iobinding(self._binding)
        self._slot_of.update(wanted)

    def bind(self, binding: ort.IOBinding, rows: int) -> None:
        for given, pool in zip(self._inputs, self._pools):
            tensor = (element_type(given), fixed_shape(given, {0: rows}), pool.data_ptr())
            binding.bind_input(given.name, *self._device, *tensor)
            binding.bind_output(present_name(given.name), *self._device, *tensor)

    def _open_mover(self) -> None:
        numbers = range(len(self._pools))
        pools = ", ".join(f"float[?, ?] pool_{n}" for n in numbers)
        moved = ", ".join(f"float[?, ?] moved_{n}" for n in numbers)
        body = "".join(_MOVE.format(n=n) for n in numbers)
        self._mover = self._device.open_graph(
            f"move (int32[N] sources, int32[N, 1] targets, {pools}) => ({moved}) {{{body}}}"
        )
        self._binding = self._mover.io_binding()
        for n, pool in enumerate(self._pools):
            self._binding.bind_ortvalue_input(f"pool_{n}", pool)
            self._binding.bind_ortvalue_output(f"moved_{n}", pool)
