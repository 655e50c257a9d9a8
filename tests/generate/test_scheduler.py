"""The scheduler and the block manager, under a model that checks what each block holds."""

import random
import sys
from array import array

import pytest

from ortops import Sampling
from ortops._generate.block_manager import CacheLayout
from ortops._generate.request import Sequence
from ortops._generate.scheduler import Scheduler
from ortops._generate.text import TextStream

BLOCK = 4


class Engine:
    """A cache row holds the whole prefix that it was computed from, and its rotary factors."""

    def __init__(self, blocks=64, window=0, max_step_tokens=16, switch=None, **settings):
        step = max(max_step_tokens, (switch or 0) + 1)
        windowed_blocks = -(-(window + step) // BLOCK) + 1 if window else 0
        self.scheduler = Scheduler(
            CacheLayout(BLOCK, blocks, windowed_blocks, window),
            max_step_tokens=max_step_tokens,
            rotary_switch=switch,
            **{"max_batch": 4, "prefix_caching": True} | settings,
        )
        self.window, self.switch = window, switch or sys.maxsize
        self.rows, self.computed = {}, 0

    def submit(self, prompt, count=1):
        sequence = Sequence(
            array("i", prompt),
            frozenset(),
            TextStream(None),
            max_new_tokens=count,
            sampling=Sampling(),
            logits_hook=None,
        )
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        batch = self.scheduler.schedule()
        for s in batch:
            assert s.start < s.end
            assert (s.end > self.switch) == (len(s.token_ids) > self.switch)
            for row, content in self.visible_rows(s, 0, s.start):
                assert self.rows[row] == content
        for s in batch:
            self.rows.update(self.visible_rows(s, s.start, s.end))
            self.computed += s.end - s.start
            self.scheduler.advance(s)
            if s.end == len(s.token_ids):
                s.append(sum(s.token_ids) % 2, 0.0)

    def visible_rows(self, sequence, start, end):
        for position in range(start, end):
            index, offset = divmod(position, BLOCK)
            content = (sequence.token_ids[: position + 1], sequence.end > self.switch)
            yield ("full", sequence.table.blocks[index], offset), content
            if self.window and position > sequence.start - self.window:
                yield ("windowed", sequence.table.windowed[index], offset), content

    def drain(self):
        while self.scheduler.pending:
            self.step()
        self.step()

    def run(self, prompt, count=1):
        sequence = self.submit(prompt, count)
        self.drain()
        return sequence


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_reads_only_its_own_tokens_and_finishes(seed):
    rng = random.Random(seed)
    engine = Engine(
        blocks=rng.choice([12, 20, 64]),
        window=rng.choice([0, 1, 5, 8]),
        max_step_tokens=rng.choice([4, 7, 64]),
        switch=rng.choice([None, 16, 18]),
        prefix_caching=seed % 4 > 0,
    )
    sequences = [engine.submit([0])]
    for _ in range(150):
        if rng.random() < 0.4:
            known = rng.choice(sequences).token_ids[: rng.randrange(30)]
            own = rng.choices([0, 1], k=rng.randrange(1, 8))
            sequences.append(engine.submit([*known, *own], rng.randrange(1, 12)))
        if rng.random() < 0.1:
            engine.scheduler.cancel(rng.choice(sequences[-8:]))
        engine.step()
    engine.drain()
    blocks = engine.scheduler.blocks
    assert all(sequence.finish_reason for sequence in sequences)
    assert blocks.pool.free == blocks.layout.blocks
    assert blocks.windowed_pool.free == blocks.layout.windowed_blocks


@pytest.mark.parametrize("max_step_tokens", [7, 1024])
def test_requests_submitted_together_compute_their_prefix_once(max_step_tokens):
    engine = Engine(max_step_tokens=max_step_tokens)
    sequences = [engine.submit([*range(40), 100 + n]) for n in range(6)]
    engine.drain()
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [40] * 5
    assert engine.computed == 40 + 6


@pytest.mark.parametrize("window", [0, 6])
def test_a_chats_next_turn_reuses_the_last(window):
    engine = Engine(window=window)
    first = engine.run(range(30), count=11)
    assert engine.run([*first.token_ids, 7, 7]).cached_tokens == 40


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine = Engine(blocks=6)
    old, recent = [1] * 9, [2] * 9
    for prompt in (recent, old, recent, [3] * 9):
        engine.run(prompt)
    assert [engine.run(prompt).cached_tokens for prompt in (recent, old)] == [8, 4]


def test_the_work_of_a_step_does_not_grow_with_the_queue_or_the_cache():
    def lines_run(size):
        engine = Engine(blocks=size)
        for n in range(size // 2):
            engine.run([n] * 9)
        waiting = [engine.submit([n, 0] * 3, 3) for n in range(size)]
        events = []

        def count(frame, event, argument):
            events.append(event)
            return count

        previous = sys.gettrace()
        sys.settrace(count)
        try:
            for sequence in waiting[-8:]:
                engine.scheduler.cancel(sequence)
                engine.step()
        finally:
            sys.settrace(previous)
        return len(events)

    assert lines_run(1000) == lines_run(100)
