"""Batched text generation over a paged cache, with the I/O binding hidden."""
