"""A mask gets a name only if that is proven for all lengths and all inputs."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from devices import open_session

import ortops
from ortops.passes.attention import masks
from ortops.passes.symbolic.paths import Solver
from passes import variants
from passes.decoder import BOOL, END, FLOAT, INT64, Decoder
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
    """A true window, but through a sum that the prover does not model."""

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


def fuse_and_run(decoder, tmp_path, length=14, **inputs):
    """What the first block absorbed. The logits must agree wherever `attention_mask` is set."""
    source = decoder.save(tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx", strict=True)
    sessions = [open_session(path, "cpu") for path in (source, report.destination)]
    usual = dict(zip(("input_ids", "attention_mask", "position_ids"), text(length)))
    names = {given.name for given in sessions[0].get_inputs()}
    feed = {name: x for name, x in usual.items() if name in names} | inputs
    want, got = (session.run(None, feed)[0] for session in sessions)
    assert_close(got, want, feed.get("attention_mask"))
    return set(report.blocks[0].absorbed)


class Blocks(Decoder):
    def band(self, queries, layer):
        apart = self.op("Sub", self.op("Div", queries, 32), self.op("Div", self.keys, 32))
        return self.op("And", super().band(queries, layer), self.op("Less", apart, 16))


class Ratio(Decoder):
    def band(self, queries, layer):
        distance = self.cast(self.op("Sub", queries, self.keys), FLOAT)
        recent = self.op("Less", self.op("Mul", distance, self.real(1 / 512)), self.real(1))
        return self.op("And", super().band(queries, layer), recent)


class Squared(Decoder):
    def band(self, queries, layer):
        distance = self.op("Sub", queries, self.keys)
        recent = self.op("Less", self.op("Mul", distance, distance), 512**2)
        return self.op("And", super().band(queries, layer), recent)


@pytest.mark.parametrize("kind", [Blocks, Ratio, Squared])
def test_an_edge_at_no_constant_of_the_graph_is_kept(tmp_path, kind):
    assert "bias" in fuse_and_run(kind(layers=1, cache=False), tmp_path, length=600)


class Segments(Decoder):
    def visible(self, layer):
        ids = self.input("extra", INT64, "batch", "new")
        same = self.op("Equal", *(self.op("Unsqueeze", ids, [1, axis]) for axis in (2, 3)))
        return self.op("And", super().visible(layer), same)


class Weighted(Decoder):
    def scores(self, scaled, layer):
        logs = self.op("Log", self.input("extra", FLOAT, "batch", "new"))
        return super().scores(self.op("Add", scaled, self.op("Unsqueeze", logs, [1, 2])), layer)


class Softened(Decoder):
    """The usual spelling of padding, on floats that need not be 0 or 1."""

    def scores(self, scaled, layer):
        gaps = self.op("Sub", self.real(1), self.input("extra", FLOAT, "batch", "new"))
        bias = self.op("Unsqueeze", self.op("Mul", gaps, self.real(-10000)), [1, 2])
        return super().scores(self.op("Add", scaled, bias), layer)


class Pairs(Decoder):
    def visible(self, layer):
        return self.cast(self.input("extra", INT64, "rows", "columns"), BOOL)


class Reversed(Decoder):
    """Each key is hidden by another key's entry."""

    def visible(self, layer):
        flipped = self.op(
            "Slice", self.input("extra", INT64, "batch", "new"), [-1], [-END], [1], [-1]
        )
        return self.op("Unsqueeze", self.cast(flipped, BOOL), [1, 2])


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        (Segments, np.sort(RANDOM.integers(0, 4, (3, 14)))),
        (Weighted, RANDOM.uniform(0.1, 3, (3, 14)).astype(np.float32)),
        (Softened, RANDOM.uniform(0.9997, 1, (3, 14)).astype(np.float32)),
        (Pairs, RANDOM.integers(0, 2, (14, 14)) | np.eye(14, dtype=np.int64)),
    ],
)
def test_an_input_that_is_no_padding_stays_a_bias(tmp_path, kind, extra):
    found = fuse_and_run(kind(layers=1, cache=False, mask_input=False), tmp_path, extra=extra)
    assert "bias" in found and "padding" not in found


def test_padding_read_at_other_keys_is_not_taken_as_it_is(tmp_path):
    fuse_and_run(Reversed(layers=1, cache=False, mask_input=False), tmp_path, extra=text()[1])


class FromIds(Decoder):
    def visible(self, layer):
        is_padding = self.op("Equal", self.graph.inputs[0], 0)
        return self.op("Unsqueeze", self.op("Not", is_padding), [1, 2])


class OuterProduct(Decoder):
    def visible(self, layer):
        sides = (self.op("Unsqueeze", self.mask, [1, axis]) for axis in (2, 3))
        return self.cast(self.op("Mul", *sides), BOOL)


@pytest.mark.parametrize("decoder", [FromIds(mask_input=False), OuterProduct()])
def test_other_spellings_of_padding(tmp_path, decoder):
    found = fuse_and_run(replace(decoder, layers=1, cache=False), tmp_path)
    assert found == NAMED - {"causal mask"}


def test_a_mask_without_a_name_may_be_repeated_after_the_softmax(tmp_path):
    class Twice(variants.MaskedFill, Striped):
        def probabilities(self, scores):
            hidden = self.op("Not", self.visible(0))
            return self.op("Where", hidden, self.real(0), super().probabilities(scores))

    assert "bias" in fuse_and_run(Twice(layers=1, cache=False, windows=(3,)), tmp_path)


class Overridable(Decoder):
    def default(self, array):
        value = self.initializer(ir.tensor(array))
        value.name, value.dtype, value.shape = "extra", value.const_value.dtype, ir.Shape([])
        self.graph.inputs.append(value)
        return value


class OverridableWindow(Overridable):
    def band(self, queries, layer):
        recent = self.op("Less", self.op("Sub", queries, self.keys), self.default(np.array(9)))
        return self.op("And", super().band(queries, layer), recent)


class OverridableScale(Overridable):
    def prepare(self, x):
        self.factor = getattr(self, "factor", None) or self.default(np.array(1, np.float32))
        return self.op("Mul", super().prepare(x), self.factor)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [(OverridableWindow, np.array(3)), (OverridableScale, np.array(2, np.float32))],
)
def test_a_default_that_the_caller_may_replace_is_no_constant(tmp_path, kind, extra):
    assert "window 9" not in fuse_and_run(kind(layers=1, cache=False), tmp_path, extra=extra)


def test_a_mask_too_deep_to_follow_stays_a_bias(tmp_path):
    class Deep(Decoder):
        def band(self, queries, layer):
            band = super().band(queries, layer)
            for _ in range(250):
                band = self.op("Not", band)
            return band

    assert "bias" in fuse_and_run(Deep(layers=1, cache=False), tmp_path)


class Forking(Decoder):
    """The parity of 24 independent comparisons, which has a path for each of their outcomes."""

    def band(self, queries, layer):
        band = odd = super().band(queries, layer)
        for chunk in range(2, 26):
            odd = self.op("Xor", odd, self.op("Less", self.op("Div", self.keys, chunk), 1))
        return self.op("And", band, self.op("Or", odd, self.op("Equal", queries, self.keys)))


class Doubling(Decoder):
    """Few paths, but each operator reads the one before it twice."""

    def band(self, queries, layer):
        for _ in range(40):
            queries = self.op("Max", queries, queries)
        return super().band(queries, layer)


@pytest.mark.parametrize("kind", [Forking, Doubling])
def test_a_proof_is_given_up_once_for_all_layers(tmp_path, monkeypatch, kind):
    solvers = []
    monkeypatch.setattr(masks, "_MAX_STEPS", 50_000)
    monkeypatch.setattr(masks, "Solver", lambda n: solvers.append(Solver(n)) or solvers[-1])
    report = fuse_and_compare(kind(layers=3).save(tmp_path / "m.onnx"), strict=True)
    for block in report.blocks:
        assert "bias" in block.absorbed
        assert block.notes == ("its mask stays a bias, as no name was proven within 50,000 steps",)
    assert sum(solver.steps < 0 for solver in solvers) <= 2  # for the name, and for the padding


def test_a_polynomial_does_not_grow_without_end(tmp_path):
    class Powers(Decoder):
        def band(self, queries, layer):
            power = self.op("Add", self.op("Sub", queries, self.keys), self.total)
            for _ in range(7):
                power = self.op("Mul", power, power)
            own = self.op("Or", self.op("Less", power, 9), self.op("Equal", queries, self.keys))
            return self.op("And", super().band(queries, layer), own)

    assert "bias" in fuse_and_run(Powers(layers=1, cache=False), tmp_path)


def test_a_fault_of_ours_is_not_given_as_a_reason(tmp_path, monkeypatch):
    def broken(*_):
        raise ValueError("ours")

    monkeypatch.setattr("ortops.passes.attention.recognize.scoring", broken)
    with pytest.raises(ValueError, match="ours"):
        ortops.fuse(Decoder().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx")


@pytest.mark.parametrize("seed", range(12))
def test_random_masks_keep_their_results(tmp_path, seed):
    random = np.random.default_rng(seed)

    class Random(Decoder):
        def band(self, queries, layer):
            visible = super().band(queries, layer)
            for _ in range(2):
                sides = [queries, self.keys, self.total, self.op("Sub", queries, self.keys)]
                side, bound = sides[min(random.integers(6), 3)], int(random.integers(30, 70))
                test = self.op(random.choice(["Less", "LessOrEqual", "Greater"]), side, bound)
                visible = self.op(random.choice(["And", "And", "Or"]), visible, test)
            return self.op("Or", visible, self.op("Equal", queries, self.keys))

    fuse_and_run(Random(layers=1, cache=False), tmp_path, length=80)
