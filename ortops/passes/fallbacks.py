"""Standard ONNX for operators that ONNX Runtime has on CUDA only, or not at all.

Each is a function inside the model, so one file runs on every device. Those that stand for an
operator of ORT's have its name and signature, and become that operator by a change of domain.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from ortops.passes.graph.flow import STOCK, Unproven, attribute

FALLBACK = "ortops.fallback"
_ON_CUDA = ("MoE", "VarlenCausalConvWithState")

# Row r times the transpose of matrices[ids[r]], for one expert after another.
_GROUPED_MATMUL = """
GroupedMatMul (rows, ids, matrices) => (products) {
    count = Shape <end = 1> (rows)
    width = Shape <start = 1, end = 2> (matrices)
    shape = Concat <axis = 0> (count, width)
    zeros = ConstantOfShape (shape)
    empty = CastLike (zeros, rows)
    experts = Unique (ids)
    trips = Size (experts)
    products = Loop (trips, , empty) <
        body = one_expert (int64 trip, bool more, so_far) => (bool still_more, done) {
            still_more = Identity (more)
            expert = Gather (experts, trip)
            routed = Equal (ids, expert)
            found = NonZero (routed)
            places = Transpose (found)
            inputs = GatherND (rows, places)
            matrix = Gather (matrices, expert)
            outputs = Gemm <transB = 1> (inputs, matrix)
            done = ScatterND (so_far, places, outputs)
        }
    >
}"""

# For GELU, with gate and up rows in turns, normalized routing weights and no biases.
_MOE = """
MoE <k, activation_type, swiglu_fusion, normalize_routing_weights>
(tokens, logits, gate_up, no_bias, down) => (mixed) {
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    axis1 = Constant <value_ints = [1]> ()
    flat = Constant <value_ints = [-1]> ()
    in_pairs = Constant <value_ints = [0, -1, 2]> ()
    k = Constant <value_int: int = @k> ()
    count = Reshape (k, flat)
    wide_logits = Cast <to = 1> (logits)
    best, chosen = TopK (wide_logits, count)
    wide_weights = Softmax (best)
    weights = CastLike (wide_weights, tokens)

    ids = Reshape (chosen, flat)
    routes = Size (ids)
    route = Range (zero, routes, one)
    token = Div (route, k)
    rows = Gather (tokens, token)
    projected = ortops.fallback.GroupedMatMul (rows, ids, gate_up)
    pairs = Reshape (projected, in_pairs)
    gate = Gather <axis = 2> (pairs, zero)
    up = Gather <axis = 2> (pairs, one)
    activated = com.microsoft.FastGelu (gate)
    hidden = Mul (activated, up)
    outputs = ortops.fallback.GroupedMatMul (hidden, ids, down)

    routes_shape = Shape (chosen)
    shape = Concat <axis = 0> (routes_shape, flat)
    by_token = Reshape (outputs, shape)
    weight_rows = Unsqueeze (weights, axis1)
    sums = MatMul (weight_rows, by_token)
    mixed = Squeeze (sums, axis1)
}"""

# `history` holds the rows of all states and then all tokens. Each tap of each token is one of its
# rows: an earlier token, or, before the sequence's start, a row of that sequence's state.
_CONVOLUTION = """
VarlenCausalConvWithState <activation> (x, weight, cumulative, bias, state) => (y, next_state) {
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    first = Constant <value_ints = [0]> ()
    second = Constant <value_ints = [1]> ()
    last = Constant <value_ints = [-1]> ()
    end = Constant <value_ints = [2147483647]> ()
    x_shape = Shape (x)
    tokens = Gather (x_shape, zero)
    batch = Shape <end = 1> (state)
    kept_vector = Shape <start = 2> (state)
    kept = Squeeze (kept_vector)

    state_bkc = Transpose <perm = [0, 2, 1]> (state)
    state_rows = Flatten <axis = 2> (state_bkc)
    history = Concat <axis = 0> (state_rows, x)
    all_kept = Mul (batch, kept)
    bounds = Cast <to = 7> (cumulative)
    bound_column = Unsqueeze (bounds, second)
    starts = Slice (bound_column, first, last)
    ends = Slice (bound_column, second, end)
    sequences = Squeeze (batch)
    numbers = Range (zero, sequences, one)
    number_column = Unsqueeze (numbers, second)
    next_numbers = Add (number_column, one)
    state_ends = Mul (next_numbers, kept)
    # What turns the index of a token before a sequence's start into a row of its state.
    state_shifts = Sub (state_ends, starts)

    index = Range (zero, tokens, one)
    index_row = Unsqueeze (index, first)
    ended = LessOrEqual (ends, index_row)
    ended_ones = Cast <to = 1> (ended)
    ended_count = ReduceSum <keepdims = 0> (ended_ones, first)
    sequence = Cast <to = 7> (ended_count)
    oldest = Neg (kept)
    taps = Range (oldest, one, one)
    index_column = Unsqueeze (index, second)
    sources = Add (index_column, taps)
    own_start = Gather (starts, sequence)
    own_shift = Gather (state_shifts, sequence)
    in_state = Less (sources, own_start)
    shifts = Where (in_state, own_shift, all_kept)
    rows = Add (sources, shifts)
    windows_tkc = Gather (history, rows)
    weight_1kc = Transpose <perm = [1, 2, 0]> (weight)
    terms = Mul (windows_tkc, weight_1kc)
    wide_terms = Cast <to = 1> (terms)
    wide_sums = ReduceSum <keepdims = 0> (wide_terms, second)
    sums = CastLike (wide_sums, x)
    linear = Add (sums, bias)
    ACTIVATION

    kept_taps = Range (oldest, zero, one)
    kept_sources = Add (ends, kept_taps)
    still_in_state = Less (kept_sources, starts)
    kept_shifts = Where (still_in_state, state_shifts, all_kept)
    kept_rows = Add (kept_sources, kept_shifts)
    next_bkc = Gather (history, kept_rows)
    next_state = Transpose <perm = [0, 2, 1]> (next_bkc)
}"""
_SILU = "gate = Sigmoid (linear)  y = Mul (linear, gate)"
_ACTIVATIONS = {"none": "y = Identity (linear)", "silu": _SILU, "swish": _SILU}


def define_fallbacks(model: ir.Model) -> None:
    """Add the functions that the model's nodes call."""
    texts: dict[str, str] = {}
    for node in (node for node in model.graph if node.domain == FALLBACK):
        if node.op_type == "VarlenCausalConvWithState":
            text = _CONVOLUTION.replace("ACTIVATION", _ACTIVATIONS[attribute(node, "activation")])
            if texts.setdefault(node.op_type, text) != text:
                raise Unproven("its convolutions end in different activations")
        else:
            texts["GroupedMatMul"] = _GROUPED_MATMUL
            texts.update({"MoE": _MOE} if node.op_type == "MoE" else {})
    for text in texts.values():
        model.opset_imports.update({FALLBACK: 1, STOCK: 1})
        opsets = f'"": {model.opset_imports[""]}, "{STOCK}": 1, "{FALLBACK}": 1'
        proto = onnx.parser.parse_function(
            f'<domain: "{FALLBACK}", opset_import: [{opsets}]>{text}'
        )
        function = ir.serde.deserialize_function(proto)
        model.functions[function.identifier()] = function


def use_cuda_kernels(model: ir.Model) -> None:
    """Call ORT's own operators in place of their fallbacks. The model then needs CUDA."""
    for node in model.graph:
        if node.domain == FALLBACK and node.op_type in _ON_CUDA:
            node.domain = STOCK
