"""Encoders, encoder-decoders and vision models, before and after fusion: the suite `fusion`."""
