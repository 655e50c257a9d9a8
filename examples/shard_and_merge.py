"""Attend to a context in two shards and merge them: the result is that of the whole.

Each shard could live on its own device, or one could be a prefix that many requests share.
"""

import numpy as np
import onnx.parser
import onnxruntime as ort

import ortops

HEADER = '<ir_version: 10, opset_import: ["": 21, "ortops": 1]>'
ATTEND = """
attend (float[m, 256] query, float[n, 128] key, float[n, 128] value,
        int32[2] queries, int32[2] keys, int32[1] start) => (float[m, 256] out, float[m, 4] lse) {
    out, lse = ortops.RaggedAttention <num_heads = 4, kv_num_heads = 2> (
        query, key, value, queries, keys, start)
}"""
MERGE = """
merge (float[m, 256] a, float[m, 4] lse_a, float[m, 256] b, float[m, 4] lse_b)
        => (float[m, 256] out, float[m, 4] lse) {
    out, lse = ortops.MergeAttention(a, lse_a, b, lse_b)
}"""

options = ort.SessionOptions()
ortops.register(options)
attend, merge = (
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    for model in map(onnx.parser.parse_model, (HEADER + ATTEND, HEADER + MERGE))
)

# The last 8 tokens of a context of 1000.
rng = np.random.default_rng(0)
query = rng.standard_normal((8, 256), np.float32)
key, value = rng.standard_normal((2, 1000, 128), np.float32)


def attend_to(first: int, end: int) -> list[np.ndarray]:
    feeds = {"query": query, "key": key[first:end], "value": value[first:end]}
    # `start` is the first query's position, counted from this shard's first key.
    lengths = {"queries": [0, 8], "keys": [0, end - first], "start": [992 - first]}
    return list(attend.run(None, feeds | {k: np.array(x, np.int32) for k, x in lengths.items()}))


whole, _ = attend_to(0, 1000)
shards = [*attend_to(0, 600), *attend_to(600, 1000)]
merged, _ = merge.run(None, dict(zip(("a", "lse_a", "b", "lse_b"), shards)))
print(f"largest difference: {np.abs(merged - whole).max():.1e}")
