"""`ortops genai`."""

import argparse
from pathlib import Path

SUMMARY = "make an onnxruntime-genai model folder use these kernels"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="holds genai_config.json")


def run(args: argparse.Namespace) -> None:
    from ortops._model.genai import prepare_folder

    print(prepare_folder(args.folder))
