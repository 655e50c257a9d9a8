"""A request as its caller sees it, and as the scheduler does."""

import hashlib
from array import array
from collections.abc import Callable
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ortops._generate.block_manager import BlockTable
from ortops._generate.sampling import Sampling
from ortops._generate.text import TextStream

LogitsHook = Callable[["Request", NDArray[np.float32]], NDArray[np.float32] | None]


class Request:
    """One prompt and what has been generated for it so far. `Generator.submit` makes these.

    Attributes:
        finish_reason: None until the request has ended.
        error: what went wrong, if the reason is "error".
        cached_tokens: how many of the prompt's tokens came from the prefix cache.
    """

    def __init__(self, prompt: "array[int]", stop_tokens: frozenset[int], text: TextStream) -> None:
        self.finish_reason: Literal["stop", "length", "cancelled", "error"] | None = None
        self.error: str | None = None
        self.cached_tokens = 0
        self._ids = prompt
        self._prompt_length = len(prompt)
        self._logprobs = array("f")
        self._stop_tokens = stop_tokens
        self._text = text

    @cached_property
    def prompt(self) -> tuple[int, ...]:
        return tuple(self._ids[: self._prompt_length])

    @property
    def tokens(self) -> list[int]:
        """The new tokens, with the end-of-text token if one came."""
        return self._ids[self._prompt_length :].tolist()

    @property
    def logprobs(self) -> list[float]:
        """The model's log-probability of each new token, before any hook, penalty or sampling."""
        return self._logprobs[: len(self._ids) - self._prompt_length].tolist()

    @property
    def text(self) -> str:
        """The new text. It only grows: half a character or half a stop string is held back."""
        self._decode()
        return self._text.read(final=self.finish_reason is not None)

    def _decode(self) -> None:
        unread = self._ids[self._prompt_length + self._text.token_count :]
        self._text.extend(token for token in unread if token not in self._stop_tokens)


class Sequence(Request):
    """A request with its place in the cache.

    Appending a token is the one change that counts. Everything else can be derived again, which
    is how the scheduler recovers from an interrupt.
    """

    def __init__(
        self,
        prompt: "array[int]",
        stop_tokens: frozenset[int],
        text: TextStream,
        *,
        max_new_tokens: int,
        sampling: Sampling,
        logits_hook: LogitsHook | None,
    ) -> None:
        super().__init__(prompt, stop_tokens, text)
        self.token_ids = prompt  # the new tokens are appended
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.sampler_record = sampling.record()
        self.logits_hook = logits_hook
        self.edits_logits = logits_hook is not None or sampling.has_penalty
        self.owner: object = None  # its scheduler
        self.has_started = False
        # A NaN can reach the earlier tokens of its chunk, whose blocks must then not be shared.
        self.is_finite = True
        self._max_length = len(prompt) + max_new_tokens
        self.restart()

    def restart(self) -> None:
        """Forget the cache."""
        self.table = BlockTable()
        self.block_hashes: list[bytes] = []
        # The next step computes the tokens from `start` up to `end`.
        self.start = self.end = 0
        del self._logprobs[len(self.token_ids) - self.prompt_length :]  # an interrupt may leave one

    def hash_blocks(self, block_size: int, salt: bytes) -> list[bytes]:
        """The hash of each full block. SHA-256, because a collision would give wrong tokens."""
        hashes = self.block_hashes
        for end in range((len(hashes) + 1) * block_size, len(self.token_ids) + 1, block_size):
            block = self.token_ids[end - block_size : end].tobytes()
            hashes.append(hashlib.sha256((hashes[-1] if hashes else salt) + block).digest())
        return hashes

    def append(self, token: int, logprob: float) -> None:
        self._logprobs.append(logprob)
        self.token_ids.append(token)
        is_last = token in self._stop_tokens or len(self.token_ids) == self._max_length
        if is_last or self._text.stop_strings:
            self.finish_if_done()

    def finish_if_done(self) -> None:
        if self.finish_reason or len(self.token_ids) == self.prompt_length:
            return
        if self.token_ids[-1] in self._stop_tokens or self._met_stop_string():
            self.finish_reason = "stop"
        elif len(self.token_ids) == self._max_length:
            self.finish_reason = "length"

    def fail(self, error: str) -> None:
        self.error, self.finish_reason = error, "error"

    def _met_stop_string(self) -> bool:
        if not self._text.stop_strings:
            return False
        self._decode()
        return self._text.stopped
