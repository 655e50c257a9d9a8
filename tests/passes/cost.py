"""Measures the time and memory of `ortops.fuse`: PYTHONPATH=tests python -m passes.cost"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import onnx_ir as ir

import ortops
from passes.decoder import Decoder

LARGE = {"heads": 16, "kv_heads": 4, "head_size": 128, "mlp": 4096, "vocabulary": 32000}
NARROW = {"heads": 8, "kv_heads": 2, "head_size": 64, "mlp": 256, "vocabulary": 32000}
CASES = [(32, LARGE, False), (32, LARGE, True), (32, NARROW, False), (320, NARROW, False)]


class OnDisk(Decoder):
    """Weights that are ranges of a sparse file, so that making the model costs nothing."""

    size = 0

    def weight(self, rows, columns, scale=None):
        start, length = self.size, rows * columns * self.dtype.bitwidth // 8
        self.size += length
        shape = ir.Shape([rows, columns])
        tensor = ir.ExternalTensor("weights", start, length, self.dtype, shape=shape, name="")
        return self.initializer(tensor)


def _fuse(source, paged):
    moments, fuse = {}, ortops.fuse

    def note(stage, done, total):
        if stage == "writing":
            moments["copied"] = time.process_time()
            moments.setdefault("copying", moments["copied"])

    start = time.process_time()
    fuse(source, source.with_name("fused.onnx"), strict=True, paged=paged, progress=note)
    copying = moments["copied"] - moments["copying"]
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return time.process_time() - start - copying, copying, int(peak[1]) * 1024


def measure(layers, shape, paged=False):
    """Bytes of weights, CPU seconds without and for copying them, and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        decoder = OnDisk(layers=layers, dtype=ir.DataType.FLOAT16, **shape)
        source = decoder.save(Path(folder, "model.onnx"))
        with Path(folder, "weights").open("wb") as file:
            file.truncate(decoder.size)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return decoder.size, *pool.apply(_fuse, (source, paged))


if __name__ == "__main__":
    print("Layers  Form   Weights  Fusing  Copying  Peak memory")
    for layers, shape, paged in CASES:
        size, fusing, copying, peak = measure(layers, shape, paged)
        print(
            f"{layers:6}  {'paged' if paged else 'dense'}  {size / 1e9:4.2f} GB  {fusing:4.1f} s  "
            f"{copying:5.1f} s  {peak / 1e6:8.0f} MB"
        )
