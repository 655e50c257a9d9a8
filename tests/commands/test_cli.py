import json
import subprocess
import sys

import onnx
import pytest


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, ortops._cli as c; c._parser(); print({'onnx', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_fuse_reports_in_json_and_carries_the_tokenizer(ortops, exported, tmp_path):
    status, output, _ = ortops("fuse", exported, tmp_path / "out", "--json")
    assert status == 0
    assert [block["fused"] for block in json.loads(output)["blocks"]] == [True, True]
    assert (tmp_path / "out" / "tokenizer.json").is_file()


def test_norms_leaves_none_of_their_arithmetic(fused):
    nodes = onnx.load(fused / "model.onnx", load_external_data=False).graph.node
    assert sum(node.op_type.endswith("SimplifiedLayerNormalization") for node in nodes) == 5
    assert all(node.op_type != "ReduceMean" for node in nodes)


def test_pack_qkv_leaves_one_input_for_all_three(fused, paged_last):
    for folder in (fused, paged_last):
        nodes = onnx.load(folder / "model.onnx", load_external_data=False).graph.node
        assert [node.input[1:3] for node in nodes if node.domain == "ortops"] == [["", ""]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("generate {paged}", "give a prompt"),
        ("generate {paged} --prompt=a --max-new-tokens=0", "above 0"),
        ("generate {paged} --prompt=a --temperature=nan", "temperature must be"),
        ("generate {paged} --prompt=a --top-k=-1", "top_k must be"),
        ("generate {paged} --prompt=a --stop=", "--stop is empty"),
        ("generate a/b --prompt=a --kv-cache=int3", "--kv-cache must be one of"),
        ("generate {paged} --prompt=a --weights=int4", "already an ONNX model"),
        ("generate {paged} --prompt=a --dtype=float16", "already an ONNX model"),
        ("generate a/b --prompt=a --dtype=bfloat16 --device=cpu", "no bfloat16 arithmetic"),
        ("generate {paged} --prompts-file={tmp}/none.txt", "none.txt: No such file"),
        ("generate {tmp}/none.onnx --prompt=a", "none.onnx: no such file"),
        ("generate {tmp}/none/model --prompt=a", "none/model does not exist"),
        ("generate {tmp} --prompt=a", "has no config.json"),
        ("generate {paged}/config.json --prompt=a", "not an ONNX model"),
        ("fuse {tmp}/none.onnx {tmp}/out.onnx", "none.onnx"),
        ("fuse {paged} {tmp}/out.onnx --block-size=8", "need --paged"),
        ("export {paged} {paged}/config.json", "is a file"),
        ("genai {tmp}", "is no folder from `ortops fuse`"),
        ("bench nothing --device=cpu", "no row"),
        ("bench ( --device=cpu", "not a regular expression"),
        ("bench --peers=theirs --device=cpu", "no peer is named 'theirs'"),
        ("bench --load={paged}/config.json", "was not written by"),
    ],
)
def test_an_error_is_one_line_that_names_the_cause(ortops, paged, tmp_path, arguments, message):
    words = [word.format(paged=paged, tmp=tmp_path) for word in arguments.split()]
    status, output, errors = ortops(*words)
    assert status != 0
    assert not output
    assert len(errors.splitlines()) == 1
    assert message in errors
