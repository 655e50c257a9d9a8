"""Continuous batching: requests join and leave between steps, and share one cache."""

import functools
import operator
import os
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ortops._errors import OrtopsError
from ortops._generate.dense import DenseRunner
from ortops._generate.paged import PagedRunner
from ortops._generate.runner import (
    Chunk,
    Runner,
    add_token_choice,
    is_paged,
    load_graph,
    vocabulary_size,
)
from ortops._generate.sampling import Sampling, draw
from ortops._generate.text import Tokenizer
from ortops._model.folder import ModelFolder
from ortops._model.folders import read_json
from ortops._runtime.device import choose_device

CACHE_TOKENS = 16384
MAX_NEW_TOKENS = 128
_GREEDY = Sampling()

Prompt = str | Sequence[int]


class Request:
    """One prompt and what has been generated for it so far. `Generator.submit` makes these."""

    def __init__(
        self, generator: "Generator", prompt: list[int], max_new_tokens: int, sampling: Sampling
    ) -> None:
        self.prompt: tuple[int, ...] = tuple(prompt)
        self.finish_reason: Literal["stop", "length", "cancelled"] | None = None
        self._tokenizer = generator._tokenizer
        self._sequence = prompt
        self._cached = 0
        self._final_length = len(prompt) + max_new_tokens
        self._sampling = sampling
        self._random = np.random.default_rng(sampling.seed)

    @property
    def tokens(self) -> list[int]:
        """The new tokens, with the end-of-text token if one came."""
        return self._sequence[len(self.prompt) :]

    @property
    def text(self) -> str:
        """The new text. It only ever grows: half a character is held back until it is whole."""
        tokens = self.tokens[:-1] if self.finish_reason == "stop" else self.tokens
        text = self._tokenizer().continuation(self.prompt[-8:], tokens)
        return text if self.finish_reason else text.rstrip("\ufffd")


class Generator:
    """Generates for many prompts at once with a model from `ortops fuse --paged`.

    A model that is not paged works too, one prompt after another. The tokenizer and config.json
    are read from the model's folder; prompts given as token ids need neither. Use a generator
    from one thread.

    Args:
        model: an ONNX file, or a folder that holds one.
        device: "cpu" or "cuda". By default, the GPU where there is one.
        cache_tokens: how many tokens the cache holds, for all requests together.
        max_batch: the most requests in one step.
        max_step_tokens: the most tokens in one step. Longer prompts go in chunks.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: Literal["cpu", "cuda"] | None = None,
        cache_tokens: int = CACHE_TOKENS,
        max_batch: int = 32,
        max_step_tokens: int = 1024,
    ) -> None:
        _require_positive(
            cache_tokens=cache_tokens, max_batch=max_batch, max_step_tokens=max_step_tokens
        )
        self.device: str = choose_device(device)
        path = ModelFolder(Path(model)).graph
        folder = path.parent.absolute()
        graph = load_graph(path)
        self._vocabulary = vocabulary_size(graph)
        self._context, self._stop_tokens = _read_settings(folder)
        self._tokenizer = functools.cache(functools.partial(Tokenizer, folder))
        self._max_step_tokens = max_step_tokens
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # oldest first
        add_token_choice(graph)
        longest = self._context or cache_tokens
        self._runner: Runner
        if is_paged(graph):
            self._runner = PagedRunner(
                graph,
                folder,
                self.device,
                vocabulary=self._vocabulary,
                max_batch=min(max_batch, max_step_tokens),
                cache_tokens=cache_tokens,
                context=self._context,
            )
        else:
            self._runner = DenseRunner(graph, folder, self.device, min(longest, cache_tokens))

    @property
    def pending(self) -> int:
        """How many requests have not finished."""
        return len(self._waiting) + len(self._running)

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_new_tokens: int = MAX_NEW_TOKENS,
        sampling: Sampling = _GREEDY,
        chat: bool = False,
    ) -> list[Request]:
        """Run these prompts to their ends. If one is refused, none is started."""
        if isinstance(prompts, str):
            raise OrtopsError("generate takes a list of prompts, not one string")
        requests = [self._request(prompt, max_new_tokens, sampling, chat) for prompt in prompts]
        self._waiting.extend(requests)
        for request in requests:
            while request.finish_reason is None:
                self.step()
        return requests

    def submit(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = MAX_NEW_TOKENS,
        sampling: Sampling = _GREEDY,
        chat: bool = False,
    ) -> Request:
        """Queue text or token ids. With `chat`, the text is a user's message in the template."""
        request = self._request(prompt, max_new_tokens, sampling, chat)
        self._waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """Stop a request and free its blocks. It keeps the tokens that it has."""
        if request in self._waiting:
            self._waiting.remove(request)
            request.finish_reason = "cancelled"
        elif request in self._running:
            self._evict(request)
            request.finish_reason = "cancelled"

    def step(self) -> list[Request]:
        """Run the model once, and return the requests that gained a token."""
        batch = self._schedule()
        if not batch:
            return []
        chunks = [
            Chunk(request, request._cached, request._sequence[request._cached : end])
            for request, end in batch
        ]
        ready = [row for row, (request, end) in enumerate(batch) if end == len(request._sequence)]
        sampled = any(batch[row][0]._sampling.temperature for row in ready)
        best, logits = self._runner.run(chunks, with_logits=sampled)
        tokens = {}
        for row in ready:
            request = batch[row][0]
            if logits is not None and request._sampling.temperature:
                tokens[request] = draw(logits[row], request._sampling, request._random)
            else:
                tokens[request] = int(best[row])
        for request, end in batch:
            request._cached = end
        for request, token in tokens.items():
            self._append(request, token)
        return list(tokens)

    def _schedule(self) -> list[tuple[Request, int]]:
        """The requests of the next step, each with the position where its chunk ends.

        Older requests go first and take blocks from the youngest, which is recomputed later. The
        oldest always fits by itself, so every request finishes.
        """
        batch: list[tuple[Request, int]] = []
        budget = self._max_step_tokens
        while budget and (len(batch) < len(self._running) or self._admit()):
            request = self._running[len(batch)]
            if self._runner.reserve(request, len(request._sequence)):
                end = min(len(request._sequence), request._cached + budget)
                budget -= end - request._cached
                batch.append((request, end))
            else:
                self._waiting.appendleft(self._running[-1])
                self._evict(self._running[-1])
        return batch

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) == self._runner.max_batch:
            return False
        if not self._runner.reserve(self._waiting[0], len(self._waiting[0]._sequence)):
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _evict(self, request: Request) -> None:
        self._running.remove(request)
        self._runner.release(request)
        request._cached = 0

    def _append(self, request: Request, token: int) -> None:
        request._sequence.append(token)
        if token in self._stop_tokens:
            request.finish_reason = "stop"
        elif len(request._sequence) == request._final_length:
            request.finish_reason = "length"
        if request.finish_reason:
            self._evict(request)

    def _request(
        self, prompt: Prompt, max_new_tokens: int, sampling: Sampling, chat: bool
    ) -> Request:
        _require_positive(max_new_tokens=max_new_tokens)
        if isinstance(prompt, str):
            prompt = self._tokenizer().encode(prompt, chat)
        elif chat:
            raise OrtopsError("a chat prompt must be text, not token ids")
        tokens = [operator.index(token) for token in prompt]
        if not tokens:
            raise OrtopsError("the prompt is empty")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._vocabulary:
                raise OrtopsError(f"token {token} is outside the vocabulary of {self._vocabulary}")
        for what, limit in ("model's context", self._context), ("cache", self._runner.capacity):
            if limit and len(tokens) + max_new_tokens - 1 > limit:  # the last token is never fed
                raise OrtopsError(
                    f"a prompt of {len(tokens)} tokens and {max_new_tokens} new ones can never "
                    f"fit in the {what} of {limit} tokens"
                )
        return Request(self, tokens, max_new_tokens, sampling)


def _read_settings(folder: Path) -> tuple[int | None, set[int]]:
    """The model's context length, where it states one, and its end-of-text tokens."""
    config = read_json(folder / "config.json")
    config |= config.get("text_config", {})
    served = read_json(folder / "genai_config.json").get("model", {})
    lengths = (config.get("max_position_embeddings"), config.get("n_positions"))
    context = next(filter(None, (*lengths, served.get("context_length"))), None)
    for settings in (read_json(folder / "generation_config.json"), config, served):
        if (stop := settings.get("eos_token_id")) is not None:
            return context, set(stop) if isinstance(stop, list) else {stop}
    return context, set()


def _require_positive(**values: int) -> None:
    for name, value in values.items():
        if operator.index(value) < 1:
            raise OrtopsError(f"{name} must be at least 1, not {value}")
