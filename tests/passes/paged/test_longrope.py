"""Rotary factors that switch with a sequence's length."""

import numpy as np
import pytest
from devices import open_session

import ortops
from passes.decoder import Decoder
from passes.paged.converting import IDS, convert
from passes.running import assert_close, grow, packed


class LongRope(Decoder):
    """All tokens change frequencies once any position is 8 or more."""

    def tables(self, positions):
        long = self.op("Greater", self.op("Add", self.op("ReduceMax", positions), 1), 8)
        return super().tables(self.op("Div", positions, self.op("Where", long, 4, 1)))


class DynamicRope(Decoder):
    def tables(self, positions):
        largest = self.op("Max", self.op("ReduceMax", positions), 4096)
        return super().tables(self.op("Div", self.op("Mul", positions, 4096), largest))


@pytest.mark.parametrize("lengths", [(8, 9), (14, 3)])
def test_each_sequence_takes_the_factors_of_its_own_length(tmp_path, lengths):
    got = packed(convert(LongRope(), tmp_path), IDS, steps=[lengths])
    dense = open_session(tmp_path / "m.onnx", "cpu")
    for ids, length, logits in zip(IDS, lengths, got):
        alone = ids[None, :length], np.ones((1, length), np.int64), np.arange(length)[None]
        assert_close(logits, grow(dense, alone, steps=[length])[0])


def test_factors_that_change_with_every_length_are_refused(tmp_path):
    with pytest.raises(ortops.OrtopsError, match=r"ReduceMax .* mixes tokens"):
        convert(DynamicRope(), tmp_path)
