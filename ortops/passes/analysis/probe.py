"""Runs stretches of a graph on small made-up tensors, without touching its weights."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.abstract import SMALL, infer_outputs
from ortops.passes.analysis.evaluator import Kernel, run, widen
from ortops.passes.analysis.interface import Interface, Sizes, axis_length
from ortops.passes.analysis.value import UNKNOWN, AbstractValue, Shape
from ortops.passes.graph.files import read_tensor
from ortops.passes.graph.flow import SHAPE_READS, Flow, Unproven, attribute, operands, subgraphs

Arrays = Mapping[ir.Value, np.ndarray]
MAX_ELEMENTS = 1 << 27
_MAX_KEPT = 1 << 20
_MAX_ID = 16  # made-up token and position ids stay within any table
_SEARCHES = frozenset({"Compress", "NonZero", "Unique"})


class Tracer:
    """What all probes of one graph share. Like nodes of every layer are inferred only once."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.steps = [node for node in flow.nodes if not _is_literal(node)]
        self._kernels: dict[ir.Node, Kernel] = {}
        self._operands: dict[ir.Node, list[ir.Value]] = {}
        self._literals: dict[ir.Value, AbstractValue] = {}
        self._outputs: dict[tuple[Kernel, tuple[AbstractValue, ...]], list[AbstractValue]] = {}

    def kernel(self, node: ir.Node) -> Kernel:
        if node not in self._kernels:
            self._kernels[node] = Kernel.of(node, self.flow.model.opset_imports)
        return self._kernels[node]

    def literal(self, value: ir.Value) -> AbstractValue:
        if value not in self._literals:
            tensor, abstract = literal(value), UNKNOWN
            if tensor is not None:
                abstract = AbstractValue(tensor.dtype, tuple(tensor.shape.numpy()))
                numeric = tensor.dtype != ir.DataType.STRING and tensor.dtype.bitwidth >= 8
                if numeric and tensor.size <= SMALL and not self.flow.sources(value):
                    abstract = AbstractValue.of(read_tensor(tensor), tensor.dtype)
            self._literals[value] = abstract
        return self._literals[value]

    def step(self, node: ir.Node, abstracts: dict[ir.Value, AbstractValue]) -> None:
        """Add the node's outputs to `abstracts`."""
        if node not in self._operands:
            self._operands[node] = operands(node)
        inputs = tuple([abstracts.get(v) or self.literal(v) for v in self._operands[node]])
        if node.op_type in ("If", "Loop", "Scan"):
            outputs = self._branch(node, inputs[0], abstracts) if node.op_type == "If" else []
            abstracts.update(zip(node.outputs, outputs))
            return
        kernel = self.kernel(node)
        if (key := (kernel, inputs)) not in self._outputs:
            self._outputs[key] = infer_outputs(kernel, inputs)
        present = (value for value, named in zip(node.outputs, kernel.outputs) if named)
        abstracts.update(zip(present, self._outputs[key]))

    def _branch(
        self, node: ir.Node, condition: AbstractValue, abstracts: dict[ir.Value, AbstractValue]
    ) -> list[AbstractValue]:
        results = []
        for graph in (
            subgraphs(node) if condition.data is None else [_taken(node, condition.array())]
        ):
            for child in graph:
                if not _is_literal(child):
                    self.step(child, abstracts)
            results.append([abstracts.get(v) or self.literal(v) for v in graph.outputs])
        return [
            a if a == b else AbstractValue(a.dtype, a.shape if a.shape == b.shape else None)
            for a, b in zip(results[0], results[-1])
        ]


def _is_literal(node: ir.Node) -> bool:
    return node.op_type == "Constant" and not node.domain


def literal(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind a Constant node or an initializer, which may be only a default."""
    if (node := value.producer()) is None:
        return value.const_value
    if not _is_literal(node) or "sparse_value" in node.attributes:
        return None
    tensor: ir.TensorProtocol | None = attribute(node, "value")  # the usual case, and much quicker
    return ir.convenience.get_const_tensor(value) if tensor is None else tensor


def _taken(node: ir.Node, condition: np.ndarray) -> ir.Graph:
    branch: ir.Graph = attribute(node, "then_branch" if condition.all() else "else_branch")
    return branch


class Probe:
    """One imagined step of the model: its sizes, and made-up inputs.

    Masks, positions and rotary tables are computed as the model would. Activations are not:
    a caller seeds the ones at which its stretch begins.
    """

    def __init__(self, tracer: Tracer, interface: Interface, sizes: Sizes) -> None:
        self.tracer, self.interface, self.sizes = tracer, interface, interface.fit(sizes)
        self.random = np.random.default_rng(self.sizes)
        self._abstracts = {
            value: AbstractValue(
                value.dtype or ir.DataType.UNDEFINED, interface.shape(value, self.sizes)
            )
            for value in interface.axes
        }
        self._traced = 0
        self._fed: Arrays = {}
        self._steady: dict[ir.Value, np.ndarray] = {}

    @property
    def fed(self) -> Arrays:
        return self._fed

    def feed(self, inputs: Arrays) -> None:
        """Use these values from now on, and make up the other graph inputs afresh."""
        self._fed, self._steady = dict(inputs), {}

    def reread(self, interface: Interface, changed: ir.Value) -> None:
        """Go on with a reading that differs in one input, tracing again from its first use."""
        steps, order = self.tracer.steps, self.tracer.flow.order
        self.interface, shape = interface, interface.shape(changed, self.sizes)
        self._abstracts[changed] = self._abstracts[changed]._replace(shape=shape)
        first = min(order.get(node, 0) for node in changed.consumers())
        while self._traced and order[steps[self._traced - 1]] >= first:
            self._traced -= 1
            for value in steps[self._traced].outputs:
                self._abstracts.pop(value, None)

    def abstract(self, value: ir.Value) -> AbstractValue:
        node, steps, flow = value.producer(), self.tracer.steps, self.tracer.flow
        if value not in self._abstracts and node is not None and not _is_literal(node):
            end = flow.order.get(node, len(flow.order))
            while self._traced < len(steps) and flow.order[steps[self._traced]] <= end:
                self.tracer.step(steps[self._traced], self._abstracts)
                self._traced += 1
                for recover in (self._trust_declared, self._count_found, self._assume_tokens):
                    recover(steps[self._traced - 1])
        return self._abstracts.get(value) or self.tracer.literal(value)

    def _trust_declared(self, node: ir.Node) -> None:
        """Behind an operator that has no shape rule, the file's word is all there is."""
        for value in node.outputs if node.domain or node.op_type in ("Loop", "Scan") else ():
            if value.dtype is not None and self._abstracts.get(value, UNKNOWN) == UNKNOWN:
                shape = self.interface.declared_shape(value, self.sizes)
                self._abstracts[value] = AbstractValue(value.dtype, shape)

    def _assume_tokens(self, node: ir.Node) -> None:
        """Where shapes are lost, go by the file, or take a linear layer's input for tokens."""
        if (tokens := self.interface.assumed_tokens) is None:
            return
        flow = self.tracer.flow
        for value in node.outputs:
            if self._abstracts.get(value, UNKNOWN).shape is not None:
                continue
            if value.dtype is not None:
                shape = self.interface.declared_shape(value, self.sizes)
                self._abstracts[value] = AbstractValue(value.dtype, shape)
            for reader in flow.readers[value]:
                if reader.inputs[0] is value and (row := self._row_read_by(reader)):
                    rows = axis_length(tokens, self.sizes)
                    lead = (rows,) if len(value.shape or ()) == 2 else (self.sizes.batch, rows)
                    self._abstracts[value] = AbstractValue(row[0], (*lead, row[1]))

    def _row_read_by(self, node: ir.Node) -> tuple[ir.DataType, int] | None:
        """The type and width of a linear layer's input."""
        if node.op_type == "MatMulNBits":
            return self.tracer.literal(operands(node)[2]).dtype, attribute(node, "K")
        dtype, shape, _ = self.tracer.literal(operands(node)[-1])
        return (dtype, shape[0]) if node.op_type == "MatMul" and shape and len(shape) == 2 else None

    def _count_found(self, node: ir.Node) -> None:
        """A shape that follows elements is known, unless they come from an input."""
        if node.op_type not in _SEARCHES or self.tracer.flow.sources(value := node.outputs[0]):
            return
        shapes = [self.abstract(source).shape for source in operands(node)]
        if all(shape is not None and math.prod(shape) <= _MAX_KEPT for shape in shapes):
            with contextlib.suppress(Unproven):
                self._abstracts[value] = self._abstracts[value]._replace(
                    shape=self.steady(value).shape
                )

    def shape(self, value: ir.Value) -> Shape:
        if (shape := self.abstract(value).shape) is None:
            raise Unproven(f"the shape of '{value.name}' cannot be derived")
        return shape

    def is_activation(self, value: ir.Value) -> bool:
        return bool(self.tracer.flow.sources(value) & self.interface.content)

    def noise(self, value: ir.Value) -> np.ndarray:
        """Random elements of the value's shape and kind."""
        dtype, shape = widen(self.abstract(value).dtype), self._affordable(value)
        if dtype == ir.DataType.BOOL:
            return np.asarray(self.random.random(shape) < 0.7)
        if dtype.is_floating_point():
            return self.random.standard_normal(shape, np.float32).astype(dtype.numpy(), copy=False)
        return self.random.integers(min(_MAX_ID, self.sizes.total), size=shape).astype(
            dtype.numpy()
        )

    def _affordable(self, value: ir.Value) -> Shape:
        if math.prod(shape := self.shape(value)) > MAX_ELEMENTS:
            raise Unproven(f"'{value.name}' is too large to probe")
        return shape

    def evaluate(
        self, targets: Sequence[ir.Value], seeds: Arrays | None = None
    ) -> list[np.ndarray]:
        """The elements of `targets`. They may belong to new nodes that are in no graph yet."""
        known, flow = dict(seeds or {}), self.tracer.flow

        def find(value: ir.Value) -> np.ndarray | None:
            if value not in known and flow.knows(value) and not self.is_activation(value):
                return self.steady(value)
            return known.get(value)

        return self._compute(targets, known, find)

    def steady(self, value: ir.Value) -> np.ndarray:
        """The elements of a value that no seed affects."""
        return self._compute([value], self._steady, self._steady.get)[0]

    def _compute(
        self,
        targets: Sequence[ir.Value],
        known: dict[ir.Value, np.ndarray],
        find: Callable[[ir.Value], np.ndarray | None],
    ) -> list[np.ndarray]:
        stack, large = list(targets), []
        while stack:
            value, node = stack[-1], stack[-1].producer()
            if (found := find(value)) is None and (found := self._given(value)) is None:
                assert node is not None
                needed = self._needs(node, value, known)
                if missing := [source for source in needed if source not in known]:
                    stack += missing
                    continue
                known.update(self._run(node, value, [known[source] for source in needed]))
                found = known[value]
            known[stack.pop()] = found
            if found.size > _MAX_KEPT and not value.is_graph_input():
                large.append(value)
        results = [known[target] for target in targets]
        for value in large:
            known.pop(value, None)
        return results

    def _given(self, value: ir.Value) -> np.ndarray | None:
        """The elements of a value that needs no other."""
        flow = self.tracer.flow
        if value in self.fed:
            return self.fed[value]
        if flow.knows(value) and (abstract := self.abstract(value)).data is not None:
            return abstract.array()
        if (tensor := literal(value)) is not None:
            if tensor.size > MAX_ELEMENTS:
                raise Unproven(f"the constant '{value.name}' is too large to probe")
            return read_tensor(tensor)
        node = value.producer()
        if node is None:
            return self.noise(value)
        if node.op_type in SHAPE_READS and (whole := self.abstract(operands(node)[0])).shape:
            return infer_outputs(self.tracer.kernel(node), [whole])[0].array()
        if flow.knows(value) and self.abstract(value).shape is not None:
            self._affordable(value)
        return None

    def _needs(self, node: ir.Node, value: ir.Value, known: Arrays) -> list[ir.Value]:
        inputs = operands(node)
        if node.op_type == "If" and inputs[0] in known:
            return [_taken(node, known[inputs[0]]).outputs[node.outputs.index(value)]]
        if node.op_type in ("Loop", "Scan"):
            raise Unproven(f"a {node.op_type} cannot be probed")
        return inputs[:1] if node.op_type == "CastLike" else inputs

    def _run(self, node: ir.Node, value: ir.Value, arrays: list[np.ndarray]) -> Arrays:
        if node.op_type == "If":
            return {value: arrays[0]}
        if node.op_type == "CastLike":
            return {value: arrays[0].astype(widen(self.abstract(value).dtype).numpy())}
        outputs = run(self.tracer.kernel(node), arrays)
        return dict(zip((output for output in node.outputs if output.name), outputs))
