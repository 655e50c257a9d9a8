"""Single attention layers: the suites `layers`, `variants` and `sweep`."""
