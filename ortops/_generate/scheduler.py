"""Continuous batching: which sequences run in a step, and how many tokens of each."""

from collections import OrderedDict
from itertools import islice

from ortops._generate.block_manager import BlockManager, CacheLayout
from ortops._generate.request import Sequence


class Scheduler:
    """Serves sequences oldest first. Every running sequence takes part in every step.

    When blocks run out, the youngest gives up its own and is computed again later. The oldest
    always fits by itself, so every sequence finishes.

    A sequence always enters one queue before it leaves the other, so that an interrupt cannot
    lose it.
    """

    def __init__(
        self,
        layout: CacheLayout,
        *,
        max_batch: int,
        max_step_tokens: int,
        prefix_caching: bool,
        rotary_switch: int | None,
    ) -> None:
        self.blocks = BlockManager(layout)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        self._block_size = layout.block_size
        # A decoding sequence's blocks change only at a block's edge, unless a window frees some.
        self._reserve_interval = 1 if layout.window else layout.block_size
        self._max_batch = self._batch_limit = max_batch
        self._max_step_tokens = max_step_tokens
        self._prefix_caching = prefix_caching
        self._rotary_switch = rotary_switch

    @property
    def pending(self) -> int:
        running = (s for s in self.running if not s.finish_reason and s not in self.waiting)
        return len(self.waiting) + sum(1 for _ in running)

    def add(self, sequence: Sequence) -> None:
        sequence.owner = self
        self.waiting[sequence] = None

    def cancel(self, sequence: Sequence) -> None:
        """A running sequence leaves at the start of the next step, as finished ones do."""
        sequence.finish_reason = sequence.finish_reason or "cancelled"
        self.waiting.pop(sequence, None)

    def schedule(self) -> list[Sequence]:
        """The sequences of the next step, each with room for its tokens from `start` to `end`."""
        self._retire()
        budget, count = self._max_step_tokens, len(self.running)
        for sequence in self.running:  # preemption shortens the list from its end
            start = sequence.start
            if start % self._reserve_interval and start + 1 == len(sequence.token_ids):
                sequence.end = start + 1
            else:
                self._reserve_or_preempt(sequence, budget)
            budget -= sequence.end - start
        if not self.waiting:
            self._batch_limit = self._max_batch
        elif len(self.running) == count:
            self._admit(budget)
        return self.running.copy()

    def advance(self, sequence: Sequence) -> None:
        """Note that the step has computed the sequence's tokens."""
        sequence.start = sequence.end
        full_blocks = sequence.end // self._block_size
        if full_blocks > sequence.table.published and self._prefix_caching and sequence.is_finite:
            self.blocks.publish(sequence.table, self._hashes(sequence), full_blocks)

    def reset(self) -> None:
        """Start again from the sequences' tokens, after a step that did not complete."""
        for sequence in reversed(self.running):
            sequence.finish_if_done()
            if sequence.finish_reason:
                self.waiting.pop(sequence, None)
            else:
                self._requeue(sequence)
        self.running = []
        self.blocks = BlockManager(self.blocks.layout)

    def blame(self, batch: list[Sequence], error: str) -> None:
        """Halve a batch on which the model failed, until the sequence at fault fails alone."""
        if len(batch) == 1:
            batch[0].fail(error)
        self._batch_limit = len(batch) // 2 or self._max_batch
        self.reset()

    def _retire(self) -> None:
        for sequence in self.running[::-1]:
            if sequence.finish_reason:
                self.blocks.release(sequence.table)
                sequence.restart()
                self.running.remove(sequence)
            elif sequence.start == self._rotary_switch:
                self._preempt(sequence)  # its cached keys have the short factors

    def _reserve_or_preempt(self, sequence: Sequence, budget: int) -> None:
        while not self._reserve(sequence, budget):
            self._preempt(youngest := self.running[-1])
            if youngest is sequence:
                return

    def _preempt(self, sequence: Sequence) -> None:
        self.blocks.release(sequence.table)
        self._requeue(sequence)
        self.running.remove(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        sequence.restart()
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _admit(self, budget: int) -> None:
        room = self._batch_limit - len(self.running)
        in_progress = {self._next_hash(sequence) for sequence in self.running} if room else set()
        for sequence in list(islice(self.waiting, room)):
            if budget <= 0:
                return
            # The last token is always computed, for its logits.
            hashes = self._hashes(sequence)[: (len(sequence.token_ids) - 1) // self._block_size]
            cached = self.blocks.count_cached(hashes)
            if cached < len(hashes) and hashes[cached] in in_progress:
                continue  # another sequence computes that block in this step, so wait to share it
            sequence.table = self.blocks.share(hashes[:cached])
            sequence.start = cached * self._block_size
            if not self._reserve(sequence, budget):
                self.blocks.release(sequence.table)
                return
            if not sequence.has_started:
                sequence.cached_tokens, sequence.has_started = sequence.start, True
            self.running.append(sequence)
            del self.waiting[sequence]
            budget -= sequence.end - sequence.start
            in_progress.add(self._next_hash(sequence))

    def _reserve(self, sequence: Sequence, budget: int) -> bool:
        length = len(sequence.token_ids)
        sequence.end = min(length, sequence.start + budget)
        if self._rotary_switch and length > self._rotary_switch:
            # The model picks its rotary factors by the length that it sees, in each chunk.
            sequence.end = max(sequence.end, self._rotary_switch + 1)
        return self.blocks.reserve(sequence.table, length, sequence.start, sequence.end)

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        if not self._prefix_caching:
            return []
        is_long = self._rotary_switch and len(sequence.token_ids) > self._rotary_switch
        return sequence.hash_blocks(self._block_size, salt=b"long" if is_long else b"")

    def _next_hash(self, sequence: Sequence) -> bytes | None:
        index = sequence.start // self._block_size
        return sequence.block_hashes[index] if index < len(sequence.block_hashes) else None
