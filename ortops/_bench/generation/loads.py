"""The model that generates, and the requests that it is given."""

import zlib
from dataclasses import dataclass

import numpy as np

TEMPERATURE, TOP_P = 0.8, 0.9


@dataclass(frozen=True)
class Llama:
    """By default the shape of Llama 3.2 1B, and the limits that every stack runs it under."""

    layers: int = 16
    hidden: int = 2048
    mlp: int = 8192
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256  # the last token ends a text
    context: int = 16384
    cache_tokens: int = 400_000
    max_batch: int = 256


@dataclass(frozen=True)
class Load:
    name: str
    requests: int
    own_tokens: int  # of each prompt
    new_tokens: int
    shared_tokens: int = 0  # in front of every prompt
    sampled: bool = False

    def prompts(self, model: Llama, warm_up: bool = False) -> list[list[int]]:
        """Each load and each warm-up has its own, so that none finds them in a prefix cache."""
        random = np.random.default_rng([zlib.crc32(self.name.encode()), warm_up])
        shared = random.integers(model.vocabulary - 1, size=self.shared_tokens).tolist()
        own = random.integers(model.vocabulary - 1, size=(self.requests, self.own_tokens)).tolist()
        return [shared + tokens for tokens in own]


LLAMA_1B = Llama()
LOADS = (
    Load("one-short", 1, 128, 256),
    Load("one-8k", 1, 8192, 256),
    Load("one-sampled", 1, 128, 256, sampled=True),
    Load("batch", 256, 512, 128),
    Load("batch-sampled", 256, 512, 32, sampled=True),
    Load("long", 32, 8192, 128),
    Load("shared-prefix", 128, 64, 128, shared_tokens=4096),
)
