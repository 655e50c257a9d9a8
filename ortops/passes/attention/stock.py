"""The limits of ONNX Runtime's own GroupQueryAttention."""

from __future__ import annotations

import onnx_ir as ir

from ortops.passes.attention.block import Block, Form
from ortops.passes.graph.flow import Unproven


def require_expressible(block: Block) -> None:
    seen, head_size = block.visibility, block.query.head_size
    if block.form is Form.READ_ONLY or seen.spans:
        raise Unproven("the stock operator has only a sequence's own keys, and no spans")
    if block.value.head_size != head_size:
        raise Unproven("the stock operator needs K and V of one head size")
    if head_size % 8:
        raise Unproven(f"the stock operator needs a head size divisible by 8, not {head_size}")
    if not seen.causal and (seen.window or seen.ahead):
        raise Unproven("the stock operator has no window without causality")


def refusals(block: Block) -> tuple[str, ...]:
    """What ONNX Runtime 1.32's kernels will not run of the block's node."""
    biased = block.visibility.padding is not None or bool(block.bias)
    counts_queries = block.caches is not None and block.visibility.causal
    found = {
        "the stock CUDA kernel has no fp32": block.dtype == ir.DataType.FLOAT,
        "the stock CPU kernel has no bf16": block.dtype == ir.DataType.BFLOAT16,
        "the stock CUDA kernel refuses sinks with a padding bias": (
            biased and block.sinks is not None
        ),
        "the stock CUDA kernel refuses heads over 512": block.query.head_size > 512,
        "ONNX Runtime 1.30 and older refuse the query_seqlens input": counts_queries,
        "the stock kernels refuse several new tokens on a past in a batch of more than one": (
            not counts_queries and block.in_step
        ),
    }
    return tuple(refusal for refusal, applies in found.items() if applies)
