"""One set of kernel tests, run on each device."""
