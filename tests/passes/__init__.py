"""Tests of `ortops.fuse`."""
