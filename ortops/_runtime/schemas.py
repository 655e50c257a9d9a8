"""The operators' inputs, outputs and attributes by name, and how they compare with ORT's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ortops._errors import OrtopsError

if TYPE_CHECKING:
    import onnx_ir as ir

_ATTENTION = (
    "num_heads kv_num_heads scale softcap local_window_size right_window_size output_scale "
    "batch_invariant "
)
_CACHED = (
    "do_rotary rotary_interleaved mrope_sections mrope_interleaved gated_query qk_norm_epsilon "
    "q_norm_epsilon k_norm_epsilon qk_norm_shift k_quant_type v_quant_type "
)
# A kernel asks for its attributes one by one, so the library cannot list them as it does inputs.
_ATTRIBUTES = {
    "GroupQueryAttention": _ATTENTION
    + _CACHED
    + "causal sliding_window_cache smooth_softmax qk_output kv_cache_bit_width",
    "PagedAttention": _ATTENTION
    + _CACHED
    + "is_causal rotary_offset k_cache_dtype v_cache_dtype k_group_size v_group_size "
    "kv_cache_layout v_head_size fp8_compute",
    "RaggedAttention": _ATTENTION + "is_causal",
    "MergeAttention": "",
    "SampleTokens": "",
    "PagedAttentionGrad": _ATTENTION + "is_causal",
}
OVERRIDDEN = ("GroupQueryAttention", "PagedAttention")


@dataclass(frozen=True)
class Schema:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: frozenset[str]


def attributes_of(operator: str) -> frozenset[str]:
    """The attributes that our kernel reads."""
    return frozenset(_ATTRIBUTES[operator].split())


def refuse_unknown_attributes(model: "ir.Model") -> None:
    """Raise if a node that our kernels would run has an attribute that they would ignore.

    That covers our own nodes and the stock ones that we replace, in subgraphs and functions too.
    """
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            ours = node.domain == "ortops" and node.op_type in _ATTRIBUTES
            if not ours and not (node.domain == "com.microsoft" and node.op_type in OVERRIDDEN):
                continue
            if unknown := sorted(set(node.attributes) - attributes_of(node.op_type)):
                raise OrtopsError(
                    f"the {node.op_type} node '{node.name or node.outputs[0].name}' has "
                    f"{', '.join(_named('attribute', unknown))}, which ortops lacks"
                )


def stock_schemas() -> list[Schema]:
    """The installed ONNX Runtime's schemas of the operators that the override replaces."""
    from onnxruntime.capi import _pybind_state

    # Builds without the schema bindings have nothing to compare; the kernel still logs a warning.
    if not hasattr(_pybind_state, "get_all_operator_schema"):
        return []
    return [
        Schema(
            schema.name,
            tuple(parameter.name for parameter in schema.inputs),
            tuple(parameter.name for parameter in schema.outputs),
            frozenset(schema.attributes),
        )
        for schema in _pybind_state.get_all_operator_schema()
        if schema.domain == "com.microsoft" and schema.name in OVERRIDDEN
    ]


def find_gaps(signatures: Mapping[str, Mapping[str, Sequence[str]]]) -> list[str]:
    """A sentence for each of ONNX Runtime's two operators that has something ours lacks.

    `signatures` has the `inputs` and `outputs` of our operators, as the library lists them.
    """
    gaps = []
    for stock in stock_schemas():
        ours = signatures[stock.name]
        missing = [
            *_named("input", _misplaced(stock.inputs, ours["inputs"])),
            *_named("output", _misplaced(stock.outputs, ours["outputs"])),
            *_named("attribute", sorted(stock.attributes - attributes_of(stock.name))),
        ]
        if missing:
            gaps.append(
                f"this ONNX Runtime's {stock.name} has {', '.join(missing)}, which ortops lacks: "
                "a node that uses such an input or output fails to load, and such an attribute "
                "is ignored"
            )
    return gaps


def _misplaced(theirs: Iterable[str], ours: Sequence[str]) -> list[str]:
    return [name for index, name in enumerate(theirs) if name not in ours[index : index + 1]]


def _named(kind: str, names: Iterable[str]) -> list[str]:
    return [f"{kind} '{name}'" for name in names]
