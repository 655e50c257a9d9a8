"""Compare a kernel's results with the reference, and say in one line where they differ."""

import ml_dtypes
import numpy as np
import pytest

from operators.builders import build, cache_format, gradient_node, offsets
from operators.cases import DTYPES
from operators.nodes import CACHES, ints
from ortops.reference._dense import rows_held
from ortops.reference._formats import FLOAT_CODES, Grouped, Scaled, Unquantized, largest

# Sums in fp32 differ by their order, which a plain implementation samples only once.
SUMMATION_NOISE = 16 * float(np.finfo(np.float32).eps)


def wide(x):
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def rounding_of(dtype):
    """The largest relative error of one rounding."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def tolerance(exact, plain, dtype, least_magnitude=0.0):
    """Twice the plain implementation's error, which counts as at least one rounding."""
    finite = np.isfinite(exact)
    magnitude = np.abs(exact[finite]).max(initial=least_magnitude)
    error = np.abs(plain[finite] - exact[finite]).max(initial=0)
    assert np.isfinite(error), "the plain implementation overflowed"
    return 2 * max(error, magnitude * rounding_of(dtype)) + magnitude * SUMMATION_NOISE


def _ranges(indices):
    values = np.unique(indices)
    runs = np.split(values, np.flatnonzero(np.diff(values) > 1) + 1)
    text = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    return ",".join(text if len(text) <= 5 else [*text[:3], f"..({len(values)})", text[-1]])


def mismatch(name, got, expected, limit, axes, starts=None):
    """Describe where `got` is further than `limit` from `expected`, or return None.

    With `starts`, the first axis holds packed tokens and is shown as sequence and token.
    """
    got, expected = wide(got), wide(expected)
    with np.errstate(invalid="ignore"):
        error = np.abs(got - expected)
    bad = ~((error <= limit) | (got == expected) | (np.isnan(got) & np.isnan(expected)))
    if not bad.any():
        return None
    where, names = list(np.nonzero(bad)), axes.split()
    if starts is not None:
        owner = np.searchsorted(starts, where[0], side="right") - 1
        where[:1] = owner, where[0] - starts[owner]
    place = " ".join(f"{axis} {_ranges(index)}" for axis, index in zip(names, where, strict=True))
    worst = np.argmax(np.nan_to_num(error[bad], nan=np.inf))
    counts = {"NaN": np.isnan(got[bad]).sum(), "zero": (got[bad] == 0).sum()}
    kinds = "".join(f", {count} {kind}" for kind, count in counts.items() if count)
    return (
        f"{name} {bad.sum()}/{bad.size} wrong{kinds}: {place}; worst at "
        f"{','.join(str(index[worst]) for index in where)} got {got[bad][worst]:.5g} "
        f"want {expected[bad][worst]:.5g} +-{np.broadcast_to(limit, bad.shape)[bad][worst]:.2g}"
    )


def _by_head(case, name, x):
    """Return `x` as `mismatch` should show it, its axes, and the starts of packed sequences."""
    starts = None if case.layout == "dense" else offsets(case.counts)
    if name == "output_qk":
        return x, "seq head tok key", None
    if name == "lse":
        return x, "seq tok head", starts
    if name.endswith("cache_grad"):
        return x, "block row head ch", None
    heads = case.heads[0]
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads), "seq tok head ch", starts


def _output_mismatch(case, name, got, exact, limit):
    got, axes, starts = _by_head(case, name, got)
    limit = np.broadcast_to(limit, exact.shape).reshape(got.shape)
    exact = exact.reshape(got.shape)
    if name == "output":  # padding, and rows that see no key, are exactly zero
        limit = np.where((exact == 0).all(axis=-1, keepdims=True) & (not case.cache), 0, limit)
    return mismatch(name, got, exact, limit, axes, starts)


def _spacing(storage, stored, values):
    """The distance between neighbouring codes, around each of `values`."""
    if isinstance(storage, Unquantized):
        return 0
    if isinstance(storage, Scaled):
        step = storage._scale_for(values)
        codes = None if storage.dtype.kind in "iu" else storage.dtype
    else:
        step, codes = storage._per_channel(stored[1])[0], FLOAT_CODES.get(storage.name)
    if codes is None:
        return step
    info = ml_dtypes.finfo(codes)
    return np.maximum(np.abs(values), step * float(info.smallest_normal)) * float(info.eps)


def _cache_groups(case, node, results):
    """Yield each cache's format, whether it holds K, and the names of its tensors."""
    for side, word in zip("kv", ("key", "value")):
        names = (f"present_{word}", f"{word}_cache_out", f"{side}_group_params_out")
        if present := [name for name in names if name in results]:
            yield cache_format(case, side, node.inputs), side == "k", present
    if "rope_cache_out" in results:
        yield Unquantized(DTYPES[case.dtype]), True, ["rope_cache_out"]


def _specified_rows(case, node, rows):
    """Which (sequence, row) of a dense present cache the contract speaks of."""
    held = ints([rows_held(total, rows, case.window) for total in case.totals])
    specified = np.arange(rows) < held[:, None]
    if node.in_place and not case.window_rows:  # the rest is untouched, bar a prompt's padding
        padded = 0 if case.query_seqlens else node.inputs["query"].shape[1]
        specified |= np.arange(rows) >= padded
    return specified


def _differing_rows(a, b):
    """(x, y, heads, ...) twice to (x, y, heads): whether any bit differs."""
    return (a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}")).any(tuple(range(3, a.ndim)))


def _cache_mismatches(case, node, results, expected):
    dense = case.layout == "dense"

    def rows_first(x):
        return x.swapaxes(1, 2) if dense else x

    for storage, is_key, names in _cache_groups(case, node, results):
        got, want = ([rows_first(source[n]) for n in names] for source in (results, expected))
        differs = np.any([_differing_rows(a, b) for a, b in zip(got, want)], axis=0)
        if dense:
            differs &= _specified_rows(case, node, differs.shape[1])[..., None]
        if not differs.any():
            continue
        got_values, values = storage.decode(got, wide), storage.decode(want, wide)
        # Norm and rotary may round differently, and a quantized value then falls on either side.
        rounded = is_key and (case.rotary or "k" in case.norm) and not case.is_exact
        noise = 4 * rounding_of(DTYPES[case.dtype]) + SUMMATION_NOISE if rounded else 0.0
        if isinstance(storage, Grouped):
            noise += 4 * rounding_of(storage.params_dtype) + SUMMATION_NOISE
        magnitude = np.abs(np.nan_to_num(values, posinf=0, neginf=0)).max(-1, keepdims=True)
        limit = noise * magnitude + np.zeros_like(values)
        if not case.is_exact or isinstance(storage, Grouped):
            limit += 1.001 * np.nan_to_num(_spacing(storage, want, values))
        old = [node.inputs.get(CACHES[name]) for name in names]
        if old[0] is not None and rows_first(old[0]).shape == want[0].shape:
            written = [_differing_rows(rows_first(a), b) for a, b in zip(old, want)]
            limit *= np.any(written, axis=0)[..., None]
        limit[~differs] = np.inf
        got_values = np.where(differs[..., None], got_values, values)
        axes = "seq row head ch" if dense else "block row head ch"
        yield mismatch(names[0], got_values, values, limit, axes)


def _reading(case, node, caches):
    """The same step, attending to the given caches without writing to them."""
    inputs = {CACHES[name]: cache for name, cache in caches.items() if name in CACHES}
    if case.layout == "paged":
        return node.with_inputs(**inputs, slot_mapping=np.full(case.counts.sum(), -1))
    query = node.inputs["query"][..., : case.heads[0] * case.dim * (1 + case.gate)]
    sizes = {"key": case.dim, "value": case.value_dim}
    inputs |= {name: np.zeros((len(query), 0, case.heads[1] * d)) for name, d in sizes.items()}
    return node.with_inputs(**inputs, query=query, query_seqlens=case.counts)


def exact_reference(node):
    """The rounding that `fp8_compute` allows counts as error, in the plain implementation too."""
    return node.with_attributes(fp8_compute=None).reference()


def mismatches(case, node, results):
    """One phrase for each output in `results` that is wrong."""
    dtype = DTYPES[case.dtype]
    if case.float8:  # the reference then leaves the output unrounded
        node = node.with_inputs(query=wide(node.inputs["query"]))
    exact = exact_reference(node)
    found = list(_cache_mismatches(case, node, results, exact))
    if case.cache and not (case.read_only or case.shared_kv or case.cross or case.window_rows):
        # A code that fell on the other side is no error of the attention: use the kernel's codes.
        node = _reading(case, node, exact | results)
        exact = exact_reference(node)
    plain = node.reference(precision=dtype)

    for name in ("output", "lse", "output_qk"):
        if name not in results:
            continue
        expected = exact[name]
        limit = tolerance(expected, plain[name], dtype, least_magnitude=float(name == "lse"))
        if name == "lse" and case.flat and not case.bias:  # no score was rounded
            limit = tolerance(expected, expected, np.float32, least_magnitude=1.0)
        if name == "output" and case.float8:
            codes, scale = results[name].dtype, float(node.inputs["out_scale"][0])
            expected = np.clip(expected / scale, -largest(codes), largest(codes))
            limit = limit / scale + np.abs(expected) * rounding_of(codes)
        found.append(_output_mismatch(case, name, results[name], expected, limit))
    return [phrase for phrase in found if phrase]


def gradient_mismatches(case, device):
    """Run PagedAttentionGrad on the reference's forward results."""
    forward, dtype = build(case), DTYPES[case.dtype]
    results = forward.reference()
    output_grad = np.random.default_rng(case.seed).standard_normal(results["output"].shape)
    output_grad = output_grad.astype(dtype)
    exact = gradient_node(forward, output_grad, results).reference()
    rounded = {"output": results["output"].astype(dtype), "lse": results["lse"].astype(np.float32)}
    node = gradient_node(forward, output_grad, rounded)
    plain = node.reference(precision=dtype)
    found = [
        # Gradients that cancel to zero, as with one key, still carry their terms' rounding.
        _output_mismatch(
            case, name, got, exact[name], tolerance(exact[name], plain[name], dtype, 1)
        )
        for name, got in node.run(device).items()
    ]
    return [phrase for phrase in found if phrase]


def forward_mismatches(case, device):
    node = build(case)
    return mismatches(case, node, node.run(device))


def verdict(case, device, find=forward_mismatches):
    """One line on what is wrong with `case`, or None."""
    try:
        found = find(case, device)
    except Exception as error:
        if type(error) is not RuntimeError and "onnxruntime" not in type(error).__module__:
            raise
        found = [" ".join(str(error).split("Status Message:")[-1].split())[:300]]
    return f"{' | '.join(found)} | {case}" if found else None


def check(case, device, find=forward_mismatches):
    if line := verdict(case, device, find):
        pytest.fail(line, pytrace=False)


def check_results(case, node, results):
    check(case, None, lambda *_: mismatches(case, node, results))


def assert_same_bits(got, expected, label=""):
    for name, x in expected.items():
        if got[name].tobytes() != x.tobytes():
            axes = " ".join(f"axis{i}" for i in range(x.ndim))
            found = mismatch(name, got[name], x, 0, axes) or f"{name}: signs of zero or NaN differ"
            pytest.fail(f"{found} | {label}", pytrace=False)
