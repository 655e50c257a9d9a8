"""Seeded models whose attention is not a decoder's step. Each makes its own inputs for any size."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from passes.decoder import BOOL, INT64, Decoder


@dataclass
class Encoder(Decoder):
    """Self-attention over padded embeddings."""

    heads: int = 2
    head_size: int = 32

    def build(self):
        self.random = np.random.default_rng(0)
        imports = {"": self.opset, "com.microsoft": 1}
        self.graph = ir.Graph([], [], nodes=[], opset_imports=imports, name="encoder")
        self.output(self.forward(), "result", None, None, self.hidden)
        return ir.Model(self.graph, ir_version=10)

    def lengths(self, batch, n, m):
        """What the named axes are in a run."""
        return {"batch": batch, "n": n, "m": m}

    def feed(self, *sizes):
        random, lengths, feed = np.random.default_rng(1), self.lengths(*sizes), {}
        for given in self.graph.inputs:
            shape = [dim if isinstance(dim, int) else lengths[dim.value] for dim in given.shape]
            if given.dtype.is_floating_point():
                array = random.standard_normal(shape)
            else:
                array = np.arange(shape[1]) < shape[1] - 2 * np.arange(shape[0])[:, None]
            feed[given.name] = array.astype(given.dtype.numpy())
        return feed

    def forward(self):
        x = self.tokens("x", "n")
        return self.block(x, x, self.padding("n"))

    def tokens(self, name, length):
        return self.input(name, self.dtype, "batch", length, self.hidden)

    def padding(self, length):
        real = self.cast(self.input("mask", INT64, "batch", length), BOOL)
        shown = self.op("Unsqueeze", real, [1, 2])
        return self.op("Where", shown, self.real(0), self.real(-np.inf))

    def block(self, x, context, bias=None):
        return self.op("Add", x, self.mix(*map(self.by_head, (x, context, context)), bias))

    def by_head(self, x):
        projected = self.linear(x, self.hidden, self.hidden)
        heads = self.op("Reshape", projected, [0, 0, self.heads, self.head_size])
        return self.op("Transpose", heads, perm=[0, 2, 1, 3])

    def mix(self, q, k, v, bias):
        merged = self.op("Transpose", self.weigh(q, k, v, bias), perm=[0, 2, 1, 3])
        return self.op("Reshape", merged, [0, 0, self.hidden])

    def weigh(self, q, k, v, bias):
        product = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.scale(product)
        scores = scores if bias is None else self.op("Add", scores, bias)
        return self.op("MatMul", self.op("Softmax", scores, axis=-1), v)

    def scale(self, product):
        return self.op("Mul", product, self.real(self.head_size**-0.5))

    def patches(self, signal, *kernel):
        weights = self.random.standard_normal((self.hidden, 1, *kernel)) / np.prod(kernel) ** 0.5
        channels = self.op("Conv", signal, self.real(weights), strides=kernel)
        return self.op("Transpose", self.op("Reshape", channels, [0, 0, -1]), perm=[0, 2, 1])


class ScaledByHead(Encoder):
    def scale(self, product):
        return super().scale(self.op("Mul", product, self.real([[[0.5]], [[1.5]]])))


class Cross(Encoder):
    def forward(self):
        return self.block(self.tokens("x", "n"), self.tokens("context", "m"), self.padding("m"))


class CachedCross(Encoder):
    def forward(self):
        q = self.by_head(self.tokens("x", "n"))
        shape = "batch", self.heads, "m", self.head_size
        k, v = (self.input(name, self.dtype, *shape) for name in ("keys", "values"))
        return self.mix(q, k, v, self.padding("m"))


class Joint(Encoder):
    """An image of any size and a caption form one sequence."""

    def forward(self):
        image = self.input("image", self.dtype, "batch", 1, "n", "m")
        x = self.op("Concat", self.tokens("caption", "words"), self.patches(image, 2, 2), axis=1)
        return self.block(x, x)

    def lengths(self, batch, n, m):
        return super().lengths(batch, n, m) | {"words": n + m}


class Resized(Encoder):
    """The caller chooses the size, so no shape before the block can be derived."""

    def forward(self):
        image = self.input("image", self.dtype, "batch", 1, "n", "m")
        x = self.patches(
            self.op("Resize", image, None, self.input("zoom", ir.DataType.FLOAT, 4)), 2, 2
        )
        return self.block(x, x)

    def feed(self, *sizes):
        return super().feed(*sizes) | {"zoom": np.array([1, 1, 2, 1.5], np.float32)}


class ManyPatches(Encoder):
    def forward(self):
        x = self.patches(self.input("image", self.dtype, "batch", 1, 80, 80), 2, 2)
        x = self.op("Reshape", x, [-1, 1600, self.hidden])
        return self.block(x, x)


class Windows(Encoder):
    """Windows are folded into the batch, and each of an image's three has a bias of its own."""

    def forward(self):
        x = self.op("Reshape", self.tokens("x", 24), [-1, 8, self.hidden])
        bias = self.real(self.random.standard_normal((3, self.heads, 8, 8)))
        copies = self.vector(self.length(self.graph.inputs[0], 0), 1, 1, 1)
        return self.block(x, x, self.op("Tile", bias, copies))


class TimeMajor(Encoder):
    """Frames of a sound, with time as the first axis. A short sound has only one."""

    def forward(self):
        x = self.patches(self.input("sound", self.dtype, "batch", 1, "samples"), 60)
        return self.block(x, x)

    def by_head(self, x):
        projected = self.linear(self.op("Transpose", x, perm=[1, 0, 2]), self.hidden, self.hidden)
        heads = self.op("Reshape", projected, [0, 0, self.heads, self.head_size])
        return self.op("Transpose", heads, perm=[1, 2, 0, 3])

    def lengths(self, batch, n, m):
        return {"batch": batch, "samples": 60 * n}


class LearnedQueries(Encoder):
    """Weights attend to each other, and then to the input."""

    def forward(self):
        context = self.tokens("context", "m")
        shape = self.vector(self.length(context, 0), 1, 1)
        x = self.op("Expand", self.weight(6, self.hidden, scale=1), shape)
        return self.block(self.block(x, x), context)


class Standard(Cross):
    def weigh(self, q, k, v, bias):
        rows = self.op("Expand", bias, self.vector(1, 1, self.length(q, 2), 1))
        return self.op("Attention", q, k, v, rows)


class MultiHead(Encoder):
    """ONNX Runtime's operator, with its projection bias and its padding mask."""

    def forward(self):
        x, context = self.tokens("x", "n"), self.tokens("context", "m")
        qkv = (self.linear(source, self.hidden, self.hidden) for source in (x, context, context))
        bias = self.real(self.random.standard_normal(3 * self.hidden) / 4)
        mask = self.input("mask", ir.DataType.INT32, "batch", "m")
        options = {"domain": "com.microsoft", "num_heads": self.heads}
        return self.op("MultiHeadAttention", *qkv, bias, mask, **options)
