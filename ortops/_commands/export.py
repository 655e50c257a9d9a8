"""`ortops export`."""

import argparse
import sys
from pathlib import Path

from ortops._commands.options import DTYPES, WEIGHTS

SUMMARY = "export a Hugging Face model to ONNX, with its KV cache"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="HF_ID_OR_FOLDER", help="a causal language model, or a multimodal one")
    add("folder", metavar="OUT_FOLDER", type=Path, help="gets model.onnx")
    add(
        "--dtype",
        choices=[*DTYPES, "auto"],
        default="float32",
        help="default: float32; auto is the checkpoint's own",
    )
    add("--weights", choices=WEIGHTS, help="quantize the weight matrices")
    add("--inputs-embeds", action="store_true", help="take embeddings in place of token ids")


def run(args: argparse.Namespace) -> None:
    from ortops._export.export import export

    path = export(
        args.model, args.folder, args.dtype, weights=args.weights, inputs_embeds=args.inputs_embeds
    )
    print(f"Wrote {path}", file=sys.stderr)
