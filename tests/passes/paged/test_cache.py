"""Quantized caches."""

import pytest

from ortops._fuse import KV_CACHE_FORMATS
from passes.decoder import Decoder
from passes.paged.converting import relative_error


@pytest.mark.parametrize("kv_cache", KV_CACHE_FORMATS)
def test_a_quantized_cache_errs_by_about_its_step(tmp_path, kv_cache):
    mantissas = {"float4e2m1": 3, "float8e4m3fn": 5, "float8e5m2": 4}
    bits = mantissas.get(kv_cache) or int(kv_cache[4:])
    error = relative_error(Decoder(layers=1, head_size=48), tmp_path, kv_cache)
    assert 0.2 < error * 2**bits < 2
