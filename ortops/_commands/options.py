"""What the options of several commands share."""

import argparse

DTYPES = ["float32", "float16", "bfloat16"]
WEIGHTS = ["int4", "int8"]
DEVICE_HELP = "default: the GPU where there is one"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)
