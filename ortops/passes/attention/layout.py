"""A block's own batch, heads, queries and keys, and where its products hold them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.interface import Sizes
from ortops.passes.analysis.local import LONG, Core, LocalProbe, Miniature
from ortops.passes.analysis.probe import Probe
from ortops.passes.analysis.shapes import ShapeAnalysis, is_collapsed
from ortops.passes.attention.anchors import Anchor
from ortops.passes.attention.block import OperandView
from ortops.passes.graph.flow import (
    PRODUCTS,
    RESHAPES,
    Unproven,
    attribute,
    contents_read,
    operand,
    operands,
)

_MAX_SCORES = 1 << 25  # of a long block that is probed at its true size


class Layout:
    def __init__(self, analysis: ShapeAnalysis, anchor: Anchor) -> None:
        if len(anchor.scorers) > 1:
            raise Unproven("its scores are a sum of several products")
        if len(anchor.mixers) > 1:
            raise Unproven("something else also reads its probabilities")
        if anchor.is_operator and operand(anchor.node, 2) is None:
            raise Unproven("its Q, K and V are interleaved head by head")
        if not anchor.is_operator and not PRODUCTS.issuperset(
            node.op_type for node in (*anchor.scorers, *anchor.mixers)
        ):
            raise Unproven("its products are not MatMul or Einsum")
        self.analysis, self.anchor = analysis, anchor
        for value in (anchor.query, anchor.key, anchor.value, anchor.output):
            analysis.require_shape(value)
            if len(analysis.lengths(value) or ()) < 2:
                raise Unproven(f"'{value.name}' is not a matrix at every length")
        self.heads = self._operator_heads()[0] if anchor.is_operator else self._count_heads()
        self.sizes = [self.measure(probe) for probe in analysis.probes]
        if any(map(is_collapsed, zip(*((s.batch, s.new, s.total) for s in self.sizes)))):
            raise Unproven("it has a single query or key at the sizes that can be probed")
        #: Whether the block's queries are a decoder's new tokens, and its keys all tokens so far.
        self.in_step = bool(analysis.interface.pasts) and all(
            own[:3] == probe.sizes[:3] for own, probe in zip(self.sizes, analysis.probes)
        )

    def measure(self, probe: Probe) -> Sizes:
        """The block's sizes in a probe of the whole graph."""
        anchor = self.anchor
        if anchor.is_operator:
            batch, *_, queries, _ = probe.shape(anchor.query)
            keys = sum(probe.shape(value)[-2] for value in (anchor.key, *anchor.pasts[:1]))
        else:
            *lead, queries, _ = probe.shape(anchor.node.outputs[0])
            batch, keys = math.prod(lead) // self.heads, probe.shape(self._scores)[-1]
        return Sizes(batch, queries, keys - queries, 0)

    @property
    def _scores(self) -> ir.Value:
        return self.anchor.scorers[0].outputs[0]

    def _operator_heads(self) -> list[int]:
        """The heads of Q, K and V."""
        anchor, found = self.anchor, []
        for value, side in ((anchor.query, "q"), (anchor.key, "kv"), (anchor.value, "kv")):
            lengths = self.analysis.lengths(value) or ()
            stated = attribute(
                anchor.node, f"{side}_num_heads", attribute(anchor.node, "num_heads")
            )
            heads = lengths[1] if len(lengths) == 4 else (stated,)
            if len({*heads}) > 1 or len({*lengths[-1]}) > 1 or not heads[0]:
                raise Unproven("the number or the size of its heads is not fixed")
            found.append(heads[0])
        return found

    def _count_heads(self) -> int:
        """The leading axes of the scores hold the batch and the heads, possibly folded together."""
        analysis, output = self.analysis, self.anchor.output
        lengths = analysis.lengths(self.anchor.node.outputs[0])
        if lengths is None or len(lengths) < 2:
            raise Unproven("its scores are not a matrix at every length")
        leads = [
            math.prod(probe.shape(self.anchor.node.outputs[0])[:-2]) for probe in analysis.probes
        ]
        merged = output
        while len(readers := analysis.flow.readers[merged]) == 1 and _rearranges(
            analysis, readers[0]
        ):
            merged = readers[0].outputs[0]
        candidates = (
            lengths[1] if len(lengths) == 4 else (),
            [
                p.shape(merged)[-1] / p.shape(output)[-1]
                for p in analysis.probes
                if merged is not output
            ],
            [lead / batch for lead, batch in zip(leads, analysis.sizes("batch"))],
        )
        for heads in map(set, candidates):
            count = heads.pop() if len(heads) == 1 else 0
            if count >= 1 and count == int(count) and not any(lead % count for lead in leads):
                return int(count)
        return 1

    def analyses(self) -> Iterator[ShapeAnalysis]:
        """The analysis in the block's own sizes: in miniature if it is long, then as it is."""
        analysis = self.analysis
        if self.in_step:
            yield analysis
            return
        pairs = list(zip(analysis.probes, self.sizes))
        true = [LocalProbe(*pair) for pair in pairs]
        near = self.sizes[:-1]
        is_long = any(max(sizes.new, sizes.total) > LONG for sizes in near)
        if is_long and not self.anchor.pasts:
            core = self._core()
            short = [Miniature(*pair, core, few=3 + i) for i, pair in enumerate(pairs[:-1])]
            yield analysis.focused([*short, true[-1]])
        scores = max(self.heads * sizes.batch * sizes.new * sizes.total for sizes in near)
        if not is_long or self.anchor.pasts or scores <= _MAX_SCORES:
            yield analysis.focused(true)

    def _core(self) -> Core:
        anchor, flow = self.anchor, self.analysis.flow
        if anchor.is_operator:
            return Core(anchor.query, (anchor.key, anchor.value), [anchor.node], anchor.modified)
        path = flow.between(self._scores, operands(anchor.mixers[0])[0])
        inside = {self._scores, *(value for node in path for value in node.outputs)}
        masks = [
            value
            for node in path
            if node.op_type in ("Add", "Sub", "Mul", "Where")
            for value in contents_read(node)
            if value not in inside
        ]
        nodes = [*anchor.scorers, *path, *anchor.mixers]
        return Core(anchor.query, (anchor.key, anchor.value), nodes, masks)

    def views(self, local: ShapeAnalysis) -> list[OperandView]:
        """Q, K, V and the output, where the products read and write them."""
        anchor, sizes = self.anchor, local.main.sizes
        values = (anchor.query, anchor.key, anchor.value, anchor.output)
        local.require_regular((anchor.query, anchor.output) if anchor.pasts else values)
        shapes = [local.main.shape(value) for value in values]
        indices = [np.arange(math.prod(shape)).reshape(shape) for shape in shapes]
        if anchor.is_operator:
            arranged = list(map(_split_heads, indices, (*self._operator_heads(), self.heads)))
        else:
            arranged = _product_layout(sizes, anchor.scorers[0], anchor.mixers[0], indices)
        wanted = (sizes.batch, self.heads, sizes.new)
        if any(len(index) != sizes.batch for index in arranged) or any(
            index.shape[:3] != wanted for index in (arranged[0], arranged[3])
        ):
            raise Unproven("its scores do not have one matrix for each head")
        return list(map(OperandView, values, arranged, map(math.prod, shapes)))


def _rearranges(analysis: ShapeAnalysis, node: ir.Node) -> bool:
    return node.op_type in (*RESHAPES, "Transpose") and bool(analysis.lengths(node.outputs[0]))


def _split_heads(index: np.ndarray, heads: int) -> np.ndarray:
    if index.ndim == 4:
        return index
    if index.ndim != 3 or index.shape[2] % heads:
        raise Unproven("its operands cannot be split into its heads")
    return index.reshape(*index.shape[:2], heads, index.shape[2] // heads).swapaxes(1, 2)


def _product_layout(
    sizes: Sizes, scorer: ir.Node, mixer: ir.Node, indices: Sequence[np.ndarray]
) -> list[np.ndarray]:
    q, k, v, out = indices
    if scorer.op_type == "Einsum":
        of_q, of_k, (*lead, s, t) = _subscripts(scorer)
        q, k = _arrange(q, of_q, [*lead, s]), _arrange(k, of_k, [*lead, t])
    elif not attribute(scorer, "transB"):
        k = k.swapaxes(-1, -2)
    if attribute(scorer, "transA") or attribute(mixer, "transA") or attribute(mixer, "transB"):
        raise Unproven("its products transpose their operands")
    if mixer.op_type == "Einsum":
        (*lead, s, t), of_v, of_out = _subscripts(mixer)
        v, out = _arrange(v, of_v, [*lead, t]), _arrange(out, of_out, [*lead, s])
    if k.shape[-2] != v.shape[-2] or q.shape[-2] != out.shape[-2] or q.shape[-2] % sizes.new:
        raise Unproven("its softmax does not run over the keys")
    # The heads of a group may be stacked as rows, which spares repeating K and V.
    if q.shape[-2] > sizes.new:
        q, out = (x.reshape(*x.shape[:-2], -1, sizes.new, x.shape[-1]) for x in (q, out))
        k, v = k[..., None, :, :], v[..., None, :, :]

    def by_head(index: np.ndarray, lead: tuple[int, ...]) -> np.ndarray:
        if math.prod(lead) % sizes.batch:
            raise Unproven("its products do not run over the batch")
        spread = np.broadcast_to(index, (*lead, *index.shape[-2:]))
        return spread.reshape(sizes.batch, -1, *index.shape[-2:])

    scores = np.broadcast_shapes(q.shape[:-2], k.shape[:-2])
    return [by_head(q, scores), by_head(k, scores), *(by_head(x, out.shape[:-2]) for x in (v, out))]


def _subscripts(node: ir.Node) -> list[list[str]]:
    equation = attribute(node, "equation").replace(" ", "").replace("...", "_")
    terms = [list(term) for term in equation.replace("->", ",").split(",")]
    if len(terms) != 3 or any(len(set(term)) != len(term) or len(term) < 3 for term in terms):
        raise Unproven(f"the Einsum '{equation}' is not over batch, heads and tokens")
    return terms


def _arrange(index: np.ndarray, subscripts: list[str], leading: list[str]) -> np.ndarray:
    """The axes in the order of `leading`, with a length of one for any it lacks, then channels."""
    channels = [letter for letter in subscripts if letter not in leading]
    if index.ndim != len(subscripts) or len(channels) != 1 or leading[-1] not in subscripts:
        raise Unproven("an Einsum of the block is not over batch, heads and tokens")
    subscripts = [letter for letter in leading if letter not in subscripts] + subscripts
    index = index.reshape((1,) * (len(subscripts) - index.ndim) + index.shape)
    return index.transpose([subscripts.index(letter) for letter in (*leading, *channels)])
