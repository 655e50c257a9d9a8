"""Directed shapes that reach each CUDA kernel with several tiles and splits of the keys."""
