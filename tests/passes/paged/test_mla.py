"""Multi-head latent attention."""

import onnx
import pytest
from devices import open_session

import ortops
from passes.decoder import Decoder
from passes.paged.converting import convert, relative_error
from passes.running import page_and_compare


class Latent(Decoder):
    """Caches a compressed vector and a rotated key, and expands the first after the Concat."""

    def attention(self, x, layer, pasts):
        plain, turned = (
            self.split_heads(x, self.heads),
            self.prepare(self.split_heads(x, self.heads)),
        )
        new = self.split_heads(x, 1), self.prepare(self.split_heads(x, 1))
        latent, key = (self.op("Concat", *pair, axis=2) for pair in zip(pasts, new))
        self.presents += [latent, key]
        key = self.op("Expand", key, [1, self.heads, 1, 1])
        k, v = self.op("Concat", self.expand(latent), key, axis=3), self.expand(latent)
        q = self.op("Concat", plain, turned, axis=3)
        product = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.scores(self.op("Mul", product, self.real(0.15)), layer)
        mixed = self.op("MatMul", self.probabilities(scores), v)
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def expand(self, latent):
        wide = self.linear(latent, self.head_size, self.hidden)
        heads = self.op("Reshape", wide, self.vector(self.batch, -1, self.heads, self.head_size))
        return self.op("Transpose", heads, perm=[0, 2, 1, 3])


class CurvedLatent(Latent):
    def expand(self, latent):
        return super().expand(self.op("Tanh", latent))


def test_latents_are_cached_and_never_expanded(tmp_path):
    report = page_and_compare(Latent(kv_heads=1).save(tmp_path / "m.onnx"))
    caches = {g.name: g.shape for g in open_session(report.destination, "cpu").get_inputs()[5:]}
    assert caches == {f"past_key_values.{i}.key": ["num_blocks", 3, 1, 32] for i in range(2)}
    assert 0 < relative_error(Latent(kv_heads=1), tmp_path, "uint8") < 2 / 256
    assert "past_key_values.1.key_rope" in [
        i.name for i in onnx.load(tmp_path / "paged.onnx").graph.input
    ]


def test_an_expansion_that_is_not_linear_is_refused(tmp_path):
    with pytest.raises(ortops.OrtopsError, match="linear up-projection"):
        convert(CurvedLatent(kv_heads=1), tmp_path)
