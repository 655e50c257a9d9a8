"""How the models here were made. It needs a built checkout of commit 96eb398, and no later one.

cd CHECKOUT && PYTHONPATH=.:tests python path/to/make_stored.py
"""

import tempfile
from pathlib import Path

import numpy as np
from devices import open_session
from passes.decoder import Decoder
from passes.running import DTYPES, pasts_of, twin
from passes.test_paged import Latent

import ortops

SIZES = {"layers": 1, "heads": 2, "kv_heads": 1, "head_size": 8, "mlp": 4, "vocabulary": 16}
PAGED = {"paged": True, "block_size": 4}
MODELS = {
    "dense": (Decoder(**SIZES), {}),
    "paged": (Decoder(**SIZES, windows=(4,)), PAGED | {"last_token_logits": True}),
    "quantized": (Decoder(**SIZES), PAGED | {"kv_cache": "uint4"}),
    "latent": (Latent(**SIZES), PAGED),
    "latent_quantized": (Latent(**SIZES), PAGED | {"kv_cache": "uint8"}),
}
IDS = np.random.default_rng(0).integers(16, size=(2, 6))


def dense_steps():
    mask = np.array([[1] * 6, [0, 0, 1, 1, 1, 1]])
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    for new in slice(0, 5), slice(5, 6):
        yield {
            "input_ids": IDS[:, new],
            "attention_mask": mask[:, : new.stop],
            "position_ids": positions[:, new],
        }


def paged_steps():
    for pasts, totals in ((0, 0), (5, 2)), ((5, 2), (6, 5)):
        ids = [row[past:total] for row, past, total in zip(IDS, pasts, totals)]
        yield {
            "input_ids": np.concatenate(ids),
            "cumulative_sequence_lengths": np.cumsum([0, *map(len, ids)], dtype=np.int32),
            "past_sequence_lengths": np.int32(pasts),
            "block_table": np.int32([[3, 0], [1, 2]]),
            "attention_metadata": np.int32([5, 6, 0]),
        }


def empty_cache(past, paged):
    shape = [4, *past.shape[1:]] if paged else [2, past.shape[1], 0, past.shape[3]]
    return np.zeros(shape, DTYPES[past.type])


for name, (decoder, options) in MODELS.items():
    path = Path(__file__).with_name(f"{name}.onnx")
    with tempfile.TemporaryDirectory() as scratch:
        ortops.fuse(decoder.save(Path(scratch, "export.onnx")), path, strict=True, **options)
    session = open_session(path, "cpu")
    caches = {past.name: empty_cache(past, bool(options)) for past in pasts_of(session)}
    arrays = {}
    for step, feed in zip(("prompt", "decode"), paged_steps() if options else dense_steps()):
        feed |= caches
        names = [output.name for output in session.get_outputs()]
        results = dict(zip(names, session.run(None, feed)))
        caches = {cache: results[twin(cache)] for cache in caches}
        arrays |= {f"{step}/{key}": array for key, array in (feed | results).items()}
    generator = ortops.Generator(path, device="cpu")
    requests = generator.generate(IDS.tolist(), max_new_tokens=6)
    arrays |= {"prompts": IDS, "tokens": np.array([request.tokens for request in requests])}
    np.savez_compressed(path.with_suffix(".npz"), **arrays)
