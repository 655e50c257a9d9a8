"""The `ortops` command. Each subcommand imports what it needs, so that --help is instant."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from ortops import __version__
from ortops._errors import OrtopsError, one_line

_DTYPES = ["float32", "float16", "bfloat16"]
_DEVICE_HELP = "default: the GPU where there is one"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _export(args: argparse.Namespace) -> None:
    from ortops._export import export

    print(f"Wrote {export(args.model, args.folder, args.dtype)}", file=sys.stderr)


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="HF_ID_OR_FOLDER", help="a causal language model")
    parser.add_argument("folder", metavar="OUT_FOLDER", type=Path, help="gets model.onnx")
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: float32")


def _fuse(args: argparse.Namespace) -> None:
    from ortops._export import require_packages
    from ortops._folders import copy_companions
    from ortops._fuse import fuse
    from ortops._progress import fusion_progress
    from ortops._refine import fuse_norms, pack_qkv

    if not args.paged and (args.block_size or args.kv_cache or args.last_token_logits):
        raise OrtopsError("--block-size, --kv-cache and --last-token-logits need --paged")
    if args.pack_qkv and args.target != "ortops":
        raise OrtopsError("--pack-qkv needs the target 'ortops'")
    if args.norms:
        require_packages("export", "onnxscript")
    with fusion_progress() as progress:
        report = fuse(
            args.source,
            args.destination,
            target=args.target,
            strict=args.strict,
            paged=args.paged,
            block_size=args.block_size or 16,
            kv_cache=args.kv_cache,
            last_token_logits=args.last_token_logits,
            progress=progress,
        )
    written = Path(report.destination)
    if args.source.is_dir():
        copy_companions(args.source, written.parent)
    print(report.to_json() if args.json else report)
    if args.norms:
        print(f"onnxscript made {fuse_norms(written)} fusions more", file=sys.stderr)
    if args.pack_qkv:
        print(f"{pack_qkv(written)} blocks project Q, K and V at once", file=sys.stderr)


def _fuse_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="IN", type=Path, help="an ONNX file, or a folder with its tokenizer")
    add("destination", metavar="OUT", type=Path, help="an ONNX file or a folder")
    add(
        "--target",
        choices=["ortops", "com.microsoft"],
        default="ortops",
        help="com.microsoft writes stock nodes, for runtimes that cannot load this library",
    )
    add("--strict", action="store_true", help="fail if any attention block is left unfused")
    add("--json", action="store_true", help="print the report as JSON")
    add("--norms", action="store_true", help="also apply onnxscript's norm and GELU fusions")
    add("--pack-qkv", action="store_true", help="merge the Q, K and V projections of each block")
    add = parser.add_argument_group("paged models").add_argument
    add("--paged", action="store_true", help="write a PagedAttention model over packed tokens")
    add("--block-size", type=_positive, metavar="N", help="tokens in a cache block (default: 16)")
    add("--kv-cache", metavar="FORMAT", help="quantize the cache: uint8, uint4, float8e4m3fn, ...")
    add("--last-token-logits", action="store_true", help="one row of logits for each sequence")


def _generate(args: argparse.Namespace) -> None:
    from ortops._generate.command import generate

    generate(args)


def _generate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face id or folder, or an ONNX file or folder")
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    add("--prompts-file", metavar="FILE", help="one prompt a line; - is standard input")
    add("--chat", action="store_true", help="put each prompt in the model's chat template")
    add("--max-new-tokens", type=_positive, default=128, metavar="N", help="default: 128")
    add("--json", action="store_true", help="print one JSON object for each prompt")
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, default=1.0, metavar="P", help="keep this much probability")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add = parser.add_argument_group("running").add_argument
    add("--device", choices=["cpu", "cuda"], help=_DEVICE_HELP)
    add("--dtype", choices=_DTYPES, help="the type to export in (default: float32)")
    add("--cache-tokens", type=_positive, default=16384, metavar="N", help="default: 16384")


def _genai(args: argparse.Namespace) -> None:
    from ortops._genai import prepare_folder

    print(prepare_folder(args.folder))


def _genai_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="holds genai_config.json")


def _bench(args: argparse.Namespace) -> int:
    from ortops._export import require_packages

    if args.chart:
        require_packages("bench", "matplotlib")
    if not args.load:
        require_packages("bench", "torch")
    from ortops._bench.command import bench

    return bench(args)


def _bench_arguments(parser: argparse.ArgumentParser) -> None:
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
    add("--device", choices=["cpu", "cuda"], help=_DEVICE_HELP)
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--chart", type=Path, metavar="FILE", help="draw them, as .svg or .png")
    add("--markdown", action="store_true", help="print the table as Markdown")
    add("--load", type=Path, metavar="FILE", help="show saved results, and measure nothing")


def _doctor(args: argparse.Namespace) -> int:
    from ortops._doctor import doctor

    return doctor()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ortops", description="Fast attention for ONNX Runtime.")
    parser.add_argument("--version", action="version", version=f"ortops {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        run: Callable[[argparse.Namespace], int | None], summary: str
    ) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(run.__name__[1:], help=summary, description=description)
        added.set_defaults(run=run)
        return added

    _generate_arguments(command(_generate, "generate text; a model is converted once and cached"))
    _export_arguments(command(_export, "export a Hugging Face model to ONNX, with its KV cache"))
    _fuse_arguments(command(_fuse, "fuse the attention of an ONNX model"))
    _genai_arguments(command(_genai, "make an onnxruntime-genai model folder use these kernels"))
    _bench_arguments(command(_bench, "check and time the kernels beside ONNX Runtime's own"))
    command(_doctor, "check the installation and name its faults")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # models write any script
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return args.run(args) or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("ORTOPS_DEBUG"):
            raise
        print(f"ortops: error: {_describe(error)}", file=sys.stderr)
        return 1


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"ortops: warning: {message}", file=sys.stderr)


def _describe(error: Exception) -> str:
    if isinstance(error, OrtopsError):
        return " ".join(str(error).splitlines())
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"{type(error).__name__}: {one_line(error)} (ORTOPS_DEBUG=1 shows the traceback)"
