"""`ortops export`."""

import argparse
import sys
from pathlib import Path

from ortops._commands.options import DTYPES

SUMMARY = "export a Hugging Face model to ONNX, with its KV cache"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="HF_ID_OR_FOLDER", help="a causal language model")
    parser.add_argument("folder", metavar="OUT_FOLDER", type=Path, help="gets model.onnx")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="default: float32")


def run(args: argparse.Namespace) -> None:
    from ortops._export.export import export

    print(f"Wrote {export(args.model, args.folder, args.dtype)}", file=sys.stderr)
