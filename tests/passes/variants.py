"""Decoders that spell one part differently, or that differ slightly in meaning."""

import numpy as np
import onnx_ir as ir

from passes.decoder import FLOAT, Decoder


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


class GroupedEinsum(Decoder):
    def attend(self, q, k, v, layer):
        q = self.op("Reshape", q, self.vector(self.batch, self.kv_heads, -1, self.new, 16))
        product = self.op("Einsum", q, k, equation="bkgsd,bktd->bkgst")
        mask = self.op("Unsqueeze", self.additive_mask(layer), [1])
        scores = self.op("Add", self.op("Mul", product, self.real(0.25)), mask)
        mixed = self.op("Einsum", self.probabilities(scores), v, equation="bkgst,bktd->bkgsd")
        return self.op("Reshape", mixed, self.vector(self.batch, self.heads, self.new, 16))


class Stacked(Decoder):
    """The heads of a group as rows of one matrix."""

    def attend(self, q, k, v, layer):
        def view(x, heads):
            return self.op("Reshape", x, self.vector(self.batch, heads, -1, self.length(x, 3)))

        keys = self.op("Transpose", k, perm=[0, 1, 3, 2])
        product = view(self.op("MatMul", view(q, self.kv_heads), keys), self.heads)
        weights = self.probabilities(self.scores(self.op("Mul", product, self.real(0.25)), layer))
        return view(self.op("MatMul", view(weights, self.kv_heads), v), self.heads)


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


class Alibi(Decoder):
    """One sum of a bias and the mask."""

    def additive_mask(self, layer):
        distance = self.op("Sub", self.keys, self.op("Unsqueeze", self.queries, [1]))
        slopes = self.real(0.5 ** np.arange(self.heads).reshape(-1, 1, 1))
        bias = self.op("Mul", self.cast(distance, FLOAT), slopes)
        return self.op("Add", bias, super().additive_mask(layer))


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


class CroppedTable(Decoder):
    """Rotary tables cut to the total length, and then indexed."""

    def tables(self, positions):
        angles = np.tile(np.arange(4096)[:, None] * np.linspace(1, 0.01, 8), 2)
        end, tables = self.vector(self.total), (np.cos(angles), np.sin(angles))
        crops = (self.cast(self.op("Slice", self.real(t), [0], end), FLOAT) for t in tables)
        return [self.op("Unsqueeze", self.op("Gather", crop, positions), [1]) for crop in crops]


class Builder(Decoder):
    """Stock nodes with whole rotary tables, the way onnxruntime-genai's builder writes them."""

    def attention(self, x, layer, pasts):
        angles = np.arange(40)[:, None] * np.linspace(1, 0.01, self.head_size // 2)
        last = self.op("Sub", self.op("ReduceSum", self.mask, [1], keepdims=0), 1)
        lengths = (self.op("Cast", n, to=6) for n in (last, self.total_length()))
        qkv = self.linear(x, self.hidden, (self.heads + 2 * self.kv_heads) * self.head_size)
        inputs = (
            qkv,
            None,
            None,
            *pasts,
            *lengths,
            self.real(np.cos(angles)),
            self.real(np.sin(angles)),
        )
        sizes = {"num_heads": self.heads, "kv_num_heads": self.kv_heads, "do_rotary": 1}
        output, *presents = self.op(
            "GroupQueryAttention", *inputs, domain="com.microsoft", outputs=3, **sizes
        )
        self.presents += presents
        return output

    def total_length(self):
        return self.length(self.mask, 1)


class Sequenced(Decoder):
    """`split`, as torch's dynamo exporter writes it before optimizing."""

    def split_heads(self, x, heads):
        width = heads * self.head_size
        lengths = [3, width] if heads == self.heads else width
        wide = self.linear(x, self.hidden, 3 + width if heads == self.heads else 2 * width)
        part = self.op("SequenceAt", self.op("SplitToSequence", wide, lengths, axis=2), 1)
        by_head = self.op("Reshape", part, [0, 0, heads, self.head_size])
        return self.op("Transpose", by_head, perm=[0, 2, 1, 3])


class Searched(Decoder):
    """Channels picked by `NonZero`, as in TorchScript's `repeat_interleave`."""

    def tables(self, positions):
        channels = self.op("Reshape", self.op("NonZero", np.ones(self.head_size, bool)), [-1])
        return [self.op("Gather", t, channels, axis=3) for t in super().tables(positions)]


class Routed(Decoder):
    """One expert, which gets as many tokens as choose it."""

    def feed_forward(self, x):
        rows = self.op("Reshape", x, [-1, self.hidden])
        chosen = self.op("Greater", self.op("Gather", rows, 0, axis=1), self.real(0))
        places = self.op("Transpose", self.op("NonZero", chosen))
        result = super().feed_forward(self.op("GatherND", rows, places))
        result = self.op("Reshape", result, self.vector(self.length(places, 0), self.hidden))
        return self.op("Reshape", self.op("ScatterND", rows, places, result), self.op("Shape", x))


class WideInterface(Decoder):
    """fp16 inside, with the fp32 cache that `keep_io_types` leaves."""

    def input(self, name, dtype, *shape):
        if dtype != self.dtype:
            return super().input(name, dtype, *shape)
        return self.cast(super().input(name, FLOAT, *shape), dtype)

    def output(self, value, name, *shape):
        super().output(wide := self.cast(value, FLOAT), name, *shape)
        wide.dtype = FLOAT


class SlicedTable(Decoder):
    """`table[past:total]`, with an offset."""

    def tables(self, _):
        angles = np.tile(np.arange(64)[:, None] * np.linspace(1, 0.01, 8), 2)
        bounds = [self.vector(self.op("Add", length, 2)) for length in (self.past, self.total)]
        return [self.op("Slice", self.real(t), *bounds) for t in (np.cos(angles), np.sin(angles))]


class Convolved(Decoder):
    def feed_forward(self, x):
        weights = self.real(self.random.standard_normal((self.hidden, 1, 3)))
        channels = self.op("Transpose", x, perm=[0, 2, 1])
        mixed = self.op("Conv", channels, weights, group=self.hidden, pads=[2, 0])
        return self.op("Transpose", mixed, perm=[0, 2, 1])


class Accumulated(Decoder):
    def feed_forward(self, x):
        return self.op("CumSum", x, 1)


class Centred(Decoder):
    def feed_forward(self, x):
        return self.op("Sub", x, self.op("ReduceMean", x, [1]))


class Quantized(Decoder):
    def feed_forward(self, x):
        return self.op("DequantizeLinear", *self.op("DynamicQuantizeLinear", x, outputs=3))


class MaskedTwice(Decoder):
    """The mask is applied to the probabilities too, in two spellings."""

    def probabilities(self, scores):
        weights = self.op("Where", self.visible(0), super().probabilities(scores), self.real(0))
        return self.op("Mul", weights, self.cast(self.visible(0), FLOAT))


class ClearedAfterwards(Decoder):
    """A window on the probabilities alone, too long for any small step to show."""

    def probabilities(self, scores):
        weights = super().probabilities(scores)
        distance = self.op("Sub", self.op("Unsqueeze", self.queries, [1]), self.keys)
        cleared = self.op("Where", self.op("Greater", distance, 500), self.real(0), weights)
        return cleared if len(self.presents) == 4 else weights
