"""Runs dense and paged models through several steps, and compares their logits."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from devices import Buffer, open_session

import ortops

DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(uint8)": np.uint8,
}
STEPS = (6, 1, 5, 1, 1)
CAPACITY = 20


def text(length=14):
    """Ids, mask and positions of three rows: whole, padded on the left, and with holes."""
    mask = np.ones((3, length), np.int64)
    mask[1, :4] = mask[2, 2:4] = mask[2, 8:10] = 0
    ids = np.random.default_rng(0).integers(3, 64, mask.shape) * mask
    return ids, mask, np.maximum(mask.cumsum(1) - 1, 0)


def pasts_of(session):
    return [given for given in session.get_inputs() if given.name.startswith("past_key_values")]


def twin(name):
    return name.replace("past_key_values", "present")


def operators(path):
    return Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)


def attention_nodes(path):
    nodes = onnx.load(path, load_external_data=False).graph.node
    return [node for node in nodes if node.op_type.endswith("Attention")]


def open_without_copies(path, device, **cuda_options):
    """A session in which nothing is copied between host and device. Its graph is `placed.onnx`."""
    options, placed = ort.SessionOptions(), path.with_name("placed.onnx")
    options.optimized_model_filepath = str(placed)
    session = open_session(path, device, options=options, use_tf32=0, **cuda_options)
    copies = [node for node in ir.load(placed).graph if node.op_type.startswith("Memcpy")]
    assert not [(node.inputs[0].name, node.outputs[0].consumers()) for node in copies]
    return session


def _steps(session, inputs, steps, width=None):
    ids, mask, positions = inputs
    names = {given.name for given in session.get_inputs()}
    for start, end in zip(np.cumsum((0, *steps)), np.cumsum(steps)):
        feed = {
            "input_ids": ids[:, start:end],
            "attention_mask": np.pad(mask[:, :end], ((0, 0), (0, (width or end) - end))),
            "position_ids": positions[..., start:end],
        }
        yield {name: np.ascontiguousarray(x) for name, x in feed.items() if name in names}


def grow(session, inputs, steps=STEPS):
    """All logits, with a cache that grows from nothing."""
    cache = {
        past.name: np.zeros((len(inputs[0]), past.shape[1], 0, past.shape[3]), DTYPES[past.type])
        for past in pasts_of(session)
    }
    logits = []
    for feed in _steps(session, inputs, steps if cache else [sum(steps)]):
        first, *presents = session.run(["logits", *map(twin, cache)], {**feed, **cache})
        cache = dict(zip(cache, presents))
        logits.append(first)
    return np.concatenate(logits, axis=1)


def in_place(session, inputs, steps=STEPS, device="cpu", full_width=False, graph_ids=None):
    """All logits, with past and present in one buffer full of NaN.

    Steps of one shape reuse their buffers, as a captured CUDA graph needs.
    """
    batch, result = len(inputs[0]), session.get_outputs()[0]
    caches = {
        past.name: Buffer(
            device, (batch, past.shape[1], CAPACITY, past.shape[3]), DTYPES[past.type]
        )
        for past in pasts_of(session)
    }
    bound, logits = {}, []
    for feed in _steps(session, inputs, steps, CAPACITY if full_width else None):
        new = feed["input_ids"].shape[1]
        if (shapes := tuple(x.shape for x in feed.values())) not in bound:
            binding = session.io_binding()
            buffers = {name: Buffer.of(device, x) for name, x in feed.items()}
            output = Buffer(device, (batch, new, result.shape[2]), DTYPES[result.type])
            output.bind(binding.bind_output, "logits")
            for name, buffer in {**buffers, **caches}.items():
                buffer.bind(binding.bind_input, name)
            for name, buffer in caches.items():
                buffer.bind(binding.bind_output, twin(name))
            bound[shapes] = binding, buffers, output
        binding, buffers, output = bound[shapes]
        for name, x in feed.items():
            buffers[name].write(x)
        session.run_with_iobinding(binding, graph_ids and graph_ids(new))
        binding.synchronize_outputs()
        logits.append(output.read())
    return np.concatenate(logits, axis=1)


def packed(session, ids, steps=((6, 0), (1, 5), (5, 1), (2, 8)), last_only=False):
    """Logits of two sequences whose prompts and decodes share steps, in shuffled blocks."""
    block_size = pasts_of(session)[0].shape[1]
    blocks = -(-ids.shape[1] // block_size)
    table = np.random.default_rng(0).permutation(2 * blocks).reshape(2, -1).astype(np.int32)
    cache = {
        p.name: np.zeros((table.size, *p.shape[1:]), DTYPES[p.type]) for p in pasts_of(session)
    }
    done, logits = np.zeros(2, np.int32), [[], []]
    for counts in steps:
        edges = np.cumsum((0, *counts), dtype=np.int32)
        feed = {
            "input_ids": np.concatenate([row[p : p + n] for row, p, n in zip(ids, done, counts)]),
            "cumulative_sequence_lengths": edges,
            "past_sequence_lengths": done.copy(),
            "block_table": table,
            "attention_metadata": np.zeros(3, np.int32),
        }
        first, *presents = session.run(["logits", *map(twin, cache)], {**feed, **cache})
        cache = dict(zip(cache, presents))
        for row in np.flatnonzero(counts):
            logits[row].append(
                first[row : row + 1] if last_only else first[edges[row] : edges[row + 1]]
            )
        done += counts
    return [np.concatenate(row) for row in logits]


def assert_close(got, want, mask=None, tolerance=1e-4):
    real = slice(None) if mask is None else mask == 1
    np.testing.assert_allclose(got[real], want[real], rtol=0, atol=tolerance)


def fuse_and_compare(source, tolerance=1e-4, padded=True, **options):
    """Fuse `source`, and require the same logits in each way of caching that the report allows."""
    report = ortops.fuse(source, source.with_name(f"fused-{source.name}"), **options)
    inputs = text()
    original = open_session(source, "cpu", library=False)
    fused = open_session(report.destination, "cpu", library=report.target == "ortops")
    for side in ("get_inputs", "get_outputs"):
        described = [[(x.name, x.type) for x in getattr(s, side)()] for s in (original, fused)]
        assert described[0] == described[1]
    want, mask = grow(original, inputs), inputs[1] if padded else None
    assert_close(grow(fused, inputs), want, mask, tolerance)
    for full_width in (False, True) if report.in_place else ():
        assert_close(in_place(fused, inputs, full_width=full_width), want, mask, tolerance)
    return report


def page_and_compare(source, tolerance=1e-4, **options):
    destination = source.with_name(f"paged-{source.name}")
    report = ortops.fuse(source, destination, paged=True, **{"block_size": 3, **options})
    ids = np.random.default_rng(1).integers(3, 64, (2, 14))
    inputs = ids, np.ones_like(ids), np.tile(np.arange(14), (2, 1))
    want = grow(open_session(source, "cpu"), inputs)
    assert_close(np.array(packed(open_session(destination, "cpu"), ids)), want, None, tolerance)
    return report


def widened(path):
    """A copy of a bf16 model in fp32, which ONNX Runtime's CPU provider can run."""
    model, narrow = ir.load(path), ir.DataType.BFLOAT16

    def widen(tensor):
        return ir.tensor(tensor.numpy().astype(np.float32)) if tensor.dtype == narrow else tensor

    graph = model.graph
    for value in (
        *graph.inputs,
        *graph.initializers.values(),
        *(v for n in graph for v in n.outputs),
    ):
        if value.dtype == narrow:
            value.dtype = ir.DataType.FLOAT
        if value.const_value is not None:
            value.const_value = widen(value.const_value)
    for node in graph:
        if node.attributes.get_int("to") == narrow:
            node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
        if (tensor := node.attributes.get_tensor("value")) is not None:
            node.attributes.add(ir.AttrTensor("value", widen(tensor)))
    ir.save(model, copy := path.with_name(f"wide-{path.name}"))
    return copy


def assert_well_typed(path):
    """ONNX Runtime checks a graph's types before it finds that the CPU lacks a bf16 kernel."""
    with pytest.raises(Exception, match="Could not find an implementation"):
        open_session(path, "cpu")
