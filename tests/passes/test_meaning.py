"""Spellings that must be recognised, and near misses that must not be mistaken for them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from devices import open_session

import ortops
from passes import variants
from passes.decoder import BOOL, END, FLOAT, Decoder
from passes.running import (
    assert_close,
    assert_well_typed,
    attention_nodes,
    fuse_and_compare,
    grow,
    operators,
    text,
    widened,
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


@pytest.mark.parametrize(
    "kind",
    [
        variants.Einsum,
        variants.Grouped,
        variants.GroupedEinsum,
        variants.Stacked,
        variants.Optimized,
        variants.MaskedFill,
        variants.MaskedTwice,
        variants.Standard,
        variants.TableLookup,
        variants.Backwards,
        variants.Int4,
        variants.Sequenced,
        variants.Searched,
    ],
)
def test_other_spellings_mean_the_same(fuse, kind):
    report = fuse(kind(opset=23))
    assert absorbed(report) == [PLAIN, PLAIN] and report.in_place


@pytest.mark.parametrize("kind", [variants.HeadNorm, variants.ShiftedNorm])
def test_fp16_with_its_casts(fuse, kind):
    report = fuse(kind(dtype=ir.DataType.FLOAT16), tolerance=2e-2)
    assert absorbed(report) == [PLAIN | {"Q norm", "K norm"}] * 2
    attributes = {a.name: a.f for a in attention_nodes(report.destination)[0].attribute}
    assert attributes.get("qk_norm_shift", 0) == (kind is variants.ShiftedNorm)
    assert attributes["qk_norm_epsilon"] == np.float32(1e-5)


def test_bf16_is_checked_in_fp32_and_written_in_bf16(tmp_path):
    source = variants.ShiftedNorm(dtype=ir.DataType.BFLOAT16, opset=22).save(tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx")
    assert absorbed(report) == [PLAIN | {"Q norm", "K norm"}] * 2
    model = onnx.shape_inference.infer_shapes(onnx.load(report.destination))
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    node = attention_nodes(report.destination)[0]
    assert {types[node.input[i]] for i in (0, 1, 2, 7, 8, 14, 15)} == {onnx.TensorProto.BFLOAT16}


@pytest.mark.parametrize("kind", [variants.ShiftedNorm, variants.SharedCache])
def test_bf16_is_well_typed_and_right_once_widened(tmp_path, kind):
    source = kind(dtype=ir.DataType.BFLOAT16).save(tmp_path / "m.onnx")
    fused = ortops.fuse(source, tmp_path / "fused.onnx", strict=True).destination
    assert_well_typed(fused)
    want, got = (grow(open_session(widened(path), "cpu"), text()) for path in (source, fused))
    assert_close(got, want, text()[1])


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
    assert report.in_place and not report.notes


def test_what_a_wider_mask_would_change_reads_it_cropped(fuse):
    class CountedBack(Decoder):
        def tables(self, _):
            gaps = self.op("CumSum", self.op("Sub", 1, self.mask), 1, reverse=1)
            return super().tables(self.op("Slice", gaps, self.vector(self.past), [END], [1]))

    report = fuse(CountedBack(position_input=False))
    assert report.in_place and "CUDA graph cannot" in report.notes[0]


def test_a_table_sliced_from_the_past_length_is_looked_up(fuse):
    report = fuse(variants.SlicedTable(position_input=False))
    assert absorbed(report) == [PLAIN, PLAIN] and report.in_place and not report.notes


def test_without_a_mask_the_cache_grows(fuse):
    report = fuse(Decoder(mask_input=False, position_input=False), padded=False)
    assert absorbed(report) == [PLAIN - {"padding"}] * 2
    assert not report.in_place and "growing cache only" in report.notes[0]


def test_only_a_true_bias_survives(fuse):
    report = fuse(variants.Alibi())
    assert absorbed(report) == [PLAIN | {"bias"}] * 2 and report.in_place
    assert not {"LessOrEqual", "And"} & set(operators(report.destination))


@pytest.mark.parametrize(
    "kind",
    [variants.Chunked, variants.KeepsFirstKey, variants.WindowOnPromptsOnly, variants.WeakMask],
)
def test_a_mask_without_a_name_stays_as_a_bias(fuse, kind):
    assert absorbed(fuse(kind())) == [PLAIN - {"causal mask", "padding"} | {"bias"}] * 2


def test_a_top_left_mask_is_named_and_leaves_the_append_outside(fuse):
    report = fuse(variants.TopLeft(mask_input=False), padded=False)
    assert absorbed(report) == [{"head repeat", "scale", "causal mask"}] * 2


def test_a_mask_that_differs_between_heads_stays_as_a_bias(fuse):
    class PerHead(Decoder):
        def band(self, queries, layer):
            windows = np.arange(2, 2 + self.heads).reshape(-1, 1, 1)
            recent = self.op("Greater", self.keys, self.op("Sub", queries, windows))
            return self.op("And", super().band(queries, layer), recent)

    assert all("bias" in found for found in absorbed(fuse(PerHead())))


@pytest.mark.parametrize(
    "kind", [variants.OtherAngleForKeys, variants.NoRotation, variants.HotterWhenLong]
)
def test_what_is_not_quite_rotary_stays_outside(fuse, kind):
    assert absorbed(fuse(kind())) == [PLAIN - {"rotary"}] * 2


def test_heads_repeated_in_another_order_are_read_as_they_are(fuse):
    class Tiled(Decoder):
        def repeat(self, x):
            return self.op("Tile", x, [1, 2, 1, 1])

    report = fuse(Tiled())
    assert absorbed(report) == [{"scale", "causal mask", "padding"}] * 2 and not report.in_place


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (variants.ScoresRead, "also reads its scores"),
        (variants.ProbabilitiesRead, "also reads its probabilities"),
        (variants.CappedAfterMask, "before its softcap"),
        (variants.Clipped, "Clip on its scores"),
        (variants.ClearedAfterwards, "clears probabilities that its mask does not hide"),
        (variants.Thresholded, "Less changes its probabilities"),
    ],
)
def test_a_near_miss_is_left_and_its_neighbour_fused(fuse, tmp_path, kind, reason):
    report = (
        fuse(kind())
        if kind is not variants.CappedAfterMask
        else fuse(kind(mask_input=False), padded=False)
    )
    assert [block.fused for block in report.blocks] == [True, False]
    assert reason in report.blocks[1].reason and not report.in_place
    assert operators(report.destination)["Softmax"] == 1
    with pytest.raises(ortops.OrtopsError, match=reason):
        ortops.fuse(report.source, tmp_path / "strict.onnx", strict=True)
    assert not (tmp_path / "strict.onnx").exists()


def test_a_softmax_over_queries_is_left(tmp_path):
    report = ortops.fuse(variants.OverQueries().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx")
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


def test_the_standard_operator_aligned_top_left(fuse):
    class Misaligned(Decoder):
        def attend(self, q, k, v, layer):
            return self.op("Attention", q, k, v, is_causal=1)

    report = fuse(Misaligned(opset=23, mask_input=False), padded=False)
    assert absorbed(report) == [{"head repeat", "scale", "causal mask"}] * 2


def test_a_layer_that_reads_another_layers_cache(fuse):
    report = fuse(variants.SharedCache())
    assert absorbed(report) == [PLAIN, PLAIN - {"cache append"}] and report.in_place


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


def test_a_table_cropped_to_the_length_is_read_whole(fuse):
    report = fuse(variants.CroppedTable())
    assert absorbed(report) == [PLAIN, PLAIN] and report.in_place and not report.notes


def test_padding_that_a_later_layer_reads_keeps_its_values(fuse):
    class Forgetful(Decoder):
        def visible(self, layer):
            queries = self.op("Unsqueeze", self.queries, [1])
            return self.band(queries, layer) if layer else super().visible(layer)

    report = fuse(Forgetful())
    assert [block.fused for block in report.blocks] == [False, True]
    assert "padding that a later layer reads" in report.blocks[0].reason


@pytest.mark.parametrize("kind", [variants.Convolved, variants.Accumulated, variants.Centred])
def test_padding_that_is_mixed_into_real_tokens_keeps_its_values(fuse, kind):
    class Zeroed(kind):
        def feed_forward(self, x):
            real = self.cast(self.op("Unsqueeze", self.mask, [2]), FLOAT)
            return super().feed_forward(self.op("Mul", x, real))

    report = fuse(kind(layers=1, cache=False))
    assert "padding that a later layer reads" in report.blocks[0].reason
    assert fuse(Zeroed(layers=1, cache=False)).fused == 1
    assert fuse(kind(layers=1, cache=False, causal=False)).fused == 1


def test_a_scale_shared_with_the_padding_is_reported(tmp_path):
    report = ortops.fuse(variants.Quantized().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx")
    assert report.fused == 2 and "may round differently" in report.notes[0]


def test_types_taken_from_replaced_tensors(fuse):
    class Like(Decoder):
        def attend(self, q, k, v, layer):
            slopes = self.op("CastLike", np.arange(4.0).reshape(4, 1, 1) / 8, k)
            self.bias = self.op("Mul", self.op("CastLike", self.keys, v), slopes)
            return super().attend(q, k, v, layer)

        def scores(self, scaled, layer):
            return super().scores(
                self.op("Add", scaled, self.op("CastLike", self.bias, scaled)), layer
            )

    report = fuse(Like())
    assert absorbed(report) == [PLAIN | {"bias"}] * 2 and report.in_place
    assert "Transpose" not in operators(report.destination)


def test_a_top_left_mask_with_padding_is_never_called_causal(fuse):
    assert not any("causal mask" in block.absorbed for block in fuse(variants.TopLeft()).blocks)


def test_a_bias_computed_from_the_cache_leaves_the_append_outside(fuse):
    class Dynamic(Decoder):
        def scores(self, scaled, layer):
            per_key = self.op("ReduceMean", self.presents[-1], [1, 3])
            bias = self.op("Transpose", per_key, perm=[0, 1, 3, 2])
            return super().scores(self.op("Add", scaled, bias), layer)

    report = fuse(Dynamic())
    assert absorbed(report) == [PLAIN - {"rotary", "cache append"} | {"bias"}] * 2
    assert not report.in_place


@pytest.mark.parametrize("slowest", [0, 1e-12])
@pytest.mark.parametrize("interleaved", [False, True])
def test_pairs_that_barely_turn_are_still_turned(tmp_path, interleaved, slowest):
    class Slow(Decoder):
        def tables(self, positions):
            rates = self.real([1, 0.3, 0.1, 0.03, *[slowest] * 4])
            angles = self.op("Mul", self.cast(self.op("Unsqueeze", positions, [2]), FLOAT), rates)
            return [self.op(kind, angles) for kind in ("Cos", "Sin")]

        def prepare(self, x):
            return self.op("RotaryEmbedding", x, self.cos, self.sin, interleaved=int(interleaved))

    source = Slow(layers=1, opset=23).save(tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx")
    assert report.blocks[0].absorbed[0].endswith("rotary")
    ids, mask, positions = text()
    far = ids, mask, positions * 10**11
    want, got = (grow(open_session(p, "cpu"), far) for p in (source, report.destination))
    assert_close(got, want, mask)


def test_a_cache_behind_casts_grows(fuse):
    report = fuse(variants.WideInterface(dtype=ir.DataType.FLOAT16), tolerance=2e-2)
    assert absorbed(report) == [PLAIN, PLAIN] and "by Cast" in report.notes[0]
