"""`ortops bench`."""

import argparse
from pathlib import Path

from ortops._commands.options import DEVICE_HELP

SUMMARY = "check and time the kernels beside ONNX Runtime's own"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pattern", nargs="?", default="", metavar="PATTERN", help="a regex that picks rows")
    add(
        "--suite",
        choices=["layers", "variants", "model"],
        default="layers",
        help="single layers beside their peers (the default), features and neighbouring shapes "
        "beside their plain twins, or a whole model",
    )
    add("--peers", metavar="A,B", help="time only these; an unknown name lists the choices")
    add("--device", choices=["cpu", "cuda"], help=DEVICE_HELP)
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--chart", type=Path, metavar="FILE", help="draw them, as .svg or .png")
    add("--markdown", action="store_true", help="print the table as Markdown")
    add("--load", type=Path, metavar="FILE", help="show saved results, and measure nothing")


def run(args: argparse.Namespace) -> int:
    from ortops._export.export import require_packages

    if args.chart:
        require_packages("bench", "matplotlib")
    if not args.load:
        require_packages("bench", "torch")
    from ortops._bench.command import bench

    return bench(args)
