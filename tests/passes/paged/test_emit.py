"""The pool of blocks for sliding-window layers."""

import numpy as np
import pytest

from passes import variants
from passes.decoder import Decoder
from passes.paged.converting import IDS, convert
from passes.running import assert_close, packed, pasts_of, twin


def pools(session):
    return [past.shape[0] for past in pasts_of(session)[::2]]


def test_blocks_behind_the_window_can_be_reused(tmp_path):
    decoder = Decoder(windows=(4, None))
    want = packed(convert(decoder, tmp_path), IDS)[0]
    session = convert(decoder, tmp_path, block_size=2, windowed_cache=True)
    assert pools(session) == ["num_blocks_windowed", "num_blocks"]
    assert session.get_modelmeta().custom_metadata_map["ortops.window"] == "4"

    ring, blocks = 3, np.arange(7, dtype=np.int32)[None]  # a window and a step fit in the ring
    sizes = {"num_blocks_windowed": ring, "num_blocks": blocks.size}
    cache = {p.name: np.zeros((sizes[p.shape[0]], *p.shape[1:]), "f") for p in pasts_of(session)}
    for start in range(0, 14, 2):
        feed = {
            "input_ids": IDS[0, start : start + 2],
            "cumulative_sequence_lengths": np.int32([0, 2]),
            "past_sequence_lengths": np.int32([start]),
            "block_table": blocks,
            "block_table_windowed": blocks % ring,
            "attention_metadata": np.zeros(3, np.int32),
        }
        logits, *presents = session.run(["logits", *map(twin, cache)], feed | cache)
        cache = dict(zip(cache, presents))
        assert_close(logits, want[start : start + 2])


@pytest.mark.parametrize(
    ("decoder", "flag", "pool"),
    [
        (Decoder(windows=(4, None)), False, "num_blocks"),
        (Decoder(), True, "num_blocks"),
        (variants.SharedCache(windows=(4, None)), True, "num_blocks"),
        (variants.SharedCache(windows=(4, 6)), True, "num_blocks_windowed"),
    ],
    ids=["no flag", "no window", "a later layer reads it all", "all its readers slide"],
)
def test_a_cache_is_windowed_only_if_nothing_looks_behind(tmp_path, decoder, flag, pool):
    session = convert(decoder, tmp_path, windowed_cache=flag)
    windowed = pool == "num_blocks_windowed"
    assert set(pools(session)) == {pool}
    assert any(given.name == "block_table_windowed" for given in session.get_inputs()) == windowed
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata.get("ortops.window") == ("6" if windowed else None)
