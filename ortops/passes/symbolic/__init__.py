"""Symbolic execution of one element of a tensor, which is how masks are proven."""
