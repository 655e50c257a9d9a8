"""Time onnxruntime-genai as it comes, genai with the override, and `ortops.Generator`."""

import functools
import importlib.util
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ortops._bench.generation import convert
from ortops._bench.generation.loads import LLAMA_1B, LOADS, Llama, Load
from ortops._bench.generation.stacks import GenaiEngine, GenaiGenerator, Ortops, Stack
from ortops._bench.isolation import Job
from ortops._bench.results import Row
from ortops._bench.suite import Suite, Task
from ortops._errors import OrtopsError

_PEERS = ("ours", "override:dense", "override:paged", "genai:dense", "genai:paged")
_WARM_UP_TOKENS = 4
# Of a load's tokens. A request may end early, and the rate then counts the tokens that were made.
_LEAST_SHARE = 0.99
# In standard deviations of the logits. fp16 rounding may swap tokens that are this close.
_TIE = 0.1


@dataclass(frozen=True)
class GenerationSuite(Suite[Load]):
    model: Llama = LLAMA_1B
    loads: tuple[Load, ...] = LOADS

    needs_gpu = True
    packages = ("onnxruntime-genai", "onnxruntime-genai-cuda")

    def tasks(self) -> list[Task[Load]]:
        # A process for each stack: genai loads its own copy of ORT, and each cache takes gigabytes.
        return [
            Task(load, Row(load.name, tokens=load.requests * load.new_tokens), (peer,), peer)
            for peer in _PEERS
            for load in self.loads
            if load.requests == 1 or not peer.endswith("dense")
        ]

    def preparations(self, tasks: Sequence[Task[Load]]) -> list[list[Job]]:
        folder, device = self.folder, self.machine.device
        peers = {task.process for task in tasks}
        if peers != {"ours"} and not importlib.util.find_spec("onnxruntime_genai"):
            raise OrtopsError("install onnxruntime-genai-cuda, or pass --peers ours")
        first: list[Job] = []
        if not (folder / convert.CHECKPOINT).exists():
            first = [
                functools.partial(convert.write_checkpoint, folder, self.model, self.loads, device)
            ]
        missing = [peer for peer in peers if not (folder / convert.folder_of(peer)).exists()]
        conversions: list[Job] = [
            functools.partial(
                convert.convert_for_genai, folder, self.model, layout, device == "cuda"
            )
            if layout
            else functools.partial(convert.convert_for_ortops, folder)
            for layout in sorted({peer.partition(":")[2] for peer in missing})
        ]
        return [first, conversions]

    def measure(self, task: Task[Load]) -> Row:
        load, (peer,), row = task.subject, task.peers, task.blank_row()
        stack = _open_stack(self.folder, peer, self.model, self.machine.device)
        # A lone request warms up whole, since its time is short enough for any capture to show.
        count = load.new_tokens if load.requests == 1 else _WARM_UP_TOKENS
        stack.generate(load.prompts(self.model, warm_up=True), count, load.sampled)
        prompts = load.prompts(self.model)
        start = time.perf_counter()
        tokens = stack.generate(prompts, load.new_tokens, load.sampled)
        seconds = time.perf_counter() - start
        made = sum(map(len, tokens))
        if not _LEAST_SHARE * row.tokens <= made <= row.tokens:
            raise OrtopsError(f"it made {made} tokens of {row.tokens}")
        error = 0.0
        if not load.sampled:
            with np.load(self.folder / convert.CHECKPOINT / convert.EXPECTED_LOGITS) as expected:
                error = check_greedy(tokens[-1], expected[load.name])
        row.record(peer, seconds * 1e6 * row.tokens / made, error)
        return row


def check_greedy(tokens: Sequence[int], expected_logits: np.ndarray) -> float:
    """How far the first token that differs from transformers' is from being the likeliest."""
    for token, logits in zip(tokens, expected_logits):
        gap = float((logits.max() - logits[token]) / logits.std())
        if gap > _TIE:
            raise OrtopsError(f"wrong token: its logit is {gap:.2f} deviations below the largest")
        if token != logits.argmax():  # the later logits are those of another text
            return gap
    return 0.0


@functools.lru_cache(maxsize=1)
def _open_stack(folder: Path, peer: str, model: Llama, device: str) -> Stack:
    folder /= convert.folder_of(peer)
    if peer == "ours":
        return Ortops(folder, model, device)
    return (GenaiEngine if peer.endswith("paged") else GenaiGenerator)(folder)
