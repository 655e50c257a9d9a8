"""Masks in which the tokens of an image see each other."""

import numpy as np
import pytest
from devices import open_session

import ortops
from passes.decoder import BOOL, END, INT64, Decoder
from passes.running import assert_close, pasts_of, text, twin

# Two images, one image and none.
TYPES = np.array([[int(c) for c in row] for row in ("01111110001100", "00000011111100", "0" * 14)])


class Images(Decoder):
    """Gemma 3's mask. A running count of the images' first tokens labels each image."""

    def visible(self, layer):
        if not layer:
            self.labels = self.label(self.input("token_type_ids", INT64, "batch", "total"))
        queries = self.op("Unsqueeze", self.queries, [1])
        own = self.op("Unsqueeze", self.op("Gather", self.labels, queries, axis=1), [1])
        same = self.op("Equal", own, self.op("Unsqueeze", self.labels, [1, 2]))
        together = self.op("And", same, self.op("GreaterOrEqual", own, 0))
        visible = self.op("Or", self.op("LessOrEqual", self.keys, queries), together)
        if layer:
            visible = self.op(
                "And", visible, self.op("Less", self.op("Sub", queries, self.keys), 4)
            )
        return self.op("And", visible, self.op("Unsqueeze", self.cast(self.mask, BOOL), [1, 2]))

    def label(self, types):
        is_image = self.op("Equal", types, 1)
        starts = self.op("And", is_image, self.op("Not", self.shifted(is_image)))
        count = self.op("CumSum", self.cast(starts, INT64), 1)
        return self.op("Where", is_image, self.op("Sub", count, 1), -1)

    def shifted(self, row):
        return self.op("Slice", self.op("Pad", row, [0, 1, 0, 0], False), [0], [-1], [1])


class Rolled(Images):
    """Gemma 4's spelling: `torch.roll`, and an assignment to the first column."""

    def shifted(self, row):
        cut = self.op("Mod", [-1], self.vector(self.total))
        parts = self.op("Slice", row, cut, [END], [1]), self.op("Slice", row, [0], cut, [1])
        column = (self.op("Expand", x, self.vector(self.batch, 1)) for x in (0, np.array(False)))
        return self.op("ScatterElements", self.op("Concat", *parts, axis=1), *column, axis=1)


class OneGroup(Images):
    """All images see each other, across the text between them."""

    def label(self, types):
        return self.op("Sub", types, 1)


def run_dense(path, inputs, device="cpu"):
    """The logits of two steps, with no image split between them."""
    session, (ids, mask, positions), logits = open_session(path, device, use_tf32=0), inputs, []
    cache = {past.name: np.zeros((3, 2, 0, 16), np.float32) for past in pasts_of(session)}
    for start, end in ((0, 12), (12, 14)):
        feed = {"input_ids": ids[:, start:end], "position_ids": positions[:, start:end]}
        feed |= {"attention_mask": mask[:, :end], "token_type_ids": TYPES[:, :end]}
        first, *presents = session.run(["logits", *map(twin, cache)], feed | cache)
        cache = dict(zip(cache, presents))
        logits.append(first)
    return np.concatenate(logits, axis=1)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Images, "bidirectional spans"), (Rolled, "bidirectional spans"), (OneGroup, "bias")],
)
def test_only_runs_of_tokens_become_spans(tmp_path, device, kind, name):
    source, inputs = kind().save(tmp_path / "m.onnx"), text()
    report = ortops.fuse(source, tmp_path / "fused.onnx", strict=True)
    for block in report.blocks:
        assert {"bidirectional spans", "bias"}.intersection(block.absorbed) == {name}
    got = run_dense(report.destination, inputs, device)
    assert_close(got, run_dense(source, inputs), inputs[1])


def test_a_paged_model_takes_the_spans_as_an_input(tmp_path):
    source, ids = Images().save(tmp_path / "m.onnx"), text()[0]
    paged = open_session(ortops.fuse(source, tmp_path / "paged", paged=True).destination, "cpu")
    feed = {
        "cumulative_sequence_lengths": [0, 14, 28, 42],
        "past_sequence_lengths": [0, 0, 0],
        "block_table": [[2], [0], [1]],
        "attention_metadata": [0, 0, 0],
        "bidirectional_spans": [[(1, 7), (10, 12)], [(6, 12), (0, 0)], [(0, 0), (0, 0)]],
    }
    feed = {name: np.array(x, np.int32) for name, x in feed.items()} | {"input_ids": ids.ravel()}
    feed |= {past.name: np.zeros((3, 16, 2, 16), np.float32) for past in pasts_of(paged)}
    want = run_dense(source, (ids, np.ones_like(ids), np.tile(np.arange(14), (3, 1))))
    assert_close(paged.run(["logits"], feed)[0].reshape(want.shape), want)
