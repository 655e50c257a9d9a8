"""Real exports of small transformers models with seeded weights, by both of torch's exporters."""

import warnings

import numpy as np
import onnx_ir as ir
import pytest
from devices import open_session

import ortops
from ortops._export.cache import FlatCache
from ortops._export.decoder import Decoder, step_inputs
from ortops._export.trace import trace
from passes.running import assert_close, fuse_and_compare, grow, page_and_compare, text

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
WINDOWED = {**GROUPED, "sliding_window": 5, "layer_types": ["sliding_attention"]}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
MROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
LATENT = {"intermediate_size": 32, "num_key_value_heads": 4, "first_k_dense_replace": 1}
LATENT |= {"q_lora_rank": 24, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
CONFIGS = {
    "llama": GROUPED,
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 3.0},
    "gpt2": {},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 32},
    "falcon": {"multi_query": True},
    "gpt_oss": {**WINDOWED, "num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_5_text": {**GROUPED, "layer_types": ["full_attention"], "rope_parameters": MROPE},
    "deepseek_v3": {**LATENT, "v_head_dim": 16},
    "bloom": {},
}


def build(family, attention):
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **SIZES, **CONFIGS[family], **ids)
    experts = {"experts_implementation": "batched_mm"} if family == "gpt_oss" else {}
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, **experts
    )
    with torch.no_grad():  # the default weights are so small that attention would be uniform
        for weights in model.parameters():
            weights += torch.randn_like(weights) * 0.15
    return model.eval()


def torchscript(model, path):
    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, positions, *past):
            cache = FlatCache(model, dict(zip(start.read(), past)))
            logits = decoder.run(dict(zip(sample, (ids, mask, positions))), cache)
            return logits, *cache.read().values()

    decoder, start = Decoder(model), FlatCache(model, {})
    sample = decoder.sample(batch=3, length=9)
    with torch.no_grad():
        decoder.run(step_inputs(sample, 0, 5), start)
    inputs, past = step_inputs(sample, 5, 9).values(), start.read().values()
    axes = {
        "input_ids": {0: "batch", 1: "new"},
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": {0: "batch", 1: "new"},
        **{f"past_key_values.0.{kind}": {0: "batch", 2: "past"} for kind in ("key", "value")},
    }
    names = {
        "input_names": list(axes),
        "output_names": ["logits", "present.0.key", "present.0.value"],
    }
    axes["logits"] = axes["input_ids"]
    axes |= {name: {0: "batch", 2: "total"} for name in names["output_names"][1:]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Flat().eval(), (*inputs, *past), path, dynamo=False, dynamic_axes=axes, **names
        )


def dynamo(model, path):
    ir.save(trace(Decoder(model)), path)


@pytest.mark.parametrize(
    ("family", "attention", "export", "features"),
    [
        ("llama", "sdpa", dynamo, {"rotary", "head repeat"}),
        ("gemma2", "eager", torchscript, {"softcap 3", "window 5"}),
        ("gpt2", "sdpa", torchscript, {"packed QKV"}),
        ("gptj", "eager", torchscript, {"partial interleaved rotary"}),
        ("gpt_neox", "sdpa", torchscript, {"partial rotary"}),
        ("falcon", "eager", torchscript, {"packed QKV", "head repeat"}),
        ("gpt_oss", "eager", torchscript, {"sinks", "window 5"}),
        ("qwen3_5_text", "eager", torchscript, {"output gate", "Q norm", "K norm"}),
        ("deepseek_v3", "sdpa", torchscript, set()),
        ("bloom", "eager", dynamo, {"bias"}),
    ],
)
def test_an_export_gives_pytorchs_logits(tmp_path, family, attention, export, features):
    model, source = build(family, attention), tmp_path / "model.onnx"
    export(model, source)
    report = fuse_and_compare(source, strict=True)
    assert set(report.blocks[0].absorbed) >= features | {"causal mask", "padding"}
    assert report.in_place == (family != "deepseek_v3") == (not report.notes)

    inputs = dict(zip(("input_ids", "attention_mask", "position_ids"), text()))
    with torch.no_grad():
        want = model(**{name: torch.from_numpy(x) for name, x in inputs.items()}).logits
    got = grow(open_session(report.destination, "cpu"), text())
    assert_close(got, np.asarray(want), inputs["attention_mask"])

    if "bias" in features:
        with pytest.raises(ortops.OrtopsError, match="needs a bias"):
            page_and_compare(source)
    else:
        page_and_compare(source)


def test_an_image_encoder(tmp_path):
    torch.manual_seed(0)
    sizes = {**SIZES, "intermediate_size": 32, "initializer_range": 0.15}
    config = transformers.AutoConfig.for_model("vit", **sizes, image_size=12, patch_size=4)
    model, images = transformers.AutoModel.from_config(config).eval(), torch.randn(3, 3, 12, 12)
    names = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (images[:2],), tmp_path / "m.onnx", dynamo=False, **names)
    fused = ortops.fuse(tmp_path / "m.onnx", tmp_path / "fused.onnx", strict=True).destination
    got = open_session(fused, "cpu").run(None, {"images": images.numpy()})[0]
    assert_close(got, model(images).last_hidden_state.detach().numpy())
