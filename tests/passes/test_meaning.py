"""Spellings that must be recognised, and near misses that must not be mistaken for them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from devices import open_session

import ortops
from passes.decoder import BOOL, END, FLOAT, Decoder
from passes.running import (
    assert_close,
    attention_nodes,
    fuse_and_compare,
    grow,
    operators,
    text,
)

PLAIN = {"rotary", "cache append", "head repeat", "scale", "causal mask", "padding"}


@pytest.fixture
def fuse(tmp_path):
    return lambda decoder, **options: fuse_and_compare(decoder.save(tmp_path / "m.onnx"), **options)


def absorbed(report):
    assert report.left == 0, str(report)
    return [set(block.absorbed) for block in report.blocks]


@pytest.mark.parametrize("opset", [14, 17, 18, 21, 24])
def test_a_llama_block_becomes_one_node(fuse, opset):
    report = fuse(Decoder(opset=opset))
    assert absorbed(report) == [PLAIN, PLAIN] and report.in_place and not report.notes
    left = operators(report.destination)
    assert left["GroupQueryAttention"] == 2
    assert not {"Softmax", "Transpose", "LessOrEqual", "And", "Neg"} & set(left)


class Einsum(Decoder):
    def attend(self, q, k, v, layer):
        q, k, v = (
            self.op("Transpose", x, perm=[0, 2, 1, 3]) for x in (q, self.repeat(k), self.repeat(v))
        )
        product = self.op("Einsum", self.op("Div", q, self.real(4)), k, equation="bqhd,bkhd->bhqk")
        weights = self.probabilities(self.scores(product, layer))
        return self.op("Einsum", weights, v, equation="...hqk,...khd->...hqd")


class Grouped(Decoder):
    """Heads repeated by broadcasting over a fifth axis."""

    def attend(self, q, k, v, layer):
        q = self.op("Reshape", q, self.vector(self.batch, self.kv_heads, -1, self.new, 16))
        k, v = (self.op("Unsqueeze", x, [2]) for x in (k, v))
        product = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 2, 4, 3]))
        mask = self.op("Unsqueeze", self.additive_mask(layer), [1])
        scores = self.op("Add", self.op("Mul", product, self.real(0.25)), mask)
        mixed = self.op("MatMul", self.probabilities(scores), v)
        return self.op("Reshape", mixed, self.vector(self.batch, self.heads, self.new, 16))


class Optimized(Decoder):
    """As ONNX Runtime saves a graph after its own optimizations."""

    def attend(self, q, k, v, layer):
        options = {"domain": "com.microsoft", "transB": 1, "alpha": 0.25}
        scores = self.scores(self.op("FusedMatMul", q, self.repeat(k), **options), layer)
        return self.op("MatMul", self.probabilities(scores), self.repeat(v))


class MaskedFill(Decoder):
    def scores(self, scaled, layer):
        return self.op("Where", self.op("Not", self.visible(layer)), self.real(-1e9), scaled)


class Standard(Decoder):
    """The Attention operator, appending to the cache itself."""

    def attention(self, x, layer, pasts):
        q, k, v = (self.split_heads(x, n) for n in (self.heads, self.kv_heads, self.kv_heads))
        mask = self.additive_mask(layer)
        mixed, *presents = self.op(
            "Attention", self.prepare(q), self.prepare(k), v, mask, *pasts, outputs=3
        )
        self.presents += presents
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


class TableLookup(Decoder):
    """The RotaryEmbedding operator, on tables of all positions."""

    def tables(self, positions):
        self.positions = positions
        angles = np.arange(40)[:, None] * np.linspace(1, 0.01, 8)
        return self.real(np.cos(angles)), self.real(np.sin(angles))

    def prepare(self, x):
        return self.op("RotaryEmbedding", x, self.cos, self.sin, self.positions)


class Backwards(Decoder):
    def tables(self, positions):
        cos, sin = super().tables(positions)
        return sin, self.op("Neg", cos)


class Int4(Decoder):
    def linear(self, x, rows, columns):
        codes = self.random.integers(0, 256, (columns, rows // 32, 16), np.uint8)
        scales = np.full(columns * rows // 32, 0.25 * rows**-0.5, np.float32)
        weights = (self.initializer(ir.tensor(array)) for array in (codes, scales))
        sizes = {"K": rows, "N": columns, "bits": 4, "block_size": 32}
        return self.op("MatMulNBits", x, *weights, domain="com.microsoft", **sizes)


@pytest.mark.parametrize(
    "kind", [Einsum, Grouped, Optimized, MaskedFill, Standard, TableLookup, Backwards, Int4]
)
def test_other_spellings_mean_the_same(fuse, kind):
    report = fuse(kind(opset=23))
    assert absorbed(report) == [PLAIN, PLAIN] and report.in_place


class HeadNorm(Decoder):
    def prepare(self, x):
        return super().prepare(self.norm(x, self.head_size))


class ShiftedNorm(HeadNorm):
    """Gemma's gain: 1 + w, in fp32."""

    def gain(self, x, width):
        weights = self.cast(self.real(0.2 * self.random.standard_normal(width)), FLOAT)
        return self.cast(
            self.op("Mul", x, self.op("Add", weights, self.real(1, FLOAT))), self.dtype
        )


@pytest.mark.parametrize("kind", [HeadNorm, ShiftedNorm])
def test_fp16_with_its_casts(fuse, kind):
    report = fuse(kind(dtype=ir.DataType.FLOAT16), tolerance=2e-2)
    assert absorbed(report) == [PLAIN | {"Q norm", "K norm"}] * 2
    attributes = {a.name: a.f for a in attention_nodes(report.destination)[0].attribute}
    assert attributes.get("qk_norm_shift", 0) == (kind is ShiftedNorm)
    assert attributes["qk_norm_epsilon"] == np.float32(1e-5)


def test_bf16_is_checked_in_fp32_and_written_in_bf16(tmp_path):
    source = ShiftedNorm(dtype=ir.DataType.BFLOAT16, opset=22).save(tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx")
    assert absorbed(report) == [PLAIN | {"Q norm", "K norm"}] * 2
    model = onnx.shape_inference.infer_shapes(onnx.load(report.destination))
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    node = attention_nodes(report.destination)[0]
    assert {types[node.input[i]] for i in (0, 1, 2, 7, 8, 14, 15)} == {onnx.TensorProto.BFLOAT16}


@pytest.mark.parametrize("windows", [(8, 9), (None, 1), (4096, 4097), (131072, None)])
def test_each_layer_gets_its_own_window(fuse, windows):
    expected = [PLAIN | ({f"window {window}"} if window else set()) for window in windows]
    assert absorbed(fuse(Decoder(windows=windows))) == expected


def test_an_encoder_and_a_prefill_only_graph(fuse):
    without_cache = PLAIN - {"cache append"}
    assert absorbed(fuse(Decoder(cache=False))) == [without_cache] * 2
    encoder = fuse(Decoder(cache=False, causal=False))
    assert absorbed(encoder) == [without_cache - {"causal mask"}] * 2


def test_a_window_on_both_sides(fuse):
    class Local(Decoder):
        def band(self, queries, layer):
            return self.op("LessOrEqual", self.op("Abs", self.op("Sub", queries, self.keys)), 3)

    assert absorbed(fuse(Local(cache=False)))[0] >= {"window 4", "right window 3", "padding"}


def test_positions_from_the_past_length_work_in_place(fuse):
    report = fuse(Decoder(position_input=False))
    assert absorbed(report) == [PLAIN, PLAIN] and report.in_place and not report.notes


def test_positions_from_the_mask_work_in_place(fuse):
    class Counted(Decoder):
        def tables(self, _):
            counts = self.op("CumSum", self.mask, 1)
            last = self.vector(self.op("Neg", self.new))
            return super().tables(self.op("Slice", counts, last, [END], [1]))

    report = fuse(Counted(position_input=False))
    assert report.in_place and "CUDA graph cannot" in report.notes[0]


def test_without_a_mask_the_cache_grows(fuse):
    report = fuse(Decoder(mask_input=False, position_input=False), padded=False)
    assert absorbed(report) == [PLAIN - {"padding"}] * 2
    assert not report.in_place and "growing cache only" in report.notes[0]


class Alibi(Decoder):
    """One sum of a bias and the mask."""

    def additive_mask(self, layer):
        distance = self.op("Sub", self.keys, self.op("Unsqueeze", self.queries, [1]))
        slopes = self.real(0.5 ** np.arange(self.heads).reshape(-1, 1, 1))
        bias = self.op("Mul", self.cast(distance, FLOAT), slopes)
        return self.op("Add", bias, super().additive_mask(layer))


def test_only_a_true_bias_survives(fuse):
    report = fuse(Alibi())
    assert absorbed(report) == [PLAIN | {"bias"}] * 2 and report.in_place
    assert not {"LessOrEqual", "And"} & set(operators(report.destination))


class TopLeft(Decoder):
    def band(self, queries, layer):
        return super().band(self.op("Sub", queries, self.past), layer)


class Chunked(Decoder):
    """Like a plain causal mask, up to a length that no small probe reaches."""

    def band(self, queries, layer):
        same = self.op("Equal", self.op("Div", queries, 8192), self.op("Div", self.keys, 8192))
        return self.op("And", super().band(queries, layer), same)


class KeepsFirstKey(Decoder):
    def band(self, queries, layer):
        recent = self.op("Greater", self.keys, self.op("Sub", queries, 300))
        kept = self.op("Or", recent, self.op("Equal", self.keys, 0))
        return self.op("And", super().band(queries, layer), kept)


class WindowOnPromptsOnly(Decoder):
    def band(self, queries, layer):
        recent = self.op("Greater", self.keys, self.op("Sub", queries, 100))
        short = self.op("Less", self.new, 100)
        return self.op("And", super().band(queries, layer), self.op("Or", recent, short))


class WeakMask(Decoder):
    def additive_mask(self, layer):
        return self.op("Where", self.visible(layer), self.real(0), self.real(-30))


@pytest.mark.parametrize("kind", [Chunked, KeepsFirstKey, WindowOnPromptsOnly, WeakMask])
def test_a_mask_without_a_name_stays_as_a_bias(fuse, kind):
    assert absorbed(fuse(kind())) == [PLAIN - {"causal mask", "padding"} | {"bias"}] * 2


def test_a_top_left_mask_stays_as_a_bias(fuse):
    report = fuse(TopLeft(mask_input=False), padded=False)
    assert absorbed(report) == [PLAIN - {"causal mask", "padding"} | {"bias"}] * 2


def test_a_mask_that_differs_between_heads_stays_as_a_bias(fuse):
    class PerHead(Decoder):
        def band(self, queries, layer):
            windows = np.arange(2, 2 + self.heads).reshape(-1, 1, 1)
            recent = self.op("Greater", self.keys, self.op("Sub", queries, windows))
            return self.op("And", super().band(queries, layer), recent)

    assert all("bias" in found for found in absorbed(fuse(PerHead())))


class OtherAngleForKeys(Decoder):
    def attention(self, x, layer, pasts):
        self.turns = iter([(self.cos, self.sin), (self.sin, self.cos)])
        return super().attention(x, layer, pasts)

    def prepare(self, x):
        self.cos, self.sin = next(self.turns)
        return super().prepare(x)


class NoRotation(Decoder):
    """The sine is added to both halves."""

    def prepare(self, x):
        swapped = self.op("Gather", x, np.roll(np.arange(16), 8), axis=3)
        return self.op("Add", self.op("Mul", x, self.cos), self.op("Mul", swapped, self.sin))


class HotterWhenLong(Decoder):
    def prepare(self, x):
        long = self.op("Greater", self.total, 8192)
        return self.op(
            "Mul", super().prepare(x), self.op("Where", long, self.real(2), self.real(1))
        )


@pytest.mark.parametrize("kind", [OtherAngleForKeys, NoRotation, HotterWhenLong])
def test_what_is_not_quite_rotary_stays_outside(fuse, kind):
    assert absorbed(fuse(kind())) == [PLAIN - {"rotary"}] * 2


def test_heads_repeated_in_another_order_are_read_as_they_are(fuse):
    class Tiled(Decoder):
        def repeat(self, x):
            return self.op("Tile", x, [1, 2, 1, 1])

    report = fuse(Tiled())
    assert absorbed(report) == [{"scale", "causal mask", "padding"}] * 2 and not report.in_place


class ScoresRead(Decoder):
    def scores(self, scaled, layer):
        self.extra_outputs += [self.op("Relu", scaled)] * (layer == 1)
        return super().scores(scaled, layer)


class ProbabilitiesRead(Decoder):
    def probabilities(self, scores):
        weights = super().probabilities(scores)
        self.extra_outputs += [weights] * (len(self.presents) == 4)
        return weights


class CappedAfterMask(Decoder):
    def scores(self, scaled, layer):
        masked = super().scores(scaled, layer)
        return self.op("Mul", self.op("Tanh", masked), self.real(50)) if layer else masked


class Clipped(Decoder):
    def scores(self, scaled, layer):
        clipped = self.op("Clip", scaled, self.real(-500), self.real(500)) if layer else scaled
        return super().scores(clipped, layer)


class Thresholded(Decoder):
    def probabilities(self, scores):
        weights = super().probabilities(scores)
        small = self.op("Less", weights, self.real(1e-9))
        return (
            self.op("Where", small, self.real(0), weights) if len(self.presents) == 4 else weights
        )


class OverQueries(Decoder):
    def probabilities(self, scores):
        return self.op("Softmax", scores, axis=2 if len(self.presents) == 4 else 3)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (ScoresRead, "also reads its scores"),
        (ProbabilitiesRead, "also reads its probabilities"),
        (CappedAfterMask, "before its softcap"),
        (Clipped, "Clip on its scores"),
        (Thresholded, "Less changes its probabilities"),
    ],
)
def test_a_near_miss_is_left_and_its_neighbour_fused(fuse, tmp_path, kind, reason):
    report = (
        fuse(kind()) if kind is not CappedAfterMask else fuse(kind(mask_input=False), padded=False)
    )
    assert [block.fused for block in report.blocks] == [True, False]
    assert reason in report.blocks[1].reason and not report.in_place
    assert operators(report.destination)["Softmax"] == 1
    with pytest.raises(ortops.OrtopsError, match=reason):
        ortops.fuse(report.source, tmp_path / "strict.onnx", strict=True)
    assert not (tmp_path / "strict.onnx").exists()


def test_a_softmax_over_queries_is_left(tmp_path):
    report = ortops.fuse(OverQueries().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx")
    assert "does not run over the keys" in report.blocks[1].reason


def test_a_cache_cropped_beyond_the_probes_is_left(tmp_path):
    class Cropped(Decoder):
        def attention(self, x, layer, pasts):
            result = super().attention(x, layer, pasts)
            kept = [self.op("Slice", cache, [-4095], [END], [2]) for cache in self.presents[-2:]]
            self.presents[-2:] = kept
            return result

    report = ortops.fuse(Cropped().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx")
    assert report.fused == 0 and "crops its cache" in report.blocks[0].reason


def test_the_standard_operator_aligned_top_left_is_left(fuse):
    class Misaligned(Decoder):
        def attend(self, q, k, v, layer):
            return self.op("Attention", q, k, v, is_causal=1)

    report = fuse(Misaligned(opset=23, mask_input=False), padded=False)
    assert report.fused == 0 and "top-left" in report.blocks[0].reason


def test_keys_of_another_sequence_are_left(tmp_path):
    class Cross(Decoder):
        def attention(self, x, layer, pasts):
            memory = self.input("memory", FLOAT, "batch", "frames", self.hidden)
            q = self.split_heads(x, self.heads)
            k, v = (self.split_heads(memory, self.kv_heads) for _ in range(2))
            merged = self.op("Transpose", self.attend(q, k, v, layer), perm=[0, 2, 1, 3])
            return self.op("Reshape", merged, [0, 0, -1])

        def scores(self, scaled, layer):
            return scaled

    source = Cross(layers=1, cache=False).save(tmp_path / "m.onnx")
    assert ortops.fuse(source, tmp_path / "fused.onnx").fused == 0


def test_a_layer_that_reads_another_layers_cache(fuse):
    report = fuse(SharedCache())
    assert absorbed(report) == [PLAIN, PLAIN - {"rotary", "cache append"}] and report.in_place


class SharedCache(Decoder):
    def build(self):
        model = super().build()
        del model.graph.inputs[-2:]
        return model

    def attention(self, x, layer, pasts):
        if not layer:
            return super().attention(x, layer, pasts)
        mixed = self.attend(self.prepare(self.split_heads(x, self.heads)), *self.presents, layer)
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


def test_a_mask_given_for_each_query_is_the_callers_bias(tmp_path):
    class Given(Decoder):
        def visible(self, layer):
            return self.input("allowed", BOOL, "batch", 1, "new", "total")

    source = Given(layers=1, mask_input=False, cache=False).save(tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx")
    assert "bias" in absorbed(report)[0]
    ids, _, positions = text()
    allowed = (np.random.default_rng(0).random((3, 1, 14, 14)) < 0.5) | np.eye(14, dtype=bool)
    feed = {"input_ids": ids, "position_ids": positions, "allowed": allowed}
    want, got = (open_session(p, "cpu").run(None, feed)[0] for p in (source, report.destination))
    assert_close(got, want)


def test_a_long_window_is_right_at_its_edge(tmp_path):
    source = Decoder(layers=1, windows=(300,)).save(tmp_path / "m.onnx")
    fused = ortops.fuse(source, tmp_path / "fused.onnx").destination
    inputs = text(304)
    want, got = (grow(open_session(p, "cpu"), inputs, (298, 1, 1, 1, 3)) for p in (source, fused))
    assert_close(got, want, inputs[1])
