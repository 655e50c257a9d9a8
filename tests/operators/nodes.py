"""One operator node with its input values: as an ONNX model, on a device, or in the reference."""

from dataclasses import dataclass, replace

import numpy as np
from devices import Buffer, open_session
from onnx import helper

from ortops import reference

# Inputs and outputs in order. Stated here a second time on purpose: the indices are public API.
SIGNATURES = {
    "GroupQueryAttention": (
        "query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache "
        "position_ids attention_bias head_sink k_scale v_scale q_norm_weight k_norm_weight "
        "query_seqlens key_mask bidirectional_spans query_starts",
        "output present_key present_value output_qk lse",
    ),
    "PagedAttention": (
        "query key value key_cache value_cache cumulative_sequence_length past_seqlens block_table "
        "cos_cache sin_cache slot_mapping head_sink q_norm_weight k_norm_weight k_scale v_scale "
        "attention_metadata position_ids bidirectional_spans kv_seqlens k_group_params "
        "v_group_params q_scale out_scale rope_cache",
        "output key_cache_out value_cache_out lse k_group_params_out v_group_params_out "
        "rope_cache_out",
    ),
    "RaggedAttention": (
        "query key value cumulative_query_length cumulative_key_length query_starts",
        "output lse",
    ),
    "MergeAttention": ("output_a lse_a output_b lse_b", "output lse"),
    "PagedAttentionGrad": (
        "output_grad query key_cache value_cache cumulative_sequence_length past_seqlens "
        "block_table kv_seqlens output lse",
        "query_grad key_cache_grad value_cache_grad",
    ),
    "SampleTokens": ("logits temperature top_p top_k seed position", "tokens logprobs"),
}
REFERENCES = {
    "GroupQueryAttention": reference.group_query_attention,
    "PagedAttention": reference.paged_attention,
    "RaggedAttention": reference.ragged_attention,
    "MergeAttention": reference.merge_attention,
    "PagedAttentionGrad": reference.paged_attention_grad,
    "SampleTokens": reference.sample_tokens,
}
HOST_INPUTS = ("total_sequence_length", "attention_metadata")
# Each cache output, and the input that it updates.
CACHES = {"present_key": "past_key", "present_value": "past_value"} | {
    f"{name}_out": name
    for name in ("key_cache", "value_cache", "k_group_params", "v_group_params", "rope_cache")
}


def ints(values):
    return np.array(values, np.int32)


def _without_none(mapping):
    return {name: value for name, value in mapping.items() if value is not None}


@dataclass(frozen=True)
class Node:
    op: str
    inputs: dict  # name: array
    attributes: dict
    outputs: dict  # name: (shape, dtype)
    in_place: bool = False  # each cache output is bound to the buffer of its input
    domain: str = "ortops"

    def with_inputs(self, **changes):
        """None removes one."""
        return replace(self, inputs=_without_none(self.inputs | changes))

    def with_attributes(self, **changes):
        return replace(self, attributes=_without_none(self.attributes | changes))

    def with_outputs(self, **changes):
        return replace(self, outputs=_without_none(self.outputs | changes))

    def reference(self, **precision):
        return REFERENCES[self.op](**self.inputs, **self.attributes, **precision)

    def proto(self):
        def in_order(signature, used):
            names = signature.split()
            last = max(map(names.index, used))
            return [name if name in used else "" for name in names[: last + 1]]

        inputs, outputs = map(in_order, SIGNATURES[self.op], (self.inputs, self.outputs))
        return helper.make_node(self.op, inputs, outputs, domain=self.domain, **self.attributes)

    def model(self):
        """A model of this node alone, which takes any sizes."""
        inputs = [value_info(name, x.dtype, x.ndim) for name, x in self.inputs.items()]
        if self.domain != "ortops":  # ORT's inference refuses a packed query of unknown width
            query = inputs[list(self.inputs).index("query")]
            query.type.tensor_type.shape.dim[-1].dim_value = self.inputs["query"].shape[-1]
        outputs = [value_info(name, t, len(shape)) for name, (shape, t) in self.outputs.items()]
        return make_model([self.proto()], inputs, outputs, self.domain)

    def session(self, device, **options):
        return open_session(self.model(), device, library=self.domain == "ortops", **options)

    def run(self, device, **options):
        return Binding(self, self.session(device, **options), device).run()


def value_info(name, dtype, rank):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, None if rank is None else [None] * rank)


def make_model(nodes, inputs, outputs, domain="ortops"):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(domain, 1)]
    graph = helper.make_graph(nodes, "attention", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class Binding:
    """A node's tensors at fixed addresses, bound to a session. Inputs may be given as Buffers."""

    def __init__(self, node, session, device):
        self.session, self.io = session, session.io_binding()
        self.inputs, self.outputs = {}, {}
        for name, x in node.inputs.items():
            where = "cpu" if name in HOST_INPUTS else device
            self.inputs[name] = x if isinstance(x, Buffer) else Buffer.of(where, x)
            self.inputs[name].bind(self.io.bind_input, name)
        for name, (shape, dtype) in node.outputs.items():
            shared = self.inputs.get(CACHES.get(name)) if node.in_place else None
            self.outputs[name] = shared or Buffer(device, shape, dtype)
            self.outputs[name].bind(self.io.bind_output, name)

    def write(self, **inputs):
        for name, x in inputs.items():
            assert x.shape == self.inputs[name].shape, name
            self.inputs[name].write(x)

    def launch(self, run_options=None):
        self.session.run_with_iobinding(self.io, run_options)

    def read(self):
        return {name: buffer.read() for name, buffer in self.outputs.items()}

    def run(self):
        self.launch()
        return self.read()
