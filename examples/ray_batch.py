"""Run a file of prompts on a Ray cluster, with one generator for each GPU or worker.

    python examples/ray_batch.py MODEL PROMPTS ANSWERS

MODEL is a folder from `ortops fuse --paged`, at the same path on every node. PROMPTS has one prompt
a line, and ANSWERS gets one JSON object a line, in the same order. RAY_ADDRESS names the cluster;
without it, Ray starts one on this machine.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import ray

import ortops


class Worker:
    """Ray keeps one in each worker process. If the process dies, its batches run again."""

    def __init__(self, model: Path, threads: int, options: dict[str, Any]) -> None:
        self.generator = ortops.Generator(model, threads=threads)  # Ray shows it only its own GPU
        self.options = options

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        records = [{"prompt": str(prompt)} for prompt in batch["item"]]
        running = []
        for record in records:
            try:
                running.append((record, self.generator.submit(record["prompt"], **self.options)))
            except ortops.OrtopsError as error:  # one bad prompt must not end the job
                record["error"] = str(error)
        while self.generator.pending:
            self.generator.step()
        for record, request in running:
            record |= {"error": request.error} if request.error else {"text": request.text}
        return {"record": [json.dumps(record) for record in records]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "prompts", "answers"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=256, help="prompts in one task")
    parser.add_argument("--threads", type=int, default=4, help="cores of a worker with no GPU")
    args = parser.parse_args()
    lines = args.prompts.read_text("utf-8-sig").split("\n")
    prompts = [line.rstrip() for line in lines if line.strip()]

    ray.init()
    ray.data.DataContext.get_current().execution_options.preserve_order = True
    gpus, cores = (int(ray.cluster_resources().get(name, 0)) for name in ("GPU", "CPU"))
    threads = 1 if gpus else min(args.threads, cores)
    options = {"chat": args.chat, "max_new_tokens": args.max_new_tokens}
    tasks = -(-len(prompts) // args.batch_size)
    answers = ray.data.from_items(prompts, override_num_blocks=tasks).map_batches(
        Worker,
        fn_constructor_args=(args.model.absolute(), threads, options),
        batch_size=args.batch_size,
        compute=ray.data.ActorPoolStrategy(size=gpus or cores // threads),
        num_cpus=threads,
        num_gpus=1 if gpus else 0,
    )
    with args.answers.open("x") as file:
        for row in answers.iter_rows():
            print(row["record"], file=file, flush=True)


if __name__ == "__main__":
    main()
