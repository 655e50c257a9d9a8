"""Masks too large to evaluate whole: windows of many thousand tokens in a graph with no cache."""

import numpy as np
import onnx_ir as ir
import pytest
from devices import open_session

import ortops
from passes import variants
from passes.decoder import BOOL, END, FLOAT, Decoder
from passes.running import assert_close, fuse_and_compare, grow, operators, text

NAMED = {"rotary", "head repeat", "scale", "causal mask", "padding"}


class Triangles(Decoder):
    """`torch.triu` and `torch.tril` of a full square, transposed."""

    def band(self, queries, layer):
        square = self.vector(self.total, self.total)
        ones = self.op("ConstantOfShape", square, value=ir.tensor(np.ones(1, np.float32)))
        band = self.op("Trilu", self.op("Trilu", ones), self.windows[0] - 1, upper=0)
        return self.cast(self.op("Transpose", band), BOOL)


class Assigned(Decoder):
    """`mask[...] = padded`, which exporters write as a scatter to every coordinate."""

    def additive_mask(self, layer):
        padded = super().additive_mask(layer)
        shape = self.op("Shape", padded)

        def coordinates(axis):
            counted = self.op("Range", 0, self.length(padded, axis), 1)
            along = self.op("Reshape", counted, [-1] + [1] * (3 - axis))
            return self.op("Unsqueeze", self.op("Expand", along, shape), [-1])

        places = self.op("Concat", *map(coordinates, range(4)), axis=-1)
        return self.op("ScatterND", self.op("ConstantOfShape", shape), places, padded)


class LookedUp(Decoder):
    """Padding gathered for each query, in a mask that is flattened, extended and cut back."""

    def visible(self, layer):
        queries = self.op("Unsqueeze", self.queries, [1])
        band = self.band(queries, layer)
        keys = self.op("Expand", self.keys, self.op("Shape", band))
        visible = self.op("And", band, self.op("Gather", self.cast(self.mask, BOOL), keys, axis=1))
        flat = self.op("Reshape", visible, [-1])
        visible = self.op("Reshape", flat, self.vector(self.batch, 1, self.new, self.total))
        doubled = self.op("Concat", self.op("Not", visible), visible, axis=3)
        return self.op("Slice", doubled, self.vector(self.total), [END], [3])


def absorbed(decoder, tmp_path):
    report = fuse_and_compare(decoder.save(tmp_path / "m.onnx"), strict=True)
    return set(report.blocks[0].absorbed)


@pytest.mark.parametrize(
    ("kind", "window"),
    [
        (Decoder, 8192),
        (variants.MaskedFill, 32768),
        (Decoder, 131072),
        (Triangles, 8192),
        (Assigned, 8192),
        (LookedUp, 8192),
    ],
)
def test_a_long_window_is_named(tmp_path, kind, window):
    decoder = kind(layers=1, cache=False, windows=(window,))
    assert absorbed(decoder, tmp_path) == NAMED | {f"window {window}"}
    masking = {"And", "Greater", "ScatterND", "Trilu", "Where"}
    assert not masking & set(operators(tmp_path / "fused-m.onnx"))


def test_a_long_window_is_right_at_its_edge(tmp_path):
    shape = {"layers": 1, "heads": 1, "kv_heads": 1, "windows": (6000,)}
    fused = ortops.fuse(Decoder(**shape, cache=False).save(tmp_path / "m.onnx"), tmp_path / "f")
    assert "window 6000" in fused.blocks[0].absorbed
    inputs = [x[:1] for x in text(6010)]
    # The same weights with a cache, so that the unfused side needs no square of scores.
    cached = open_session(Decoder(**shape).save(tmp_path / "cached.onnx"), "cpu")
    want = grow(cached, inputs, [601] * 10)
    assert_close(grow(open_session(fused.destination, "cpu"), inputs, [6010]), want, None, 1e-5)


class FirstKeyStays(Decoder):
    def band(self, queries, layer):
        return self.op("Or", super().band(queries, layer), self.op("Equal", self.keys, 0))


class OneQuerySeesAll(Decoder):
    def band(self, queries, layer):
        return self.op("Or", super().band(queries, layer), self.op("Equal", queries, 7000))


class Striped(Decoder):
    """A window that comes back after twice its length."""

    def band(self, queries, layer):
        distance = self.op("Sub", queries, self.keys)
        even = self.op("Equal", self.op("Mod", self.op("Div", distance, self.windows[0]), 2), 0)
        return self.op("And", self.op("LessOrEqual", self.keys, queries), even)


class Summed(Decoder):
    """A true window, but through an operator whose rows cannot be computed alone."""

    def band(self, queries, layer):
        causal = self.cast(self.op("LessOrEqual", self.keys, queries), FLOAT)
        distance = self.op("CumSum", causal, 1, reverse=1)
        recent = self.op("LessOrEqual", distance, self.real(self.windows[0]))
        return self.op("And", self.cast(causal, BOOL), recent)


@pytest.mark.parametrize(
    ("kind", "window"),
    [
        (FirstKeyStays, 8192),
        (OneQuerySeesAll, 8192),
        (Striped, 8192),
        (Striped, 100),
        (variants.Chunked, None),
        (Summed, 8192),
    ],
)
def test_what_is_not_shown_to_be_a_window_stays_as_a_bias(tmp_path, kind, window):
    found = absorbed(kind(layers=1, cache=False, windows=(window,)), tmp_path)
    assert found == NAMED - {"causal mask", "padding"} | {"bias"}
