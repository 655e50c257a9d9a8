"""Latent caches: Hopper's MLA kernel, and the sliced kernels on other GPUs."""

from operators.cases import GROUP_FORMATS, Case, decodes
from operators.checks import check
from operators.kernels.grids import CONTEXTS, PAIR, STEP, VERIFY, each, grid, scattered


def latent(name, lengths, heads=16, **features):
    deepseek = {"dim": 576, "v_dim": 512, "rotary": 64, "rotary_offset": 512, "block": 64}
    return {name: Case("paged", lengths, latent=True, heads=(heads, 1), **deepseek | features)}


LATENT = {
    **latent("one-tile", decodes(50), rotary=0, rotary_offset=0),
    **each(latent(f"h{h}-block{b}", CONTEXTS, h, block=b) for h in (16, 128) for b in (16, 64)),
    **latent("long", decodes(2999), tight=True, lse=True),
    **latent("count", decodes(64, 65, 1500), flat=True),
    **latent("fp16", PAIR, 40, dtype="fp16", interleaved=True),
    **latent("verify", VERIFY, lse=True),
    **latent("verify-h128", ((200, 2),), 128),
    **latent("batch", scattered(150, 80), block=16),
    **latent("prompt", ((40, 70), (300, 1)), 8),
    **latent("mrope", VERIFY, mrope="interleaved"),
    **latent("ids-prompt", ((40, 70), (300, 1)), 8, position_ids=True),
    **latent("block48", PAIR, block=48),
    **latent("nan", VERIFY, poison=True, window=100, softcap=4.0),
    **latent("unmapped-nan", CONTEXTS, poison=True, unmapped=True, block=16),
    **latent("read-only", PAIR, read_only=True, lse=True),
    **latent("invariant", PAIR, batch_invariant=True),
    **latent("fp8", PAIR, cache="fp8"),
    **latent("uint4", PAIR, cache="uint4", group=64),
    **latent("rope-cache", PAIR, rope_cache=True),
    **latent("uint8-rope-cache", PAIR, cache="uint8", group=128, rope_cache=True, poison=True),
    **latent("small", VERIFY, 4, dim=96, v_dim=64, rotary=32, rotary_offset=64),
    **each(latent(f"{cache}-h128", CONTEXTS, 128, cache=cache) for cache in GROUP_FORMATS),
    **each(
        latent(f"{cache}-rope-cache", VERIFY, cache=cache, rope_cache=True)
        for cache in ("fp8", "uint3")
    ),
    **latent("int8-channels", VERIFY, cache="int8", per_channel="k", dtype="fp16"),
    **latent("uint6-groups16", VERIFY, cache="uint6", group=16, params="fp32", poison=True),
    **latent("int4-long", decodes(1500, 700), cache="int4"),
    **latent("block5", PAIR, block=5),
    **latent("fp32", STEP, dtype="fp32"),
}

LATENT_GRID = grid(LATENT, "h16-block16 verify-h128 uint8-rope-cache")


@LATENT_GRID
def test_latent(case, device):
    check(case, device)


@LATENT_GRID
def test_latent_on_a_small_gpu(case, small_gpu):
    check(case, small_gpu)
