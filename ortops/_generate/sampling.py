"""Draw a token from logits."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ortops._errors import OrtopsError


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. The default is greedy.

    Each request draws from a stream of its own, so a seed gives the same text in any batch.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise OrtopsError(f"the temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise OrtopsError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.top_p < 1 and self.temperature == 0:
            raise OrtopsError("top-p needs a temperature above 0; at 0 the choice is greedy")
        if self.seed is not None and self.seed < 0:
            raise OrtopsError(f"the seed must be 0 or more, not {self.seed}")


def draw(logits: NDArray[np.float32], sampling: Sampling, random: np.random.Generator) -> int:
    largest = logits.max()
    if not np.isfinite(largest):
        raise OrtopsError("the model's logits are not finite; it may overflow in 16 bits")
    with np.errstate(over="ignore"):
        weights = np.exp((logits - largest).astype(np.float64) / sampling.temperature)
    total = weights.sum()
    # Tokens this light cannot together reach the tail that top-p cuts, which spares sorting them.
    tokens = np.flatnonzero(weights >= (1 - sampling.top_p) * total / len(weights))
    if sampling.top_p < 1:
        tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
        tokens = tokens[: np.searchsorted(weights[tokens].cumsum(), sampling.top_p * total) + 1]
    running = weights[tokens].cumsum()
    return int(tokens[np.searchsorted(running, random.random() * running[-1], side="right")])
