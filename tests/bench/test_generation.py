"""The model suite, on a tiny Llama."""

from functools import partial

import numpy as np
import pytest

from ortops import OrtopsError
from ortops._bench.generation.loads import Llama, Load
from ortops._bench.generation.suite import GenerationSuite, check_greedy
from ortops._bench.isolation import isolated
from ortops._bench.machine import Machine
from ortops._bench.results import Row

TINY = Llama(1, 128, 64, 2, 1, vocabulary=1000, context=512, cache_tokens=4096, max_batch=4)
LOADS = (
    Load("one", 1, 9, 5),
    Load("one-sampled", 1, 9, 5, sampled=True),
    Load("shared", 3, 4, 5, shared_tokens=20),
    Load("batch-sampled", 3, 9, 5, sampled=True),
)


def test_every_stack_generates_transformers_tokens(tmp_path):
    suite = GenerationSuite(Machine("cpu"), tmp_path, model=TINY, loads=LOADS)
    # Stock ORT has no PagedAttention on the CPU.
    tasks = [task for task in suite.tasks() if task.peers != ("genai:paged",)]
    for stage in suite.preparations(tasks):
        for job in stage:
            job()
    assert suite.preparations(tasks) == [[], []]
    for peer in {task.process for task in tasks}:
        jobs = [partial(suite.measure, task) for task in tasks if task.process == peer]
        for row in isolated(jobs, suite.patience):
            assert isinstance(row, Row), row
            assert row.microseconds[peer] > 0


def test_a_wrong_token_fails_the_check_and_a_tie_does_not():
    logits = np.array([[0.0, 9.0, 1.0], [5.0, 4.99, -5.0], [9.0, 0.0, 0.0]])
    assert check_greedy([1, 0, 0], logits) == 0
    assert 0 < check_greedy([1, 1, 2], logits) < 0.01
    with pytest.raises(OrtopsError, match="wrong token"):
        check_greedy([1, 0, 2], logits)
