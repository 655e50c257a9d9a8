"""The conversion to PagedAttention over packed tokens."""

import onnx
import onnx_ir as ir
import pytest
from devices import open_session

import ortops
from passes import variants
from passes.decoder import END, FLOAT, INT64, Decoder
from passes.paged.converting import IDS, convert
from passes.running import assert_close, operators, packed, page_and_compare, pasts_of


class LearnedPositions(Decoder):
    def tables(self, _):
        shifted = self.op("Add", self.op("CumSum", self.mask, 1), 1)
        new = self.op("Slice", shifted, self.vector(self.past), [END], [1])
        self.embedded = self.op("Gather", self.weight(20, self.hidden, scale=1), new)
        return None, None

    def attention(self, x, layer, pasts):
        return super().attention(self.op("Add", x, self.embedded), layer, pasts)

    def prepare(self, x):
        return x


DECODERS = {
    "norm and window": variants.HeadNorm(windows=(4,)),
    "no mask or positions": Decoder(mask_input=False, position_input=False),
    "positions from the mask": LearnedPositions(position_input=False),
    "whole tables": variants.TableLookup(opset=23),
    "cropped tables": variants.CroppedTable(),
    "sliced tables": variants.SlicedTable(position_input=False),
    "int4": variants.Int4(),
    "large weights": Decoder(vocabulary=2048, mlp=1024, opset=14),
    "shared cache": variants.SharedCache(),
    "experts": variants.Routed(),
}


@pytest.mark.parametrize("name", DECODERS)
def test_steps_that_mix_prompts_and_decodes(tmp_path, name):
    report = page_and_compare(DECODERS[name].save(tmp_path / "m.onnx"))
    assert report.paged and operators(report.destination)["PagedAttention"] == 2


def test_casts_around_the_cache_are_dropped(tmp_path):
    source = variants.WideInterface(dtype=ir.DataType.FLOAT16).save(tmp_path / "m.onnx")
    session = open_session(page_and_compare(source, tolerance=2e-2).destination, "cpu")
    assert {past.type for past in pasts_of(session)} == {"tensor(float16)"}


def test_a_model_that_came_with_stock_nodes(tmp_path):
    ortops.fuse(
        variants.Builder(position_input=False).save(tmp_path / "m.onnx"), tmp_path / "moved.onnx"
    )
    page_and_compare(tmp_path / "moved.onnx")
    assert ortops.fuse(tmp_path / "m.onnx", tmp_path / "paged.onnx", paged=True).fused == 2


def test_a_bias_that_only_hides_padding_is_dropped(tmp_path):
    def stock(decoder):
        source = decoder.save(tmp_path / "m.onnx")
        return ortops.fuse(source, tmp_path / "stock.onnx", target="com.microsoft").destination

    page_and_compare(stock(Decoder(windows=(4,))))
    with pytest.raises(ortops.OrtopsError, match="needs a bias"):
        page_and_compare(stock(variants.Alibi()))


def test_the_interface(tmp_path):
    session = convert(Decoder(layers=1), tmp_path, block_size=48)
    cache = ("tensor(float)", ["num_blocks", 48, 2, 16])
    assert {given.name: (given.type, given.shape) for given in session.get_inputs()} == {
        "input_ids": ("tensor(int64)", ["num_tokens"]),
        "block_table": ("tensor(int32)", ["batch_size", "max_num_blocks"]),
        "cumulative_sequence_lengths": ("tensor(int32)", ["batch_size + 1"]),
        "past_sequence_lengths": ("tensor(int32)", ["batch_size"]),
        "attention_metadata": ("tensor(int32)", [3]),
        "past_key_values.0.key": cache,
        "past_key_values.0.value": cache,
    }
    assert {made.name: (made.type, made.shape) for made in session.get_outputs()} == {
        "logits": ("tensor(float)", ["num_tokens", 64]),
        "present.0.key": cache,
        "present.0.value": cache,
    }
    again = ortops.fuse(tmp_path / "paged.onnx", tmp_path / "again.onnx", paged=True)
    assert onnx.load(again.destination).graph == onnx.load(tmp_path / "paged.onnx").graph


def test_last_token_logits_skip_the_projection_of_the_rest(tmp_path):
    whole = packed(convert(Decoder(), tmp_path), IDS)
    last = packed(convert(Decoder(), tmp_path, last_token_logits=True), IDS, last_only=True)
    assert_close(last[0], whole[0][[5, 6, 11, 13]])
    assert_close(last[1], whole[1][[4, 5, 13]])
    nodes = onnx.load(tmp_path / "paged.onnx").graph.node
    head = [node for node in nodes if node.op_type == "MatMul"][-1]
    assert [node.op_type for node in nodes if head.input[0] in node.output] == ["Gather"]


class Stateful(Decoder):
    def feed_forward(self, x):
        state = self.input(f"state_{len(self.presents)}", FLOAT, "batch", 1, self.hidden)
        shifted = self.op("Slice", self.op("Concat", state, x, axis=1), [0], [-1], [1])
        return super().feed_forward(shifted)


class LengthScaled(Decoder):
    def feed_forward(self, x):
        return self.op("Div", super().feed_forward(x), self.cast(self.total, FLOAT))


class Typed(Decoder):
    def tables(self, positions):
        types = self.input("token_type_ids", INT64, "batch", "new")
        self.embedded = self.op("Gather", self.weight(16, self.hidden), types)
        return super().tables(positions)

    def attention(self, x, layer, pasts):
        return super().attention(self.op("Add", x, self.embedded), layer, pasts)


@pytest.mark.parametrize(
    ("decoder", "cause"),
    [
        (variants.Alibi(), "needs a bias"),
        (variants.Chunked(), "needs a bias"),
        (variants.Convolved(), "mixes tokens"),
        (variants.Accumulated(), "mixes tokens"),
        (variants.Quantized(), "DynamicQuantizeLinear .* mixes tokens"),
        (Stateful(), "carries state"),
        (LengthScaled(), "whole length"),
        (Typed(position_input=False), "token_type_ids"),
        (Decoder(cache=False), "no KV cache"),
        (Decoder(causal=False), "not causal"),
        (variants.ProbabilitiesRead(), "1 of 2 attention blocks cannot be fused"),
    ],
    ids=lambda x: type(x).__name__,
)
def test_refusals(tmp_path, decoder, cause):
    with pytest.raises(ortops.OrtopsError, match=cause):
        convert(decoder, tmp_path)
    assert not (tmp_path / "paged.onnx").exists()
