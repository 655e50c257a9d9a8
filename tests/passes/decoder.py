"""A seeded Llama-shaped decoder written straight in ONNX. Subclasses respell or bend one part."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
END = np.iinfo(np.int64).max


@dataclass
class Decoder:
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    mlp: int = 32
    vocabulary: int = 64
    dtype: ir.DataType = FLOAT
    opset: int = 18
    windows: tuple = ()  # of the first layers; None for none
    causal: bool = True
    cache: bool = True
    mask_input: bool = True
    position_input: bool = True

    @property
    def hidden(self):
        return self.heads * self.head_size

    def save(self, path, **options):
        ir.save(self.build(), path, **options)
        return path

    def build(self):
        self.random, self.extra_outputs = np.random.default_rng(0), []
        imports = {"": self.opset, "com.microsoft": 1}
        self.graph = ir.Graph([], [], nodes=[], opset_imports=imports, name="decoder")
        ids = self.input("input_ids", INT64, "batch", "new")
        self.mask = self.mask_input and self.input("attention_mask", INT64, "batch", "total")
        given = self.position_input and self.input("position_ids", INT64, "batch", "new")
        shape = ("batch", self.kv_heads, "past", self.head_size)
        names = [
            f"{i}.{kind}" for i in range(self.layers * self.cache) for kind in ("key", "value")
        ]
        pasts = [self.input(f"past_key_values.{name}", self.dtype, *shape) for name in names]

        self.batch, self.new = self.length(ids, 0), self.length(ids, 1)
        self.past = self.length(pasts[0], -2) if pasts else self.constant(0)
        self.total = self.op("Add", self.past, self.new)
        self.queries = self.op("Range", self.past, self.total, 1)
        self.keys = self.op("Range", 0, self.total, 1)
        self.cos, self.sin = self.tables(given or self.op("Unsqueeze", self.queries, [0]))
        self.presents = []
        x = self.op("Gather", self.weight(self.vocabulary, self.hidden, scale=1), ids)
        for layer in range(self.layers):
            attended = self.attention(self.norm(x), layer, pasts[2 * layer : 2 * layer + 2])
            x = self.op("Add", x, self.linear(attended, self.hidden, self.hidden))
            x = self.op("Add", x, self.feed_forward(self.norm(x)))
        logits = self.linear(self.norm(x), self.hidden, self.vocabulary)
        self.output(logits, "logits", "batch", "new", self.vocabulary)
        for name, present in zip(names, self.presents):
            self.output(present, f"present.{name}", "batch", self.kv_heads, None, self.head_size)
        for index, value in enumerate(self.extra_outputs):
            self.output(value, f"extra.{index}", *[None] * 4)
        return ir.Model(self.graph, ir_version=10)

    # The parts

    def tables(self, positions):
        frequencies = 100.0 ** -np.linspace(0, 1, self.head_size // 2, dtype=np.float32)
        positions = self.cast(self.op("Unsqueeze", positions, [1, 3]), FLOAT)
        angles = self.op("Mul", positions, self.constant(frequencies))
        angles = self.op("Concat", angles, angles, axis=-1)
        return [self.cast(self.op(kind, angles), self.dtype) for kind in ("Cos", "Sin")]

    def norm(self, x, width=None):
        x = self.cast(x, FLOAT)
        squares = self.op("Mul", x, x)
        axes = {"axes": [-1]} if self.opset < 18 else {}
        mean = self.op("ReduceMean", squares, *([] if axes else [[-1]]), **axes)
        x = self.op("Div", x, self.op("Sqrt", self.op("Add", mean, self.real(1e-5, FLOAT))))
        return self.gain(x, width or self.hidden)

    def gain(self, x, width):
        weights = self.real(1 + 0.2 * self.random.standard_normal(width))
        return self.op("Mul", self.cast(x, self.dtype), weights)

    def feed_forward(self, x):
        gate, up = (self.linear(x, self.hidden, self.mlp) for _ in range(2))
        activated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.linear(activated, self.mlp, self.hidden)

    def attention(self, x, layer, pasts):
        q, k, v = (self.split_heads(x, n) for n in (self.heads, self.kv_heads, self.kv_heads))
        q, k = self.prepare(q), self.prepare(k)
        if pasts:
            k, v = map(self.append, pasts, (k, v))
            self.presents += [k, v]
        mixed = self.attend(q, k, v, layer)
        merged = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
        return self.op("Reshape", merged, self.vector(self.batch, self.new, -1))

    def append(self, past, new):
        return self.op("Concat", past, new, axis=2)

    def split_heads(self, x, heads):
        projected = self.linear(x, self.hidden, heads * self.head_size)
        shape = self.vector(self.length(x, 0), self.length(x, 1), heads, self.head_size)
        return self.op("Transpose", self.op("Reshape", projected, shape), perm=[0, 2, 1, 3])

    def prepare(self, x):
        half = self.head_size // 2
        first, second = (
            self.op("Slice", x, [0], [half], [3]),
            self.op("Slice", x, [half], [END], [3]),
        )
        turned = self.op("Concat", self.op("Neg", second), first, axis=3)
        return self.op("Add", self.op("Mul", x, self.cos), self.op("Mul", turned, self.sin))

    def repeat(self, x):
        group, total = self.heads // self.kv_heads, self.length(x, 2)
        shape = self.vector(self.batch, self.kv_heads, group, total, self.head_size)
        copies = self.op("Expand", self.op("Unsqueeze", x, [2]), shape)
        return self.op("Reshape", copies, self.vector(self.batch, self.heads, total, -1))

    def attend(self, q, k, v, layer):
        product = self.op("MatMul", q, self.op("Transpose", self.repeat(k), perm=[0, 1, 3, 2]))
        scores = self.scores(self.op("Mul", product, self.real(self.head_size**-0.5)), layer)
        return self.op("MatMul", self.probabilities(scores), self.repeat(v))

    def scores(self, scaled, layer):
        return self.op("Add", scaled, self.additive_mask(layer))

    def probabilities(self, scores):
        return self.cast(self.op("Softmax", self.cast(scores, FLOAT), axis=-1), self.dtype)

    def additive_mask(self, layer):
        lowest = self.real(-65504 if self.dtype == ir.DataType.FLOAT16 else -3e38, FLOAT)
        hidden = self.op("Where", self.visible(layer), self.real(0, FLOAT), lowest)
        return self.cast(hidden, self.dtype)

    def visible(self, layer):
        visible = self.band(self.op("Unsqueeze", self.queries, [1]), layer)
        if self.mask:
            real = self.op("Unsqueeze", self.cast(self.mask, BOOL), [1, 2])
            visible = self.op("And", visible, real)
        return visible

    def band(self, queries, layer):
        limit = queries if self.causal else self.op("Add", self.op("Mul", queries, 0), self.total)
        visible = self.op("LessOrEqual", self.keys, limit)
        if window := (*self.windows, *[None] * self.layers)[layer]:
            recent = self.op("Greater", self.keys, self.op("Sub", queries, window))
            visible = self.op("And", visible, recent)
        return visible

    def linear(self, x, rows, columns):
        return self.op("MatMul", x, self.weight(rows, columns))

    # Graph building

    def op(self, op_type, *inputs, domain="", outputs=1, **attributes):
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs)
        self.graph.append(node)
        return node.outputs[0] if outputs == 1 else node.outputs

    def constant(self, elements):
        return self.op("Constant", value=ir.tensor(np.asarray(elements)))

    def real(self, elements, dtype=None):
        return self.constant(np.asarray(elements).astype((dtype or self.dtype).numpy()))

    def weight(self, rows, columns, scale=None):
        elements = self.random.standard_normal((rows, columns)) * (scale or 1.3 * rows**-0.5)
        return self.initializer(ir.tensor(elements.astype(self.dtype.numpy())))

    def initializer(self, tensor):
        value = ir.Value(name=f"weight_{len(self.graph.initializers)}", const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def cast(self, x, dtype):
        return self.op("Cast", x, to=dtype.value)

    def length(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def vector(self, *scalars):
        parts = [[x] if isinstance(x, int) else self.op("Unsqueeze", x, [0]) for x in scalars]
        return self.op("Concat", *parts, axis=0)

    def input(self, name, dtype, *shape):
        self.graph.inputs.append(ir.val(name, dtype, shape))
        return self.graph.inputs[-1]

    def output(self, value, name, *shape):
        value.name, value.dtype, value.shape = name, self.dtype, ir.Shape(shape)
        self.graph.outputs.append(value)
