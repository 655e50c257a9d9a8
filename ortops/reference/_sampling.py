"""SampleTokens, by sorting."""

import numpy as np

from ortops.reference._attention import Array


def sample_tokens(
    *, logits: Array, temperature: Array, top_p: Array, top_k: Array, seed: Array, position: Array
) -> dict[str, Array]:
    """Return `tokens` and `logprobs`."""
    tokens, logprobs = np.full(len(logits), -1, np.int32), np.full(len(logits), np.nan)
    for row, values in enumerate(logits.astype(np.float64)):
        if not np.isfinite(values.max()):
            continue
        values = values - values.max()
        tokens[row] = values.argmax()
        if temperature[row] > 0:
            weights = _kept_weights(values, float(temperature[row]), top_p[row], top_k[row])
            tokens[row] = (weights / _race_times(seed[row], position[row], len(values))).argmax()
        logprobs[row] = values[tokens[row]] - np.log(np.exp(values).sum())
    return {"tokens": tokens, "logprobs": logprobs}


def _kept_weights(logits: Array, temperature: float, top_p: float, top_k: int) -> Array:
    weights = np.exp(logits / temperature)
    order = np.argsort(-logits, kind="stable")
    if 0 < top_k < len(logits):
        weights[logits < logits[order[top_k - 1]]] = 0
    if top_p < 1:
        likelier = weights[order].cumsum()[:-1]
        weights[order[1:][likelier >= top_p * weights.sum()]] = 0
    return weights


def _race_times(seed: int, position: int, vocabulary: int) -> Array:
    """An exponential variable for each token."""
    state = _split_mix(np.array([seed], np.int64).view(np.uint64), np.array([0]))
    stream = _split_mix(state, np.array([position]))
    bits = _split_mix(stream, np.arange(vocabulary)) >> np.uint64(32)
    return -np.log1p(-(bits + 0.5) / 2**32)


def _split_mix(state: Array, index: Array) -> Array:
    z = state + (index + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)
