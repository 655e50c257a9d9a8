"""`ortops bench`."""

import argparse
from pathlib import Path

from ortops._commands.options import DEVICE_HELP
from ortops._errors import require_packages

SUMMARY = "check and time the kernels beside ONNX Runtime's own"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pattern", nargs="?", default="", metavar="PATTERN", help="a regex that picks rows")
    add(
        "--suite",
        choices=["layers", "variants", "sweep", "model", "fusion"],
        help="single layers beside their peers (the default), features beside their plain twins, "
        "random layers beside ORT's, text generation beside onnxruntime-genai's, or models before "
        "and after fusion",
    )
    add("--peers", metavar="A,B", help="time only these; an unknown name lists the choices")
    add("--device", choices=["cpu", "cuda"], help=DEVICE_HELP)
    add("--threads", type=int, default=0, metavar="N", help="CPU threads; 1 counts CPU time")
    add("--seed", type=int, default=1, help="of the sweep's shapes (default: 1)")
    add("--count", type=int, default=40, metavar="N", help="shapes in the sweep (default: 40)")
    add(
        "--models", type=Path, metavar="FOLDER", help="keep the suite's models here, and reuse them"
    )
    add("--prepare", action="store_true", help="only write the models that --models lacks")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--merge", type=Path, metavar="FILE", help="update the measured cells of a results file")
    add("--chart", type=Path, metavar="FILE", help="draw them, as .svg or .png")
    add("--markdown", action="store_true", help="print the table as Markdown")
    add("--load", type=Path, metavar="FILE", help="show saved results, and measure nothing")


def run(args: argparse.Namespace) -> int:
    from ortops._bench.command import bench

    if args.chart:
        require_packages("bench", "matplotlib")
    if not args.load:
        require_packages("bench", "torch")
    return bench(args)
