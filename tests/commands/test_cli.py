import json
import re
import shutil
import subprocess
import sys

import onnx
import pytest

from ortops import OrtopsError
from ortops._generate import prepare


@pytest.fixture
def generate(ortops):
    pytest.importorskip("onnxruntime_extensions")
    return lambda *arguments: ortops("generate", *arguments, "--max-new-tokens=10")


def records(output):
    return [json.loads(line) for line in output.rstrip("\n").split("\n")]


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, ortops._cli as c; c._parser(); print({'onnx', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_export_writes_a_standard_model_with_its_cache_and_tokenizer(exported):
    onnx.checker.check_model(exported / "model.onnx")
    graph = onnx.load(exported / "model.onnx", load_external_data=False).graph
    cache = ["0.key", "0.value", "1.key", "1.value"]
    tokens = ["input_ids", "attention_mask", "position_ids"]
    assert [x.name for x in graph.input] == tokens + [f"past_key_values.{n}" for n in cache]
    assert [x.name for x in graph.output] == ["logits"] + [f"present.{n}" for n in cache]
    assert {"config.json", "tokenizer.json"} < {file.name for file in exported.iterdir()}


def test_a_checkpoint_that_lacks_weights_is_not_exported(ortops, checkpoint, tmp_path):
    broken = shutil.copytree(checkpoint, tmp_path / "broken")
    config = json.loads((broken / "config.json").read_text()) | {"num_hidden_layers": 3}
    (broken / "config.json").write_text(json.dumps(config))
    status, _, errors = ortops("export", broken, tmp_path / "out")
    assert status == 1
    assert "it lacks model.layers.2." in errors.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]


def test_a_model_with_another_kind_of_state_is_not_exported(ortops, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Lfm2Config(num_hidden_layers=1, layer_types=["conv"], **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    status, _, errors = ortops("export", tmp_path, tmp_path / "out")
    assert status == 1
    assert "has conv layers, whose state is not a KV cache" in errors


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


def test_generate_streams_text_and_says_where_it_ran(generate, paged, greedy, device):
    status, output, errors = generate(paged, "--prompt", "Hello", "--device", device)
    (record,) = records(generate(paged, "--prompt", "Hello", "--device", device, "--json")[1])
    assert status == 0
    assert record["tokens"] == greedy(b"Hello", 10)
    assert output == record["text"] + "\n"
    assert re.fullmatch(rf"Device: {device}.*\. 10 tokens in .* s, .* tokens/s\n", errors)


def test_generate_takes_many_prompts_and_a_chat_template(generate, paged, greedy, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("три\r\n\r\n四\r\n".encode("utf-8-sig"))
    arguments = ["--prompt=one", "--prompt=two", "--prompts-file", tmp_path / "prompts.txt"]
    results = records(generate(paged, *arguments, "--chat", "--json")[1])
    assert [record["prompt"] for record in results] == ["one", "two", "три", "四"]
    for record in results:
        assert record["tokens"] == greedy(f"[user]{record['prompt']}[assistant]".encode(), 10)


def test_a_seed_repeats_a_sample(generate, paged):
    options = [paged, "--prompt=Hi", "--temperature=1.5", "--top-p=0.95", "--json"]
    first, again, other = (generate(*options, "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == again != other


def test_a_checkpoint_is_converted_once_and_again_when_it_changes(
    generate, checkpoint, exported, greedy, monkeypatch, tmp_path
):
    calls = []

    def export(source, folder, dtype):  # the session's export, to spare tracing it again
        calls.append(source)
        return shutil.copytree(exported, folder, dirs_exist_ok=True) / "model.onnx"

    monkeypatch.setattr(prepare, "export", export)
    folder = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    for exports in (1, 1, 2):
        if exports == 2:
            (folder / "model.safetensors").touch()
        (record,) = records(generate(folder, "--prompt=Hello", "--json")[1])
        assert record["tokens"] == greedy(b"Hello", 10)
        assert len(calls) == exports


def test_a_model_that_cannot_be_paged_still_generates(generate, exported, greedy, monkeypatch):
    def fuse(source, destination, paged=False, **options):
        if paged:
            raise OrtopsError(f"{source} needs a bias")
        return real_fuse(source, destination, **options)

    real_fuse = prepare.fuse
    monkeypatch.setattr(prepare, "fuse", fuse)
    _, output, errors = generate(exported, "--prompt=Hello", "--prompt=Hi", "--json")
    assert [x["tokens"] for x in records(output)] == [greedy(b"Hello", 10), greedy(b"Hi", 10)]
    assert "one at a time: this needs a bias" in errors


@pytest.mark.parametrize("model", ["exported", "fused"])
def test_generate_converts_an_onnx_model_and_leaves_it_alone(generate, model, greedy, request):
    folder = request.getfixturevalue(model)
    before = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    _, output, errors = generate(folder, "--prompt=Hello", "--json")
    assert records(output)[0]["tokens"] == greedy(b"Hello", 10)
    assert "one at a time" not in errors
    assert before == {file: file.stat().st_mtime_ns for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("generate {paged}", "give a prompt"),
        ("generate {paged} --prompt=a --max-new-tokens=0", "above 0"),
        ("generate {paged} --prompt=a --temperature=nan", "temperature must be"),
        ("generate {paged} --prompt=a --top-p=0.5", "needs a temperature"),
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
        ("genai {tmp}", "has no genai_config.json"),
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
