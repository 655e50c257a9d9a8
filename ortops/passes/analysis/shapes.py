"""Facts that hold at every size, found by comparing probes of different sizes."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortops.passes.analysis.interface import Interface, Sizes
from ortops.passes.analysis.pasts import cached_input, uncast
from ortops.passes.analysis.probe import Probe, Tracer, literal
from ortops.passes.graph.files import read_tensor
from ortops.passes.graph.flow import (
    MOVES,
    SHAPE_READS,
    Flow,
    Unproven,
    contents_read,
    operands,
    subgraphs,
    upstream,
)

# A chunk on a past, another, a decode step and a first prompt.
_NEAR = (Sizes(2, 3, 4), Sizes(3, 5, 6, 17), Sizes(1, 1, 9), Sizes(2, 4, 0))
# A crop or a clamp hides at small sizes, so one probe is as long as the model allows.
_FAR_TOTALS = (1 << 20, 1 << 17, 1 << 15, *(1 << power for power in range(13, 4, -1)))
_FACTORS = (
    *((name,) for name in ("batch", "new", "total", "past", "other")),
    *(("batch", name) for name in ("new", "total", "other")),
)

#: One length in each probe of an analysis.
Lengths = tuple[int, ...]


def is_collapsed(lengths: Lengths) -> bool:
    """Whether a length that varies is 1 in the main probe, which hides the order of axes."""
    return lengths[0] == 1 < max(lengths)


class Dim(NamedTuple):
    """A length as a function of the step's sizes: `scale * product(factors) + offset`."""

    scale: int
    factors: tuple[str, ...]
    offset: int

    def at(self, sizes: Sizes) -> int:
        return self.scale * math.prod(getattr(sizes, name) for name in self.factors) + self.offset

    @property
    def counts_past(self) -> bool:
        return "past" in self.factors or "total" in self.factors


class ShapeAnalysis:
    """A graph, the reading of its inputs that makes its shapes agree, and its probes."""

    def __init__(
        self, flow: Flow, interfaces: Iterable[Interface], landmarks: Sequence[ir.Value]
    ) -> None:
        """`landmarks` are values that have elements in any step that the model can run."""
        self.flow, self.tracer = flow, Tracer(flow)
        #: The analysis of the whole graph, if this one is `focused` on a block.
        self.whole, self._landmarks = self, landmarks
        main, far = self._choose_reading(interfaces)
        self.interface, self.main = main.interface, main
        others = {probe.sizes: probe for probe in map(self.probe, _NEAR[1:])}
        others.pop(main.sizes, None)
        self.near = [main, *(p for p in others.values() if self._lost(p) <= self._lost(main))]
        self.probes = [*self.near, far]
        self._fits: dict[Lengths, Dim | None] = {}
        self._scalars: dict[ir.Value, float | None] = {}
        self._identities: dict[ir.Value, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def _choose_reading(self, interfaces: Iterable[Interface]) -> tuple[Probe, Probe]:
        """The main and far probes of the reading that gives most landmarks a clear shape."""
        best, fewest = None, math.inf
        for main in map(self._fit_pasts, interfaces):
            if (lost := self._lost(main)) >= fewest:
                continue
            far = self._far_probe(main)
            shapes = (
                [p.abstract(value).shape or () for p in (main, far)] for value in self._landmarks
            )
            if (
                faults := lost + sum(any(map(is_collapsed, zip(*pair))) for pair in shapes)
            ) < fewest:
                best, fewest = (main, far), faults
            if not fewest:
                break
        if best is None:
            raise Unproven("no input of a declared rank holds the tokens")
        return best

    def _lost(self, probe: Probe) -> int:
        return sum(not all(probe.abstract(value).shape or [0]) for value in self._landmarks)

    def _fit_pasts(self, interface: Interface) -> Probe:
        """The main probe. A past's heads and channels, if not declared, are its new tokens'."""
        probe = Probe(self.tracer, interface, _NEAR[0])
        for node in self.flow.nodes:
            if node.op_type != "Concat" or probe.abstract(node.outputs[0]).shape is not None:
                continue
            past, new = uncast(cached_input(self.flow, node)), probe.abstract(operands(node)[-1])
            if past in interface.pasts and new.shape is not None:
                probe.reread(probe.interface.with_past(past, new.shape, probe.sizes), past)
        return probe

    def _far_probe(self, main: Probe) -> Probe:
        static = main.interface.static
        for total in _FAR_TOTALS:
            new = static.get("new", total if static.get("past") == 0 else total // 4 + 1)
            far = Probe(self.tracer, main.interface, Sizes(2, new, max(total - new, 0), total // 2))
            if self._lost(far) <= self._lost(main):
                return far
        return main

    def probe(self, sizes: Sizes) -> Probe:
        return Probe(self.tracer, self.interface, sizes)

    def focused(self, probes: Sequence[Probe]) -> ShapeAnalysis:
        """The analysis through other `probes`, whose sizes are those of one block."""
        local = copy.copy(self)
        local.main, local.near, local.probes = probes[0], list(probes[:-1]), list(probes)
        local._fits = {}
        return local

    def finish(self) -> None:
        """Infer all that is left, so that shapes stay known while the graph is rewritten."""
        for probe in self.probes:
            probe.abstract(self.tracer.steps[-1].outputs[0])

    def is_activation(self, value: ir.Value) -> bool:
        return self.main.is_activation(value)

    def dtype(self, value: ir.Value) -> ir.DataType:
        return self.main.abstract(value).dtype

    def sizes(self, name: str) -> Lengths:
        """A field of `Sizes`, in each probe."""
        return tuple(getattr(probe.sizes, name) for probe in self.probes)

    def lengths(self, value: ir.Value) -> tuple[Lengths, ...] | None:
        """The length of each axis in each probe, if all of them are known."""
        shapes = [s for probe in self.probes if (s := probe.abstract(value).shape) is not None]
        known = len(shapes) == len(self.probes) and len(set(map(len, shapes))) == 1
        return tuple(zip(*shapes)) if known else None

    def dims(self, value: ir.Value) -> tuple[Dim, ...] | None:
        """The value's shape at every size, if it follows a simple rule."""
        return None if (lengths := self.lengths(value)) is None else self._fit_each(lengths)

    def elements(self, value: ir.Value) -> tuple[Dim, ...] | None:
        """The elements of a piece of shape arithmetic, if they follow a simple rule."""
        abstracts = [probe.abstract(value) for probe in self.probes]
        first = abstracts[0]
        if any(s.data is None or s.shape != first.shape for s in abstracts):
            return None
        if not first.dtype.is_integer():
            return None
        return self._fit_each(zip(*(s.array().ravel().tolist() for s in abstracts)))

    def _fit_each(self, axes: Iterable[Lengths]) -> tuple[Dim, ...] | None:
        dims = list(map(self.fit, axes))
        return None if None in dims else tuple(filter(None, dims))

    def fit(self, lengths: Lengths) -> Dim | None:
        if lengths not in self._fits:
            sizes = [probe.sizes for probe in self.probes]
            candidates = [Dim(0, (), lengths[0])]
            for factors in _FACTORS:
                units = [Dim(1, factors, 0).at(size) for size in sizes]
                if (other := next((i for i, u in enumerate(units) if u != units[0]), 0)) > 0:
                    scale = (lengths[other] - lengths[0]) // (units[other] - units[0])
                    candidates.append(Dim(scale, factors, lengths[0] - scale * units[0]))
            fitting = (dim for dim in candidates if tuple(map(dim.at, sizes)) == lengths)
            self._fits[lengths] = next(fitting, None)
        return self._fits[lengths]

    def require_regular(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            if self.dims(value) is None:
                self.require_shape(value)
                raise Unproven(f"'{value.name}' is cropped, or changes form with the length")

    def require_shape(self, value: ir.Value) -> None:
        """Fail with the name of the operator at which shapes were lost."""

        def lost(node: ir.Node) -> list[ir.Value]:
            return [v for v in node.inputs if v is not None and self.main.abstract(v).shape is None]

        if self.main.abstract(value).shape is None:
            nodes = filter(None, (found.producer() for found in upstream([value], lost)))
            first = min(nodes, key=self.flow.order.__getitem__, default=None)
            place = f"past {first.op_type} '{first.name}'" if first else f"for '{value.name}'"
            raise Unproven(f"shapes cannot be derived {place}")

    def is_fixed(self, value: ir.Value) -> bool:
        """Whether the elements are the same in every step, but for being repeated or reshaped."""
        if self.flow.sources(value):
            return False
        first, *others = (probe.abstract(value) for probe in self.probes)
        if self.flow.is_constant(value) or (first.data is not None and set(others) <= {first}):
            return True
        node = value.producer()
        if node is None or node.op_type in SHAPE_READS or subgraphs(node):
            return False
        count = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Tile": 1}.get(node.op_type)
        return all(map(self.is_fixed, contents_read(node)[:count]))

    def scalar(self, value: ir.Value) -> float | None:
        """The one number that fills a fixed value."""
        if value not in self._scalars:
            self._scalars[value] = self.whole._scalar(value) if self.is_fixed(value) else None
        return self._scalars[value]

    def _scalar(self, value: ir.Value) -> float | None:
        while (node := value.producer()) and node.op_type in ("Expand", "Reshape", "Tile"):
            value = operands(node)[0]
        array = self.main.steady(value)
        return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None

    def identity(self, value: ir.Value) -> int:
        """A number shared by values that are computed alike, such as each layer's mask."""
        if value not in self._identities:
            key = self._describe(value)
            self._identities[value] = self._numbers.setdefault(key, len(self._numbers))
        return self._identities[value]

    def _is_read_off_shapes(self, value: ir.Value) -> bool:
        """Whether the value is lengths of tensors, with no arithmetic done on them."""
        if (node := value.producer()) is None or node.op_type in SHAPE_READS:
            return node is not None
        moved = contents_read(node) if node.op_type in MOVES else []
        varying = [source for source in moved if not self.flow.is_constant(source)]
        return bool(varying) and all(map(self._is_read_off_shapes, varying))

    def _describe(self, value: ir.Value) -> Hashable:
        node = value.producer()
        if self._is_read_off_shapes(value) and self.main.abstract(value).data is not None:
            return tuple(probe.abstract(value) for probe in self.whole.probes)
        if (tensor := literal(value)) is not None and self.flow.is_constant(value):
            digest = hashlib.blake2b(read_tensor(tensor).tobytes()).digest()
            return tensor.dtype, tensor.shape.numpy(), digest
        if node is None or node.op_type in SHAPE_READS or subgraphs(node):
            return value
        if self.is_activation(value):
            return value
        inputs = tuple(map(self.identity, contents_read(node)))
        return self.tracer.kernel(node), node.outputs.index(value), self.dtype(value), inputs
