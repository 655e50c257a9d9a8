"""bfloat16, for which ORT has no arithmetic on the CPU."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortops import Generator, fuse
from ortops._export.bfloat16 import widen_forbidden_nodes


def test_a_widened_graph_output_keeps_its_name_and_type():
    text = """<ir_version: 10, opset_import: ["": 18]>
        top (bfloat16[4] x, int64[1] k) => (bfloat16[2] best, int64[2] at) { best, at = TopK(x, k) }
    """
    model = ir.from_proto(onnx.parser.parse_model(text))
    widen_forbidden_nodes(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert [(x.name, x.dtype.name) for x in model.graph.outputs] == [
        ("best", "BFLOAT16"),
        ("at", "INT64"),
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_router_keeps_its_probabilities_in_float32(export_of, dtype, tmp_path):
    """Rounded to 16 bits, they would choose other experts than transformers does."""
    _, exported = export_of("gemma4", dtype=dtype)
    graph = ir.load(fuse(exported, tmp_path, strict=True, paged=True).destination).graph
    routers = [node for node in graph if node.op_type == "Softmax"]
    assert {node.inputs[0].dtype for node in routers} == {ir.DataType.FLOAT}


def test_generated_tokens_are_the_best_within_rounding(gpu, ortops, llama, checkpoint, tmp_path):
    import torch

    assert ortops("export", checkpoint, tmp_path / "onnx", "--dtype=bfloat16")[0] == 0
    prompts = [np.random.default_rng(n).integers(256, size=n).tolist() for n in (5, 70)]
    narrow = copy.deepcopy(llama).bfloat16()
    for options in ([], ["--paged"]):
        folder = tmp_path / f"fused{len(options)}"
        assert ortops("fuse", tmp_path / "onnx", folder, "--strict", *options)[0] == 0
        requests = Generator(folder, device=gpu).generate(prompts, max_new_tokens=12)
        for prompt, request in zip(prompts, requests):
            ids = torch.tensor([prompt + request.tokens[:-1]])
            with torch.no_grad():
                exact, plain = (
                    model(ids).logits[0, len(prompt) - 1 :] for model in (llama, narrow)
                )
            shortfall = exact.max(1).values - exact[range(len(exact)), request.tokens]
            # Two logits decide, and each may have twice PyTorch's own error in bfloat16.
            assert shortfall.max() <= 4 * (plain.float() - exact).abs().max()
