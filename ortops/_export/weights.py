"""Gives weights the layout that their operators read, one at a time as they are written."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir
import torch

from ortops._export.experts import CONCATENATED, INTERLEAVED
from ortops._export.repeats import MARKERS
from ortops.passes.graph.flow import attribute, operand

_GATE_UP_INPUTS = (2, 3)  # MoE's first weights and their bias


@contextlib.contextmanager
def weights_as_inputs(graph: ir.Graph) -> Iterator[None]:
    """Hide weights from the optimizer, which would copy matrices and fold a template's weights."""
    hidden = {
        value: value.const_value
        for value in graph.initializers.values()
        if len(value.shape or ()) > 1 or any(node.domain == MARKERS for node in value.consumers())
    }
    for value in hidden:
        del graph.initializers[str(value.name)]
        value.const_value = None
        graph.inputs.append(value)
    yield
    for value, tensor in hidden.items():
        graph.inputs.remove(value)
        value.const_value = tensor
        graph.register_initializer(value)


def arrange_weights(graph: ir.Graph) -> None:
    for node in list(graph):
        weight = operand(node, 0)
        # A tied weight is stored once, and ORT transposes it when it loads the model.
        if node.op_type == "Transpose" and weight and _is_private(weight):
            _fold_transpose(weight, node)
        elif node.op_type == "MoE" and attribute(node, "swiglu_fusion") == CONCATENATED:
            _interleave_experts(node)


def _is_private(value: ir.Value) -> bool:
    return value.is_initializer() and len(value.uses()) == 1


def _fold_transpose(weight: ir.Value, node: ir.Node) -> None:
    order = attribute(node, "perm")
    shape = [(weight.shape or ())[axis] for axis in order]
    _rearrange(weight, lambda tensor: tensor.permute(order), shape)
    node.replace_input_with(0, None)
    node.outputs[0].replace_all_uses_with(weight)


def _interleave_experts(node: ir.Node) -> None:
    """The CPU's MoE reads gate and up rows only in turns."""
    node.attributes.add(ir.AttrInt64("swiglu_fusion", INTERLEAVED))
    for weight in filter(None, (operand(node, index) for index in _GATE_UP_INPUTS)):
        _rearrange(weight, lambda x: x.unflatten(1, (2, -1)).transpose(1, 2), weight.shape or ())


def _rearrange(
    weight: ir.Value,
    move: Callable[[torch.Tensor], torch.Tensor],
    shape: Sequence[int | ir.SymbolicDim] | ir.Shape,
) -> None:
    source, shape = weight.const_value, ir.Shape(shape)
    assert source is not None

    def compute() -> ir.TensorProtocol:
        array = source.numpy()
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # NumPy transposes slowly
        return ir.Tensor(move(bits).contiguous().numpy().view(array.dtype).reshape(shape.numpy()))

    weight.const_value = ir.LazyTensor(compute, source.dtype, shape, name=weight.name)
    weight.shape = shape
