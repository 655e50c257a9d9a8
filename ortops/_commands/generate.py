"""`ortops generate`."""

import argparse

from ortops._commands.options import DEVICE_HELP, DTYPES, WEIGHTS, positive

SUMMARY = "generate text, or chat if there is no prompt; a model is converted once and cached"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face id or folder, or an ONNX file or folder")
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    add("--prompts-file", metavar="FILE", help="one prompt a line; - is standard input")
    add("--chat", action="store_true", help="put each prompt in the model's chat template")
    add("--system", metavar="TEXT", help="a system prompt; implies --chat")
    add("--stop", action="append", default=[], metavar="TEXT", help="ends a text; may be repeated")
    add("--max-new-tokens", type=positive, default=128, metavar="N", help="default: 128")
    add("--json", action="store_true", help="print one JSON object for each prompt")
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, default=1.0, metavar="P", help="keep this much probability")
    add("--top-k", type=int, default=0, metavar="K", help="keep this many tokens")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add = parser.add_argument_group("running").add_argument
    add("--device", choices=["cpu", "cuda"], help=DEVICE_HELP)
    add("--dtype", choices=DTYPES, help="default: the checkpoint's on a GPU, else float32")
    add("--weights", choices=WEIGHTS, help="quantize the weights in the export")
    add("--kv-cache", metavar="FORMAT", help="quantize the cache: uint8, uint4, float8e4m3fn, ...")
    add("--cache-tokens", type=positive, default=16384, metavar="N", help="default: 16384")


def run(args: argparse.Namespace) -> int:
    from ortops._generate.command import generate

    return generate(args)
