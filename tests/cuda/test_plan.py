"""The planner, on the host: every plan fits its GPU, and problems reach the right kernel."""

import random

import pytest
from operators.cases import DTYPES, GROUP_FORMATS, SCALED_CACHES, Case, decodes, prompts
from operators.kernels.test_backward import BACKWARD
from operators.kernels.test_decode import DECODE
from operators.kernels.test_generic import GENERIC
from operators.kernels.test_mla import LATENT
from operators.kernels.test_prefill import PREFILL
from operators.kernels.test_shared_prefix import SHARED
from operators.kernels.test_sliced import SLICED
from planning import GPUS, Planner

RESERVED = 2048  # of each block's shared memory: the driver's and the static variables
PROMPT = Case("paged", prompts(2048), heads=(32, 8), dim=128, rotary=128, tight=True)
STEP = PROMPT.but(lengths=decodes(*[4096] * 16))
MLA = STEP.but(latent=True, heads=(128, 1), dim=576, v_dim=512, rotary=64)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return Planner(tmp_path_factory.mktemp("plan"))


def random_case(rng):
    queries, keys = rng.choice([1, 1, 4, 70, 3000]), rng.choice([0, 100, 9000, 200_000])
    kv_heads, dim = (
        rng.choice([1, 2, 8, 32]),
        rng.choice([rng.randint(1, 1024), *range(8, 1025, 8)]),
    )
    case = Case(
        rng.choice(["dense", "paged"]),
        ((keys, queries),) * rng.choice([1, 3, 40, 300]),
        rng.choice(list(DTYPES)),
        heads=(kv_heads * rng.choice([1, 4, 7, 128]), kv_heads),
        dim=dim,
        v_dim=rng.choice([0, 0, 128, 512]),
        cache=rng.choice([""] * 6 + [*SCALED_CACHES, *GROUP_FORMATS]),
        group=rng.choice([8, 16, 32, dim]),
        block=rng.choice([1, 16, 256]),
        batch_invariant=rng.random() < 0.2,
        tight=True,
    )
    return case.but(latent=True, heads=(16, 1)) if dim > case.value_dim > 128 else case


@pytest.mark.parametrize("gpu", GPUS)
def test_every_plan_fits(plan, gpu):
    rng, device = random.Random(0), GPUS[gpu]
    for _ in range(1500):
        case = random_case(rng)
        forward = plan(case, gpu, fp8_compute=rng.random() < 0.5)
        assert forward.prefill or forward.decode, case
        for launch in forward.launches + plan(case.but(cache=""), gpu, backward=True).launches:
            assert 1 <= launch.warps <= 32, case
            assert (launch.smem_bytes + RESERVED) * launch.blocks_per_sm <= device.per_sm, case


@pytest.mark.parametrize("gpu", GPUS)
def test_whole_chunks_never_reach_the_generic_kernel(plan, gpu):
    for dim in range(32, 1025, 32):
        for case in (STEP, PROMPT):
            for cache in ("", *SCALED_CACHES, *GROUP_FORMATS):
                found = plan(case.but(dim=dim, rotary=0, cache=cache), gpu)
                assert found.decode != "generic", (dim, cache)
                assert bool(found.prefill) == (case is PROMPT), (dim, cache)


@pytest.mark.parametrize(
    "case, on_hopper, elsewhere",
    [
        (STEP, "decode", "decode"),
        (STEP.but(dim=32, rotary=32), "decode", "decode"),
        (STEP.but(dim=512), "decode", "decode"),
        (STEP.but(dim=1024), "sliced", "sliced"),
        (STEP.but(dtype="fp32"), "sliced", "sliced"),
        (STEP.but(dim=100, rotary=0), "generic", "generic"),
        *((STEP.but(cache=cache), "decode", "decode") for cache in SCALED_CACHES),
        *(
            (STEP.but(cache=cache, group=group), "decode", "decode")
            for cache in GROUP_FORMATS
            for group in (16, 32, 64, 128)
        ),
        (MLA, "mla", "sliced"),
        (MLA.but(cache="uint4", rope_cache=True), "mla", "sliced"),
        (PROMPT, "sm90", "sm80"),
        (PROMPT.but(cache="uint3"), "sm90", "sm80"),
        (PROMPT.but(block=1), "sm80", "sm80"),
        (PROMPT.but(dim=256), "sm90", "sm80"),
        (PROMPT.but(dim=512), "sm90", "sliced"),
        (PROMPT.but(dtype="fp32"), "sliced", "sliced"),
    ],
    ids=repr,
)
def test_a_problem_reaches_its_kernel(plan, case, on_hopper, elsewhere):
    for gpu in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"):
        found = plan(case, gpu)
        assert (found.prefill or found.decode) == (on_hopper if gpu == "sm_90" else elsewhere), gpu


def test_a_decode_step_appends_for_itself(plan):
    assert {plan(STEP, gpu).append for gpu in GPUS} == {"in_decode"}
    assert plan(MLA, "sm_90").append == "in_decode"


def test_only_hopper_computes_in_fp8_and_only_when_asked(plan):
    case = PROMPT.but(cache="fp8")
    assert plan(case, "sm_90").prefill == "sm90"
    assert plan(case, "sm_90", fp8_compute=True).prefill == "sm90_fp8"
    assert plan(case, "sm_89", fp8_compute=True).prefill == "sm80"


def test_shared_prefixes_are_sought_in_long_steps_only(plan):
    long = STEP.but(lengths=decodes(*[8192] * 64))
    assert plan(long, "sm_90").shared_prefixes == "sm90"
    assert plan(long, "sm_86").shared_prefixes == "sm80"
    for case in (STEP, long.but(batch_invariant=True), long.but(window=1024)):
        assert not plan(case, "sm_90").shared_prefixes


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("dim", [64, 72, 128])
def test_the_backward_pass_has_tensor_cores(plan, gpu, dim):
    assert plan(PROMPT.but(dim=dim, rotary=0), gpu, backward=True).prefill in ("sm80", "sm90")


@pytest.mark.parametrize(
    "cases, kernel",
    [
        (DECODE, "decode"),
        (PREFILL, "sm90"),
        (LATENT, "mla"),
        (SLICED, "sliced"),
        (GENERIC, "generic"),
    ],
    ids=["decode", "prefill", "latent", "sliced", "generic"],
)
def test_the_kernel_tests_reach_their_kernels(plan, cases, kernel):
    """A few cases lie just past a kernel's limits on purpose."""
    plans = {name: plan(case, "sm_90") for name, case in cases.items()}
    strays = [name for name, found in plans.items() if kernel not in (found.prefill, found.decode)]
    assert len(strays) <= len(cases) // 10, strays


def test_the_other_kernel_tests_reach_theirs(plan):
    unshared = [name for name, case in SHARED.items() if not plan(case, "sm_90").shared_prefixes]
    assert unshared == ["window", "int8"]
    generic = [n for n, c in BACKWARD.items() if plan(c, "sm_90", backward=True).prefill != "sm90"]
    assert generic == ["fp32", "d20", "d512"]
