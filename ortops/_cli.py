"""The `ortops` command: dispatch, and errors in one line."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from ortops import __version__
from ortops._commands import bench, doctor, export, fuse, genai, generate
from ortops._errors import OrtopsError, one_line


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ortops", description="Fast attention for ONNX Runtime.")
    parser.add_argument("--version", action="version", version=f"ortops {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (generate, export, fuse, genai, bench, doctor):
        name, summary = command.__name__.rpartition(".")[2], command.SUMMARY
        description = f"{summary[0].upper()}{summary[1:]}."
        added = commands.add_parser(name, help=summary, description=description)
        command.add_arguments(added)
        added.set_defaults(run=command.run)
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
