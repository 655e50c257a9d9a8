"""Converts hand-built decoders to paged models."""

import numpy as np
from devices import open_session

import ortops
from passes.running import packed

IDS = np.random.default_rng(1).integers(3, 64, (2, 14))


def convert(decoder, tmp_path, **options):
    source = decoder.save(tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "paged.onnx", paged=True, **options)
    return open_session(report.destination, "cpu")


def relative_error(decoder, tmp_path, kv_cache):
    want = np.array(packed(convert(decoder, tmp_path), IDS))
    got = np.array(packed(convert(decoder, tmp_path, kv_cache=kv_cache), IDS))
    return np.sqrt(((got - want) ** 2).mean() / (want**2).mean())
