"""`ortops generate`: stream each prompt's text to standard output, or hold a chat."""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from ortops._errors import OrtopsError
from ortops._fuse import KV_CACHE_FORMATS
from ortops._generate.cache import MAX_BATCH
from ortops._generate.generator import Generator
from ortops._generate.prepare import prepare
from ortops._generate.request import Request
from ortops._generate.sampling import Sampling
from ortops._generate.text import read_prompts
from ortops._runtime.device import choose_device, find_gpu


def generate(args: argparse.Namespace) -> int:
    # Whatever can be refused without the model is refused before the export.
    sampling = Sampling(args.temperature, args.top_p, args.seed, top_k=args.top_k)
    prompts = _gather_prompts(args.prompt, args.prompts_file)
    if "" in args.stop:
        raise OrtopsError("--stop is empty")
    if args.kv_cache not in (None, *KV_CACHE_FORMATS):
        raise OrtopsError(f"--kv-cache must be one of {', '.join(KV_CACHE_FORMATS)}")
    if not prompts and (args.json or not sys.stdin.isatty()):
        raise OrtopsError("give a prompt with --prompt or --prompts-file")
    args.device = choose_device(args.device)
    if (args.device, args.dtype) == ("cpu", "bfloat16"):
        raise OrtopsError("ONNX Runtime has no bfloat16 arithmetic on the CPU; use float32")

    model = prepare(
        args.model,
        device=args.device,
        dtype=args.dtype,
        weights=args.weights,
        kv_cache=args.kv_cache,
    )
    max_batch = min(len(prompts), MAX_BATCH) or 1
    generator = Generator(
        model,
        device=args.device,
        cache_tokens=args.cache_tokens,
        # Each prompt of the batch gets its share, so that short ones do not wait for this pool.
        windowed_tokens=-(-args.cache_tokens * max_batch // MAX_BATCH),
        max_batch=max_batch,
    )
    options = {"max_new_tokens": args.max_new_tokens, "sampling": sampling, "stop": args.stop}
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    if not prompts:
        return _chat(generator, system, options)
    requests = []
    for number, text in enumerate(prompts, 1):
        prompt = [*system, {"role": "user", "content": text}] if args.chat or system else text
        try:
            requests.append(generator.submit(prompt, **options))
        except OrtopsError as error:
            raise OrtopsError(f"prompt {number}: {error}") from error
    return _answer(generator, prompts, requests, args.json)


def _gather_prompts(typed: list[str], file: str | None) -> list[str]:
    if "" in typed:
        raise OrtopsError("--prompt is empty")
    if file == "-":
        return typed + read_prompts(sys.stdin.buffer.read(), "standard input")
    return typed if file is None else typed + read_prompts(Path(file).read_bytes(), file)


def _answer(
    generator: Generator, prompts: list[str], requests: list[Request], as_json: bool
) -> int:
    """Print the answers in the order of their prompts, and return the exit status."""
    start = time.perf_counter()
    for number, (prompt, request) in enumerate(zip(prompts, requests), 1):
        if as_json:
            _print_record(generator, prompt, request)
        else:
            if len(prompts) > 1:
                print("\n" * (number > 1) + f"[{number}] {prompt}")
            _print_text(generator, request)
        if request.error:
            print(f"ortops: error: prompt {number}: {request.error}", file=sys.stderr)
    seconds = time.perf_counter() - start

    gpu = find_gpu()
    device = f"cuda ({gpu.name})" if gpu and generator.device == "cuda" else "cpu"
    count = sum(len(request.tokens) for request in requests)
    speed = f"{count} tokens in {seconds:.2f} s, {count / seconds:.1f} tokens/s"
    print(f"Device: {device}. {speed}", file=sys.stderr)
    return int(any(request.error for request in requests))


def _chat(generator: Generator, messages: list[dict[str, str]], options: dict[str, Any]) -> int:
    generator.tokenizer.encode_chat([*messages, {"role": "user", "content": ""}])  # fail early
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives input() line editing
    print("Type a message. Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            asked = {"role": "user", "content": input("> ")}
            if not asked["content"].strip():
                continue
            request = generator.submit([*messages, asked], **options)
        except EOFError:
            print()
            return 0
        except OrtopsError as error:
            print(f"ortops: error: {error}", file=sys.stderr)
            continue
        with contextlib.suppress(KeyboardInterrupt):
            _print_text(generator, request)
        generator.cancel(request)
        if request.error:
            print(f"ortops: error: {request.error}", file=sys.stderr)
        else:
            messages += [asked, {"role": "assistant", "content": request.text}]


def _print_text(generator: Generator, request: Request) -> None:
    try:
        for piece in generator.stream(request):
            print(piece, end="", flush=True)
    except OrtopsError:
        if not request.error:  # the caller reports that one, and goes on
            raise
    finally:
        print(flush=True)


def _print_record(generator: Generator, prompt: str, request: Request) -> None:
    while not request.finish_reason:
        generator.step()
    record = {
        "prompt": prompt,
        "text": request.text,
        "tokens": request.tokens,
        "finish_reason": request.finish_reason,
    }
    print(json.dumps(record | ({"error": request.error} if request.error else {})), flush=True)
