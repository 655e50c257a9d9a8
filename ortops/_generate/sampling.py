"""How a request's tokens are chosen."""

import math
import numbers
import random
import secrets
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from ortops._errors import OrtopsError, require_whole

# SampleTokens' inputs after the logits, each with one entry for each sequence.
SAMPLER_INPUTS: dict[str, type] = {
    "ortops.temperature": np.float32,
    "ortops.top_p": np.float32,
    "ortops.top_k": np.int32,
    "ortops.seed": np.int64,
    "ortops.position": np.int32,
}
# All but the position stay the same for a request.
SAMPLER_RECORD = np.dtype(list(SAMPLER_INPUTS.items())[:-1])
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. The default is greedy.

    The penalties apply first, then the temperature, top-k and top-p. Each request draws from a
    stream of its own, so a seed gives the same text in any batch.

    Attributes:
        temperature: 0 is greedy, whatever top-p and top-k are.
        top_p: keeps the likeliest tokens that together reach this probability.
        seed: by default, a new one for each request.
        top_k: keeps this many of the likeliest tokens; 0 keeps all.
        repetition_penalty: divides the positive logits, and multiplies the negative ones, of the
            tokens in the prompt and the answer.
        presence_penalty: is subtracted from the logits of the tokens in the answer.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    _: KW_ONLY
    top_k: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0

    def __post_init__(self) -> None:
        for name in ("temperature", "top_p", "repetition_penalty", "presence_penalty"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise OrtopsError(f"{name} must be a finite number, not {value!r}")
        if self.temperature < 0:
            raise OrtopsError(f"the temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise OrtopsError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.repetition_penalty <= 0:
            raise OrtopsError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")
        require_whole(0, top_k=self.top_k, seed=self.seed)

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0

    def for_sample(self, index: int) -> "Sampling":
        """The settings of a further sample of the same prompt."""
        if self.seed is None:
            return self
        return replace(self, seed=random.Random(f"{self.seed} {index}").getrandbits(63))

    def record(self) -> bytes:
        """The SAMPLER_RECORD of a new request."""
        seed = secrets.randbits(63) if self.seed is None else int(self.seed) % 2**63
        temperature, top_k = min(self.temperature, _LARGEST_FLOAT), min(self.top_k, 2**31 - 1)
        return np.array((temperature, self.top_p, top_k, seed), SAMPLER_RECORD).tobytes()
