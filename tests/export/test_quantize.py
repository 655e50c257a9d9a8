"""`--weights`."""

import numpy as np
import onnx_ir as ir
import pytest
from devices import open_session
from passes.running import grow, operators, text

import ortops
from export.families import build
from ortops._export.quantize import quantize_weights


def quantized(exported, bits, path):
    model = ir.load(exported / "model.onnx")
    quantize_weights(model, bits)
    ir.save(model, path, external_data=f"{path.name}.data")
    return path


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_weights_shrink_and_logits_err_by_about_a_step(export_of, family, bits, tmp_path):
    _, exported = export_of(family)
    path, inputs = quantized(exported, bits, tmp_path / "model.onnx"), text()
    want, got = (grow(open_session(p, "cpu"), inputs) for p in (exported / "model.onnx", path))
    # The median, since a token whose experts nearly tie may now choose another.
    error = np.median(np.abs(got - want)[inputs[1] == 1]) / want.std()
    assert 0.5 < error * 2**bits < 10
    sizes = [(folder / "model.onnx.data").stat().st_size for folder in (tmp_path, exported)]
    assert sizes[0] < sizes[1] * (bits / 32 + 0.25)
    paged = ortops.fuse(path, tmp_path / "paged.onnx", paged=True).destination
    assert {"MatMulNBits", "QMoE"} <= operators(paged).keys()


def test_the_command_quantizes_a_tied_head_and_keeps_the_embedding(ortops, tmp_path):
    build("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    assert ortops("export", tmp_path, tmp_path / "out", "--weights=int4")[0] == 0
    assert operators(tmp_path / "out" / "model.onnx")["MatMulNBits"] == 3 * 7 + 1
