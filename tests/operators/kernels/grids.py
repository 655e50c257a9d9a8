"""Named cases, and the lengths that the kernels' tests have in common."""

import pytest

from operators.cases import Case, decodes, prompts


def grid(cases, sanitize):
    """Parameters from named cases; those named in `sanitize` also run under the sanitizers."""
    marked = set(sanitize.split())
    assert marked <= set(cases), marked - set(cases)
    params = [
        pytest.param(case, id=name, marks=[pytest.mark.sanitize] * (name in marked))
        for name, case in cases.items()
    ]
    return pytest.mark.parametrize("case", params)


def both(name, lengths, **features):
    return {f"{layout}-{name}": Case(layout, lengths, **features) for layout in ("dense", "paged")}


def one(layout, name, lengths, **features):
    return {f"{layout}-{name}": Case(layout, lengths, **features)}


def each(parts):
    return {name: case for part in parts for name, case in part.items()}


def scattered(count, longest):
    return decodes(*(1 + i * 2654435761 % longest for i in range(count)))


CONTEXTS = decodes(1, 17, 130, 1025)
VERIFY = ((0, 4), (61, 4), (700, 3), (300, 0), (254, 1))
PAIR = decodes(70, 531)
STEP = ((0, 37), (300, 1), (70, 5), (8, 0))
PROMPT = prompts(333)
CHUNK = ((301, 197),)
CHUNKS = ((0, 130), (517, 201), (100, 0), (45, 259))
MIXED = ((700, 1), (0, 300), (33, 1), (1200, 4), (150, 141), (0, 1), (9, 0), (400, 40))
GATED = {"gate": True, "norm": "qk", "mrope": "interleaved"}


def partly_rotated(lengths):
    """Heads whose other channels lie before, after and around those that turn."""
    return each(
        one("paged", f"rest-{name}", lengths, heads=(2 * group, 2), norm="qk", **shape)
        for name, group, shape in (
            ("d16", 2, {"dim": 16}),
            ("d56", 4, {"dim": 56, "rotary": 16, "rotary_offset": 24}),
            ("d128", 2, {"dim": 128, "rotary": 48, "rotary_offset": 8, "cache": "uint4"}),
            ("d192-128", 2, {"dim": 192, "v_dim": 128, "rotary": 64, "rotary_offset": 128}),
            ("d200", 5, {"dim": 200, "rotary": 80, "rotary_offset": 72, "interleaved": True}),
            ("d256", 6, {"dim": 256, "rotary": 144, "dtype": "fp16"}),
            ("d256-g1", 1, {"dim": 256, "rotary": 240, "rotary_offset": 8}),
        )
    )
