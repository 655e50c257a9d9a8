import contextlib
import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from toy_models import write_bigram_model, write_byte_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_grammar_makes_a_random_model_write_the_schema(tmp_path, capsys):
    pytest.importorskip("llguidance")
    table = np.random.default_rng(0).standard_normal((258, 300))  # wider than the tokenizer
    model = write_bigram_model(write_byte_tokenizer(tmp_path), table)
    runpy.run_path(str(EXAMPLES / "json_output.py"))["main"](str(model), "Hi")
    answer = json.loads(capsys.readouterr().out)
    assert {key: type(value) for key, value in answer.items()} == {"city": str, "has_river": bool}


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """A Ray cluster that talks to nothing but loopback."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: use 127.0.0.1
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")  # or Ray reports that they are off
    # Without this file, the head node asks the clouds' metadata services where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 1\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    # A node waits only 15 s for its agents, too little for each to compile Ray's sources anew.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))
    cluster = pytest.importorskip("ray.cluster_utils").Cluster()
    try:
        small = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}
        small["node_ip_address"] = "127.0.0.1"
        cluster.add_node(**small, include_dashboard=False)
        cluster.add_node(**small)
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        yield cluster
    finally:
        cluster.shutdown()


def kill_a_busy_worker(job):
    import psutil  # comes with Ray

    while job.poll() is None:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, IndexError):
                title = process.cmdline()[0]
                if title.startswith("ray::MapWorker") and title.endswith(".submit"):
                    return process.kill()
        time.sleep(0.05)
    pytest.fail("the job ended before a worker could be killed")


def test_ray_answers_every_prompt_in_order_though_a_worker_dies(two_nodes, tmp_path):
    model = write_bigram_model(write_byte_tokenizer(tmp_path / "model"), np.eye(258))
    prompts = [f"{n} {chr(ord('a') + n)}" for n in range(24)]
    prompts[5] = "too long " * 2000
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    command = [sys.executable, EXAMPLES / "ray_batch.py", model, "prompts.txt", "answers.jsonl"]
    command += ["--threads=1", "--batch-size=4", "--max-new-tokens=500"]
    with subprocess.Popen(command, cwd=tmp_path) as job:
        try:
            kill_a_busy_worker(job)
            assert job.wait(timeout=300) == 0
        finally:
            job.kill()
    records = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert "can never fit" in records.pop(5)["error"]
    del prompts[5]
    assert records == [{"prompt": prompt, "text": prompt[-1] * 500} for prompt in prompts]
