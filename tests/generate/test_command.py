"""`ortops generate`."""

import copy
import io
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from toy_models import write_bigram_model, write_byte_tokenizer, write_scripted_model

from ortops import OrtopsError
from ortops._generate import prepare


@pytest.fixture
def generate(ortops):
    return lambda *arguments: ortops("generate", *arguments, "--max-new-tokens=10")


def records(output):
    return [json.loads(line) for line in output.rstrip("\n").split("\n")]


def converted(tmp_path):
    return tmp_path.glob("cache/models/*/model/model.onnx")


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

    def export(source, folder, dtype, **options):  # the session's export, to spare tracing it again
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
            raise OrtopsError(f"{source}: it needs a bias")
        return real_fuse(source, destination, **options)

    real_fuse = prepare.fuse
    monkeypatch.setattr(prepare, "fuse", fuse)
    _, output, errors = generate(exported, "--prompt=Hello", "--prompt=Hi", "--json")
    assert [x["tokens"] for x in records(output)] == [greedy(b"Hello", 10), greedy(b"Hi", 10)]
    assert "one at a time: it needs a bias" in errors


@pytest.mark.parametrize("model", ["exported", "fused"])
def test_generate_converts_an_onnx_model_and_leaves_it_alone(generate, model, greedy, request):
    folder = request.getfixturevalue(model)
    before = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    _, output, errors = generate(folder, "--prompt=Hello", "--json")
    assert records(output)[0]["tokens"] == greedy(b"Hello", 10)
    assert "one at a time" not in errors
    assert before == {file: file.stat().st_mtime_ns for file in folder.iterdir()}


def test_a_quantized_cache_is_another_conversion(generate, exported, greedy, device, tmp_path):
    options = [exported, "--prompt=Hello", "--json", "--device", device]
    for cache in ([], ["--kv-cache=uint8"]):
        assert records(generate(*options, *cache)[1])[0]["tokens"][:3] == greedy(b"Hello", 3)
    graphs = [onnx.load(file, load_external_data=False).graph for file in converted(tmp_path)]
    types = {graph.output[-1].type.tensor_type.elem_type for graph in graphs}
    assert len(types) == len(graphs) == 2


def test_a_gpu_gets_the_checkpoints_type_and_weights_can_be_quantized(
    generate, llama, checkpoint, greedy, device, tmp_path
):
    folder = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    copy.deepcopy(llama).half().save_pretrained(folder)
    _, output, errors = generate(
        folder, "--prompt=Hello", "--json", "--weights=int8", "--device", device
    )
    assert "warning" not in errors
    assert records(output)[0]["tokens"][:3] == greedy(b"Hello", 3)
    (graph,) = (onnx.load(file, load_external_data=False).graph for file in converted(tmp_path))
    wanted = onnx.TensorProto.FLOAT16 if device == "cuda" else onnx.TensorProto.FLOAT
    assert graph.output[0].type.tensor_type.elem_type == wanted
    assert "MatMulNBits" in {node.op_type for node in graph.node}


def test_a_system_prompt_implies_a_chat(generate, paged, greedy):
    options = ["--system=S", "--prompt=U", "--json", "--temperature=2", "--top-k=1"]
    (record,) = records(generate(paged, *options)[1])
    assert record["tokens"] == greedy(b"[system]S[user]U[assistant]", 10)


def test_a_stop_string_ends_the_text(generate, tmp_path):
    model = write_scripted_model(tmp_path / "model", b"abcdefg")
    assert generate(model, "--prompt=a", "--stop=x", "--stop=de")[:2] == (0, "bc\n")


def test_a_prompt_that_fails_is_reported_and_the_others_are_answered(generate, tmp_path):
    table = np.eye(258)
    table[ord("x")] = np.nan
    model = write_bigram_model(write_byte_tokenizer(tmp_path / "model"), table)
    status, output, errors = generate(model, "--prompt=x", "--prompt=a")
    assert (status, output) == (1, f"[1] x\n\n\n[2] a\n{'a' * 10}\n")
    assert "error: prompt 1: its logits are not finite" in errors


def test_with_no_prompt_a_terminal_gets_a_chat_that_remembers(generate, paged, greedy, monkeypatch):
    typed = io.StringIO(f"Hi\n\n{'too long ' * 40}\nMore\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    status, output, errors = generate(paged)
    history, answers = "", []
    for message in ("Hi", "More"):
        history += f"[user]{message}[assistant]"
        answers.append(bytes(greedy(history.encode(), 10)).decode(errors="replace"))
        history += answers[-1]
    assert (status, output) == (0, "> {}\n> > > {}\n> \n".format(*answers))
    assert "never fit in the model's context" in errors


def test_generating_imports_neither_torch_nor_transformers(paged):
    code = (
        "import sys; from ortops._cli import main; main(sys.argv[1:]); "
        "sys.exit(bool({'torch', 'transformers', 'onnxruntime_extensions'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", code, "generate", paged, "--chat", "--prompt=Hi"]
    assert "tokens/s" in subprocess.run(command, capture_output=True, text=True, check=True).stderr


@pytest.mark.network
def test_an_id_is_found_in_a_process_that_has_imported_nothing_else():
    program = "from ortops._generate.prepare import locate; print(locate('EleutherAI/pythia-70m'))"
    found = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "snapshots" in found.stdout, found.stderr
