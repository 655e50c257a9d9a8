"""The example that goes from strings to embeddings, against the export and its own tokenizer."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from devices import open_session
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from passes.running import assert_close

TEXTS = ["How do I bake bread?", "Crème brûlée isn't CHEAP: 12,50 €!", "东京 is far", "word " * 600]


@pytest.mark.network
def test_the_example_gives_the_exports_embeddings():
    pytest.importorskip("onnxruntime_extensions")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "embed_strings.py"))
    assert example["report"].fused == 6
    tokenizer = Tokenizer.from_file(hf_hub_download(example["MODEL"], "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    export = open_session(example["report"].source, "cpu", library=False)
    for text in TEXTS:
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "token_type_ids": 0 * ids, "attention_mask": np.ones_like(ids)}
        mean = export.run(None, feed)[0].mean(axis=1)
        (got,) = example["session"].run(None, {"text": [text]})
        assert_close(got, mean / np.linalg.norm(mean), None, 1e-5)
