"""`ortops genai`."""

import argparse
from pathlib import Path

SUMMARY = "make a model folder run in onnxruntime-genai, on these kernels"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="FOLDER", type=Path, help="from `ortops fuse`, or from genai's builder"
    )
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda"],
        help="default: as configured, or the GPU where there is one",
    )


def run(args: argparse.Namespace) -> None:
    from ortops._model.genai import prepare_folder

    print(prepare_folder(args.folder, args.device))
