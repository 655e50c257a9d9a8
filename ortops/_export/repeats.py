"""Traces each kind of layer once, and copies its nodes for the other layers of that kind.

torch's exporter spends seconds on every layer, and most layers differ only in their weights.

1. `find_templates` runs a step eagerly. Layers that make the same torch calls are of one kind.
2. `marked_layers` traces the first of a kind between an Enter and an Exit node, and each of the
   others as a single Repeat node.
3. `expand_repeats` replaces each Repeat by a copy of the nodes between Enter and Exit.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from ortops._export.cache import TracedCache
from ortops._export.operators import Replacements, emit, replaced
from ortops.passes.graph.copying import copy_dependents
from ortops.passes.graph.flow import operands, reads, redirect, upstream

MARKERS = "ortops.markers"


@dataclass(frozen=True)
class LayerCall:
    template: int | None  # the first call of this kind, if there are several
    cached: tuple[str, ...]  # the cache tensors that the call updates


class _Event(NamedTuple):
    function: Any
    arguments: list[Any]
    results: list[torch.Tensor]


class _Recorder(torch.overrides.TorchFunctionMode):
    """Logs the calls that write tensors, and keeps those alive so that no `id` is used twice."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[_Event] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if (results := _tensors(result)) or function is torch.Tensor.__setitem__:
            self.events.append(_Event(function, pytree.tree_leaves((args, kwargs)), results))
        return result


def find_templates(model: Any, cache: TracedCache, step: Callable[[], Any]) -> list[LayerCall]:
    """Describe each call of a layer that `step` makes, in order."""
    recorder = _Recorder()
    calls: list[tuple[object, tuple[str, ...]]] = []
    owners: dict[int, tuple[int, range]] = {}  # of the tensors that a layer does not return

    def record(layer: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        before, start = cache.read(), len(recorder.events)
        result = forward(*args, **kwargs)
        span, after = range(start, len(recorder.events)), cache.read()
        events = recorder.events[start:]
        cached = tuple(name for name in before if after[name] is not before[name])
        inputs = [*_tensors((args, kwargs)), *(before[name] for name in cached), *_weights(layer)]
        outputs = [*_tensors(result), *(after[name] for name in cached)]
        private = {id(tensor) for tensor in _created(events)} - set(map(id, _tensors(result)))
        owners.update(dict.fromkeys(private, (len(calls), span)))
        calls.append(((type(layer), _signature(inputs, events, outputs)), cached))
        return result

    with replaced(_wrap_layers(model, record)), recorder:
        step()
    # A copy runs no Python, so it cannot stand for a layer that passes tensors on behind the
    # scenes, as one whose keys later layers share does.
    shared = {
        owner[0]
        for time, event in enumerate(recorder.events)
        for tensor in _tensors(event.arguments)
        if (owner := owners.get(id(tensor))) and time not in owner[1]
    }
    kinds = [index if index in shared else kind for index, (kind, _) in enumerate(calls)]
    return [
        LayerCall(kinds.index(kind) if kinds.count(kind) > 1 else None, cached)
        for kind, (_, cached) in zip(kinds, calls)
    ]


def _created(events: Sequence[_Event]) -> Iterator[torch.Tensor]:
    for event in events:
        given = set(map(id, event.arguments))
        yield from (tensor for tensor in event.results if id(tensor) not in given)


def _signature(
    inputs: Sequence[torch.Tensor], events: Sequence[_Event], outputs: Sequence[torch.Tensor]
) -> Hashable:
    """The calls that lead from the inputs to the outputs, with tensors numbered in order."""
    numbers = {id(tensor): n for n, tensor in enumerate([*inputs, *_created(events)])}

    def label(leaf: Any) -> Hashable:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        return numbers.get(id(leaf), f"outer {id(leaf)}"), leaf.shape, leaf.dtype

    calls = tuple((event.function, *map(label, event.arguments)) for event in events)
    return tuple(map(label, inputs)), calls, tuple(map(label, outputs))


def marked_layers(model: Any, cache: TracedCache, calls: Sequence[LayerCall]) -> Replacements:
    """What to trace in place of the layers, for one step."""
    numbers = itertools.count()
    traced: dict[int, tuple[Any, list[torch.Tensor]]] = {}  # each template's result and caches

    def trace(layer: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        call = calls[number := next(numbers)]
        if call.template is None:
            return forward(*args, **kwargs)

        def mark(name: str, tree: Any, like: Any, weights: Sequence[torch.Tensor] = ()) -> Any:
            inputs = [*_tensors(tree), *weights]
            made = iter(emit(f"{MARKERS}::{name}", inputs, _tensors(like), template=call.template))
            return pytree.tree_map_only(torch.Tensor, lambda _: next(made), like)

        def cached() -> list[torch.Tensor]:
            return list(map(cache.read().__getitem__, call.cached))

        given = args, kwargs, cached()
        if number == call.template:
            args, kwargs, pasts = mark("Enter", given, given, _weights(layer))
            cache.write(dict(zip(call.cached, pasts)))
            traced[number] = forward(*args, **kwargs), cached()
            result, presents = mark("Exit", traced[number], traced[number])
        else:
            result, presents = mark("Repeat", given, traced[call.template], _weights(layer))
        cache.write(dict(zip(call.cached, presents)))
        return result

    return _wrap_layers(model, trace)


def _wrap_layers(model: Any, wrapper: Callable[..., Any]) -> Replacements:
    def layers(module: Any) -> Iterator[Any]:
        for child in module.children():
            yield from child if isinstance(child, torch.nn.ModuleList) else layers(child)

    return {
        (layer, "forward"): functools.partial(wrapper, layer, layer.forward)
        for layer in layers(model)
    }


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _weights(layer: Any) -> list[torch.Tensor]:
    return [*layer.parameters(), *layer.buffers()]


def expand_repeats(graph: ir.Graph) -> None:
    """Replace the markers, which stay behind as dead code."""
    markers = [node for node in graph if node.domain == MARKERS]
    by_template = {(node.op_type, node.attributes["template"].as_int()): node for node in markers}

    @functools.cache
    def body(template: int) -> list[ir.Node]:
        results = operands(by_template["Exit", template])
        inside = upstream(results, lambda node: [] if node.domain == MARKERS else reads(node))
        producers = {value.producer() for value in inside}
        return [node for node in graph if node in producers and node.domain != MARKERS]

    results: dict[ir.Node, list[ir.Value]] = {}
    for marker in markers:
        template = marker.attributes["template"].as_int()
        if marker.op_type != "Repeat":
            continue
        enter = by_template["Enter", template]
        formal = [*enter.outputs, *operands(enter)[len(enter.outputs) :]]
        given = zip(formal, operands(enter), operands(marker))
        # What is computed from the template's own inputs, such as the mask's slices, stays shared.
        values = {name: new for name, old, new in given if new is not old}
        graph.insert_before(marker, copy_dependents(body(template), values))
        results[marker] = [values.get(v, v) for v in operands(by_template["Exit", template])]
    for marker in reversed(markers):
        for old, new in zip(marker.outputs, results.get(marker) or operands(marker)):
            redirect(old, new)
