"""One node against the attention modules of transformers, and the gradient against autograd."""

import functools

import numpy as np
import pytest

from operators.builders import build, gradient_node, offsets
from operators.cases import DTYPES, Case
from operators.checks import mismatch, tolerance, wide
from operators.nodes import Binding, Node, ints

TOKENS, PROMPT, IMAGE = 152, 150, (20, 84)
HEADS, KV_HEADS, SIZE, THETA = 4, 2, 64, 1e4
SHAPE = {
    "vocab_size": 32,
    "hidden_size": HEADS * SIZE,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": SIZE,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
}
ROPE = {"rope_type": "default", "rope_theta": THETA}


def image_positions():
    """Time, height and width of text around an image of 8 by 8 patches."""
    start, end = IMAGE
    ids = np.tile(np.arange(TOKENS), (3, 1))
    ids[:, start:end] = start + np.stack([np.zeros(64), *np.divmod(np.arange(64), 8)])
    ids[:, end:] -= end - start - 8
    return ids[:, None]


def qwen3_5(library):
    rope = ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]}
    config = library.Qwen3_5TextConfig(
        **SHAPE, layer_types=["full_attention"], rope_parameters=rope
    )
    node = {"gated_query": 1, "qk_norm_shift": 1.0, "mrope_interleaved": 1}
    node["mrope_sections"] = rope["mrope_section"]
    return library.Qwen3_5TextModel(config), {"position_ids": image_positions()}, node


def qwen2_vl(library):
    config = library.Qwen2VLTextConfig(
        **SHAPE, rope_parameters=ROPE | {"mrope_section": [8, 12, 12]}
    )
    node = {"mrope_sections": [8, 12, 12]}
    return library.Qwen2VLTextModel(config), {"position_ids": image_positions()}, node


def qwen3_vl(library):
    config = library.Qwen3VLTextConfig(
        **SHAPE, rope_parameters=ROPE | {"mrope_section": [12, 10, 10]}
    )
    node = {"mrope_sections": [12, 10, 10], "mrope_interleaved": 1}
    return library.Qwen3VLTextModel(config), {"position_ids": image_positions()}, node


def gemma3(library, window=40):
    text = SHAPE | {
        "layer_types": ["sliding_attention" if window > 0 else "full_attention"],
        "sliding_window": abs(window),
        "query_pre_attn_scalar": 100,
        "rope_parameters": {"sliding_attention": ROPE, "full_attention": ROPE},
    }
    vision = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = library.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    in_image = np.zeros((1, TOKENS), np.int64)
    in_image[0, slice(*IMAGE)] = 1
    node = {"qk_norm_shift": 1.0, "scale": 0.1, "local_window_size": window}
    return library.Gemma3Model(config), {"token_type_ids": in_image}, node


def gemma3_global(library):
    return gemma3(library, window=-1)


@functools.cache
def capture(family):
    """Run a model of one layer. Return our inputs and attributes, and the module's result."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, arguments, attributes = family(pytest.importorskip("transformers"))
    module = getattr(model, "language_model", model).eval().layers[0].self_attn
    inputs, results = {}, []
    for name in ("query", "key", "value"):
        getattr(module, f"{name[0]}_proj").register_forward_hook(
            lambda _, __, output, name=name: inputs.update({name: output.numpy()})
        )
    module.o_proj.register_forward_pre_hook(lambda _, args: results.append(args[0].numpy()))
    with torch.no_grad():
        for side in "qk" if hasattr(module, "q_norm") else "":
            weight = getattr(module, f"{side}_norm").weight
            inputs[f"{side}_norm_weight"] = weight.add_(torch.rand(SIZE)).numpy()
        tensors = {name: torch.from_numpy(x) for name, x in arguments.items()}
        model(input_ids=torch.randint(1, 32, (1, TOKENS)), use_cache=False, **tensors)

    pairs = sum(attributes.get("mrope_sections", [SIZE // 2]))
    angles = np.arange(TOKENS)[:, None] * THETA ** (-np.arange(pairs) / pairs)
    inputs |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
    if "position_ids" in arguments:
        inputs["position_ids"] = arguments["position_ids"]
    else:
        inputs["bidirectional_spans"] = ints([[IMAGE]])
    attributes |= {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1}
    return inputs, attributes, results[0]


def generate(inputs, attributes, dtype, run):
    """The prompt, then a token at a time on a growing cache."""
    inputs = {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in inputs.items()}
    empty = np.zeros((1, KV_HEADS, 0, SIZE), dtype)
    results, outputs = {"present_key": empty, "present_value": empty}, []
    for start, end in zip([0, *range(PROMPT, TOKENS)], range(PROMPT, TOKENS + 1)):
        step = inputs | {name: inputs[name][:, start:end] for name in ("query", "key", "value")}
        step |= {"past_key": results["present_key"], "past_value": results["present_value"]}
        step |= {"seqlens_k": ints([end - 1]), "total_sequence_length": ints(end)}
        if "position_ids" in step:
            step["position_ids"] = step["position_ids"][..., start:end]
        cache = (1, KV_HEADS, end, SIZE), dtype
        shapes = {"output": ((1, end - start, HEADS * SIZE), dtype)}
        shapes |= {"present_key": cache, "present_value": cache}
        results = run(Node("GroupQueryAttention", step, attributes, shapes))
        outputs.append(wide(results["output"]))
    return np.concatenate(outputs, axis=1)


FAMILIES = (qwen3_5, qwen2_vl, qwen3_vl, gemma3, gemma3_global)


def test_one_node_is_the_attention_module(device):
    """One test for all families, so that one worker pays for importing transformers."""
    for family in FAMILIES:
        inputs, attributes, expected = capture(family)
        run = functools.partial(generate, inputs, attributes)
        exact = run(np.float64, Node.reference)
        # The module computes its rotary angles in fp32.
        assert mismatch(family.__name__, exact, expected, 1e-4, "seq tok ch") is None
        for name, dtype in DTYPES.items():
            got = run(dtype, lambda node: Binding(node, node.session(device), device).run())
            plain = run(dtype, functools.partial(Node.reference, precision=dtype))
            limit = tolerance(exact, plain, dtype)
            assert mismatch(f"{family.__name__} {name}", got, exact, limit, "seq tok ch") is None


def autograd(case, inputs, output_grad):
    """The gradients of a plain float64 attention over the blocks."""
    torch = pytest.importorskip("torch")
    names = ("query", "key_cache", "value_cache")
    query, *caches = leaves = [torch.tensor(wide(inputs[n]), requires_grad=True) for n in names]
    heads, kv_heads = case.heads
    outputs = []
    for b, (past, count) in enumerate(case.lengths):
        keys, rows = torch.arange(past + count), torch.arange(past, past + count)[:, None]
        blocks = torch.tensor(inputs["block_table"][b]).long()[keys // case.block]
        k, v = (
            x[blocks, keys % case.block].repeat_interleave(heads // kv_heads, 1) for x in caches
        )
        q = query[slice(*offsets(case.counts)[b : b + 2])].unflatten(1, (heads, -1))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (case.scale or case.dim**-0.5)
        if case.softcap:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        hidden = keys > rows + (0 if case.causal else case.right_window)
        if case.window > 0:
            hidden |= keys <= rows - case.window
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v).flatten(1) * case.output_scale)
    gradients = torch.autograd.grad(torch.cat(outputs), leaves, torch.tensor(wide(output_grad)))
    return {f"{name}_grad": x.numpy() for name, x in zip(names, gradients)}


STEP = ((40, 70), (16, 9), (100, 1))
GRADIENTS = [
    Case("paged", STEP, "bf16", heads=(6, 2), shared_blocks=True),
    Case("paged", STEP, "fp16", window=33, softcap=2.0, scale=0.25, shared_blocks=True),
    Case("paged", STEP, "fp32", causal=False, right_window=5, v_dim=24, output_scale=0.5),
]


def test_forward_then_backward_equals_autograd(device):
    for case in GRADIENTS:
        forward, dtype = build(case.but(read_only=True, lse=True)), DTYPES[case.dtype]
        results = forward.run(device)
        output_grad = (
            np.random.default_rng(0).standard_normal(results["output"].shape).astype(dtype)
        )
        expected = autograd(case, forward.inputs, output_grad)
        exact = gradient_node(forward, output_grad, forward.reference()).reference()
        plain = gradient_node(forward, output_grad, forward.reference(precision=dtype))
        plain = plain.reference(precision=dtype)
        for name, got in gradient_node(forward, output_grad, results).run(device).items():
            np.testing.assert_allclose(exact[name], expected[name], atol=1e-11)
            limit, axes = (
                tolerance(expected[name], plain[name], dtype),
                " ".join("abcd"[: got.ndim]),
            )
            assert mismatch(name, got, expected[name], limit, axes) is None, case
