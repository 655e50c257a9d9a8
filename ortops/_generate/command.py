"""`ortops generate`: stream each prompt's text to standard output, in the order given."""

import argparse
import json
import sys
import time
from pathlib import Path

from ortops._errors import OrtopsError
from ortops._generate.generator import Generator, Request
from ortops._generate.prepare import prepare
from ortops._generate.sampling import Sampling
from ortops._generate.text import read_prompts
from ortops._runtime.device import choose_device, find_gpu


def generate(args: argparse.Namespace) -> None:
    # Whatever can be refused without the model is refused before the export.
    sampling = Sampling(args.temperature, args.top_p, args.seed)
    prompts = _gather_prompts(args.prompt, args.prompts_file)
    args.device = choose_device(args.device)
    if (args.device, args.dtype) == ("cpu", "bfloat16"):
        raise OrtopsError("ONNX Runtime has no bfloat16 arithmetic on the CPU; use float32")
    generator = Generator(
        prepare(args.model, args.dtype), device=args.device, cache_tokens=args.cache_tokens
    )
    requests = []
    for number, prompt in enumerate(prompts, 1):
        try:
            request = generator.submit(
                prompt, max_new_tokens=args.max_new_tokens, sampling=sampling, chat=args.chat
            )
        except OrtopsError as error:
            raise OrtopsError(f"prompt {number}: {error}") from error
        requests.append(request)

    start = time.perf_counter()
    for number, (prompt, request) in enumerate(zip(prompts, requests), 1):
        if args.json:
            _print_record(generator, prompt, request)
            continue
        if len(prompts) > 1:
            print("\n" * (number > 1) + f"[{number}] {prompt}")
        _stream(generator, request)
    seconds = time.perf_counter() - start

    gpu = find_gpu()
    device = f"cuda ({gpu.name})" if gpu and generator.device == "cuda" else "cpu"
    count = sum(len(request.tokens) for request in requests)
    speed = f"{count} tokens in {seconds:.2f} s, {count / seconds:.1f} tokens/s"
    print(f"Device: {device}. {speed}", file=sys.stderr)


def _gather_prompts(typed: list[str], file: str | None) -> list[str]:
    prompts = list(typed)
    if "" in prompts:
        raise OrtopsError("--prompt is empty")
    if file == "-":
        prompts += read_prompts(sys.stdin.buffer.read(), "standard input")
    elif file is not None:
        prompts += read_prompts(Path(file).read_bytes(), file)
    if not prompts:
        raise OrtopsError("give a prompt with --prompt or --prompts-file")
    return prompts


def _stream(generator: Generator, request: Request) -> None:
    shown = 0
    while True:
        text = request.text
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))
        if request.finish_reason:
            break
        while request not in generator.step():
            pass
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
    print(json.dumps(record), flush=True)
