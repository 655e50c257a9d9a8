"""Data flow in an onnx-ir graph: what each value is computed from, and who reads it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

OURS, STOCK = "ortops", "com.microsoft"
_OVERRIDES_SINCE = 4  # before this IR version, every initializer had to be listed as an input

SHAPE_READS = frozenset({"Shape", "Size"})
PRODUCTS = frozenset({"MatMul", "Einsum", "FusedMatMul"})
PROJECTIONS = PRODUCTS | {"Gemm", "MatMulNBits", "MatMulInteger", "Conv"}
#: Operators that keep their first input's elements, in order.
RESHAPES = frozenset({"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
#: Operators that select, repeat or reorder elements, and do no arithmetic.
MOVES = RESHAPES | {
    *("Concat", "Expand", "Slice", "Split", "Tile", "Transpose"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
}


class Unproven(Exception):
    """A step of recognition failed. The message is the reason that the user is given."""


def label(node: ir.Node) -> str:
    """What reports call the node."""
    return node.name or node.outputs[0].name or node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def is_grouped_attention(node: ir.Node) -> bool:
    return node.op_type == "GroupQueryAttention" and node.domain in (OURS, STOCK)


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the values that its subgraphs capture."""
    values = operands(node)
    for graph in subgraphs(node):
        inner = [*(value for child in graph for value in reads(child)), *graph.outputs]
        values += [value for value in inner if value.graph is not graph]
    return values


def contents_read(node: ir.Node) -> list[ir.Value]:
    """The values whose elements the node reads, as opposed to their shape or type."""
    if node.op_type in SHAPE_READS:
        return []
    return operands(node)[:1] if node.op_type == "CastLike" else reads(node)


def upstream(
    values: Iterable[ir.Value], follow: Callable[[ir.Node], Iterable[ir.Value]] = contents_read
) -> list[ir.Value]:
    """`values` and all that `follow` leads to from their producers, nearest first."""
    seen = dict.fromkeys(values)
    queue = list(seen)
    for value in queue:
        if (node := value.producer()) is not None:
            for source in follow(node):
                if source not in seen:
                    seen[source] = None
                    queue.append(source)
    return queue


def unprojected(values: Iterable[ir.Value]) -> list[ir.Value]:
    """What flows into `values` without passing a product: for scores, their masks and biases."""
    return upstream(values, lambda node: [] if node.op_type in PROJECTIONS else contents_read(node))


def scopes(
    graph: ir.Graph, parents: Sequence[ir.Node] = ()
) -> Iterator[tuple[ir.Graph, Sequence[ir.Node]]]:
    """Each graph, outermost first, with the control-flow nodes that enclose it."""
    yield graph, parents
    for node in list(graph):
        for child in subgraphs(node) if node.graph is graph else ():
            yield from scopes(child, (*parents, node))


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Let everything that reads `old` read `new`. A graph output keeps its name and type."""
    if old.is_graph_output():
        name, old.name = old.name, f"{old.name}/replaced"
        new.name, new.type, new.shape = name, old.type, old.shape
    elif new.type is None and new.shape is None:  # ORT's own fusions downstream go by these
        new.type, new.shape = old.type, old.shape
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def remove_dead_code(graph: ir.Graph) -> None:
    """Drop the nodes and initializers that no output needs, and restore topological order."""

    def sweep(scope: ir.Graph) -> None:
        dead = []
        for node in reversed(scope):
            used = any(value.uses() or value.is_graph_output() for value in node.outputs)
            for child in subgraphs(node):
                if not used:
                    child.outputs.clear()
                sweep(child)
            if not used:
                dead.append(node)
                for index in range(len(node.inputs)):
                    node.replace_input_with(index, None)
        scope.remove(dead)  # at once: each call takes time in proportion to the graph's outputs
        for name, value in list(scope.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del scope.initializers[name]

    graph.sort()
    sweep(graph)


class Flow:
    """A snapshot of one graph, and of the part of its enclosing graphs that runs before it."""

    def __init__(self, model: ir.Model, graph: ir.Graph, parents: Sequence[ir.Node] = ()) -> None:
        self.model, self.graph = model, graph
        self.inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        self.nodes: list[ir.Node] = []
        for parent in parents:
            assert parent.graph is not None
            siblings = list(parent.graph)
            self.nodes += siblings[: siblings.index(parent)]
        self.nodes += graph
        self.order = {node: index for index, node in enumerate(self.nodes)}
        self.readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        # Sets of graph inputs are bit masks: a deep model has hundreds of them.
        self._sources = {value: 1 << index for index, value in enumerate(self.inputs)}
        # An initializer that is also an input is a default, which any run may replace.
        self._defaults = 1 << len(self.inputs)
        if model.ir_version >= _OVERRIDES_SINCE:
            defaults = (value for value in model.graph.inputs if value.is_initializer())
            self._sources.update(dict.fromkeys(defaults, self._defaults))
        self._sized: set[ir.Value] = set()
        live = set(upstream([*model.graph.outputs, *graph.outputs], reads))
        for node in self.nodes:
            sources, sized = 0, node.op_type in SHAPE_READS or bool(subgraphs(node))
            for value in dict.fromkeys(contents_read(node)):
                self.readers[value] += [node] * (not live.isdisjoint(node.outputs))
                sources |= self._sources.get(value, 0)
                sized |= value in self._sized
            self._sources.update(dict.fromkeys(node.outputs, sources))
            if sized:
                self._sized.update(node.outputs)

    def treat_as_input(self, values: Sequence[ir.Value]) -> int:
        """Make `values` a source of their own, and return its bit."""
        bit = self._defaults << 1
        self._sources.update({value: self.sources(value) | bit for value in values})
        for node in self.nodes if values else ():
            if self.sources(*contents_read(node)) & bit:
                self._sources.update({value: self.sources(value) | bit for value in node.outputs})
        return bit

    def knows(self, value: ir.Value) -> bool:
        return value in self._sources or value.is_initializer()

    def sources(self, *values: ir.Value) -> int:
        """The graph inputs whose elements reach any of `values`, as a bit mask."""
        mask = 0
        for value in values:
            mask |= self._sources.get(value, 0)
        return mask

    def required_sources(self, *values: ir.Value) -> int:
        """Like `sources`, but without the inputs that have a default, as weights may."""
        return self.sources(*values) & ~self._defaults

    def is_constant(self, value: ir.Value) -> bool:
        return not self.sources(value) and value not in self._sized

    def between(self, start: ir.Value, end: ir.Value) -> list[ir.Node]:
        """The nodes that carry the elements of `start` to `end`, in order."""
        origin = start.producer()
        first = -1 if origin is None else self.order[origin]

        def later(node: ir.Node) -> list[ir.Value]:
            return contents_read(node) if self.order[node] > first else []

        producers = {value.producer() for value in upstream([end], later)}
        reached, path = {start}, []
        for node in sorted(filter(None, producers), key=self.order.__getitem__):
            if reached.intersection(contents_read(node)):
                reached.update(node.outputs)
                path.append(node)
        return path
