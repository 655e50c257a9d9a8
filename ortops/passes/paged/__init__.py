"""Turns a fused model into one over packed tokens and a block cache."""
