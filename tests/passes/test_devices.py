"""Fused and paged models against the unfused one, on each device."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from devices import open_session

import ortops
from passes.decoder import Decoder
from passes.running import assert_close, grow, in_place, open_without_copies, packed, text

# Logits have a deviation near 1.3. The baseline is the unfused model in fp32 on the CPU.
TOLERANCES = {"float32": 1e-4, "float16": 3e-2}
VARIANTS = {"llama": {}, "window": {"windows": (5,), "position_input": False, "opset": 23}}


@pytest.fixture(scope="module", params=[(v, t) for v in VARIANTS for t in TOLERANCES], ids="-".join)
def models(request, tmp_path_factory):
    variant, dtype = request.param
    folder, options = tmp_path_factory.mktemp(variant), {"head_size": 64, **VARIANTS[variant]}
    exact = open_session(Decoder(**options).save(folder / "exact.onnx"), "cpu")
    source = Decoder(dtype=ir.DataType.from_numpy(np.dtype(dtype)), **options)
    return exact, source.save(folder / "export.onnx"), TOLERANCES[dtype]


def fused_session(source, device, paged=False, **cuda_options):
    report = ortops.fuse(source, source.with_name("fused.onnx"), strict=True, paged=paged)
    return open_without_copies(report.destination, device, **cuda_options)


def test_prefill_and_decode(models, device):
    exact, source, tolerance = models
    inputs, session = text(), fused_session(source, device)
    want = grow(exact, inputs)
    assert_close(grow(session, inputs), want, inputs[1], tolerance)
    for full_width in (False, True):
        got = in_place(session, inputs, device=device, full_width=full_width)
        assert_close(got, want, inputs[1], tolerance)


def test_decode_replays_from_one_cuda_graph(models, gpu):
    exact, source, tolerance = models
    inputs, steps = text(), (5, *[1] * 9)

    def graph_for(new_tokens):
        options = ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", "1" if new_tokens == 1 else "-1")
        return options

    session = fused_session(source, gpu, enable_cuda_graph=1)
    got = in_place(session, inputs, steps, gpu, full_width=True, graph_ids=graph_for)
    assert_close(got, grow(exact, inputs, steps), inputs[1], tolerance)


def test_paged_steps_mix_prompts_and_decodes(models, device):
    exact, source, tolerance = models
    ids = np.random.default_rng(1).integers(3, 64, (2, 14))
    want = grow(exact, (ids, np.ones_like(ids), np.tile(np.arange(14), (2, 1))))
    got = packed(fused_session(source, device, paged=True), ids)
    assert_close(np.array(got), want, None, tolerance)
