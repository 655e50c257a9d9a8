"""Recognises attention blocks and replaces each with one node."""
