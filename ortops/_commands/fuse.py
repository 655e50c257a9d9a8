"""`ortops fuse`."""

import argparse
import sys
from pathlib import Path

from ortops._commands.options import positive
from ortops._errors import OrtopsError

SUMMARY = "fuse the attention of an ONNX model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    add("--block-size", type=positive, metavar="N", help="tokens in a cache block (default: 16)")
    add("--kv-cache", metavar="FORMAT", help="quantize the cache: uint8, uint4, float8e4m3fn, ...")
    add("--last-token-logits", action="store_true", help="one row of logits for each sequence")
    add("--windowed-cache", action="store_true", help="reuse the blocks behind a sliding window")


def run(args: argparse.Namespace) -> None:
    from ortops._fuse import fuse
    from ortops._progress import fusion_progress

    if not args.paged and (args.block_size or args.kv_cache or args.last_token_logits):
        raise OrtopsError("--block-size, --kv-cache and --last-token-logits need --paged")
    if args.windowed_cache and not args.paged:
        raise OrtopsError("--windowed-cache needs --paged")
    if args.pack_qkv and args.target != "ortops":
        raise OrtopsError("--pack-qkv needs the target 'ortops'")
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
            windowed_cache=args.windowed_cache,
            norms=args.norms,
            pack_qkv=args.pack_qkv,
            progress=progress,
        )
    print(report.to_json() if args.json else report)
    if args.norms:
        print(f"onnxscript made {report.norm_fusions} fusions more", file=sys.stderr)
    if args.pack_qkv:
        print(f"{report.packed_projections} blocks project Q, K and V at once", file=sys.stderr)
