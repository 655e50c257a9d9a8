"""Export a Hugging Face causal language model to ONNX, with its KV cache as inputs and outputs."""

import contextlib
import importlib.util
import inspect
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from ortops._errors import OrtopsError, one_line
from ortops._export.bfloat16 import widen_forbidden_nodes
from ortops._model.folders import staged
from ortops._progress import stage
from ortops._runtime.device import open_session, quiet_options

_STATEFUL_LAYERS = {"conv", "hybrid", "linear_attention", "mamba"}
_TOKEN_INPUTS = ["input_ids", "attention_mask", "position_ids"]
# The largest error that passes, as a share of the logits' range. ORT's CPU provider has no
# bfloat16 arithmetic, so that type cannot be checked.
_TOLERANCES = {"float32": 1e-3, "float16": 3e-2}


def require_packages(extra: str, *names: str) -> None:
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise OrtopsError(
            f"this needs {', '.join(missing)}: install ortops with its {extra} extra "
            f"(pip install '.[{extra}]' in its source folder)"
        )


def export(source: str, destination: Path, dtype: str = "float32") -> Path:
    """Write model.onnx, its weights, the tokenizer and the configuration; return the model."""
    if Path(source).is_dir():
        if not Path(source, "config.json").is_file():
            raise OrtopsError(f"{source} has no config.json, so it is not a Hugging Face model")
    elif Path(source).exists():
        raise OrtopsError(f"{source} is a file; name the model's folder or its Hugging Face id")
    elif not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise OrtopsError(f"{source} does not exist, and is not a Hugging Face id")
    require_packages("export", "torch", "transformers", "onnxscript")
    with staged(destination) as folder, _quiet_libraries():
        with stage(f"Loading {source}"):
            model = _load(source, dtype)
            model.config.save_pretrained(folder)
            model.generation_config.save_pretrained(folder)
            _save_tokenizer(source, folder)
        with stage("Exporting to ONNX"):
            ir.save(trace(model), folder / "model.onnx", external_data="model.onnx.data")
        if dtype in _TOLERANCES:
            with stage("Checking the export against PyTorch"):
                _check(model, folder / "model.onnx", _TOLERANCES[dtype])
    return destination / "model.onnx"


def trace(model: Any) -> ir.Model:
    """The ONNX graph of a transformers model, with batch size and all lengths left open."""
    import torch

    class WithTensorCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(
            self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]
        ) -> tuple[Any, ...]:
            logits, present = _forward(self.model, input_ids, attention_mask, position_ids, past)
            return logits, *present

    try:
        # Sizes that differ from each other and from 1, or the tracer ties them together.
        inputs, past, _ = _sample_step(model, batch=3, cached=5, new=4)
        names = _cache_names(past)
        new_axes = {0: "batch_size", 1: "sequence_length"}
        mask_axes = {0: "batch_size", 1: "total_sequence_length"}
        past_axes = [{0: "batch_size", 2: "past_sequence_length"} for _ in past]
        with _quiet_libraries():
            program = torch.onnx.export(
                WithTensorCache().eval(),
                (*inputs, past),
                dynamo=True,
                # ORT has bfloat16 kernels for the operators of opset 22 and later.
                opset_version=22 if model.dtype == torch.bfloat16 else 18,
                dynamic_shapes=(new_axes, mask_axes, new_axes, past_axes),
                input_names=_TOKEN_INPUTS + [f"past_key_values.{name}" for name in names],
                output_names=["logits"] + [f"present.{name}" for name in names],
                verbose=False,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        kind = model.config.model_type
        raise OrtopsError(f"torch cannot export this {kind} model: {one_line(cause)}") from error
    widen_forbidden_nodes(program.model)
    # The stack traces on the nodes are larger than the graph and name local paths.
    return ClearMetadataAndDocStringPass()(program.model).model


def _load(source: str, dtype: str) -> Any:
    import torch
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        # The default kernels for experts branch on the data, which no graph can hold.
        experts = {"experts_implementation": "batched_mm"} if _has_experts(config) else {}
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            dtype=getattr(torch, dtype),
            attn_implementation="eager",  # the model's definition: sdpa drops Gemma 2's softcap
            trust_remote_code=False,
            output_loading_info=True,
            **experts,
        )
    except Exception as error:
        what = "load" if Path(source).is_dir() else "find a folder or a Hugging Face model named"
        raise OrtopsError(f"cannot {what} {source}: {one_line(error, 240)}") from error
    if missing := sorted(loading["missing_keys"]):  # transformers fills these in at random
        raise OrtopsError(f"{source} is not a whole causal language model: it lacks {missing[0]}")
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if stateful := kinds & _STATEFUL_LAYERS:
        raise OrtopsError(
            f"{source} has {min(stateful)} layers, whose state is not a KV cache; "
            "such models cannot be exported"
        )
    return model.eval()


def _has_experts(config: Any) -> bool:
    names = ("num_experts", "num_local_experts", "n_routed_experts")
    return any(getattr(config.get_text_config(), name, None) for name in names)


def _save_tokenizer(source: str, folder: Path) -> None:
    import transformers

    if Path(source).is_dir() and not any(
        any(Path(source).glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model")
    ):
        return  # bare weights; transformers would make up an empty tokenizer
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        raise OrtopsError(f"cannot load the tokenizer of {source}: {one_line(error)}") from error
    tokenizer.save_pretrained(folder)


def _forward(
    model: Any, ids: Any, mask: Any, positions: Any, past: list[Any]
) -> tuple[Any, list[Any]]:
    """One step, with the cache as a flat list: each layer's keys, then its values."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    # Built layer by layer: given a config, the cache would crop windowed layers in Python, and
    # the graph would keep whichever branch the sample took.
    cache = DynamicCache()
    for index in range(0, len(past), 2):
        cache.layers.append(DynamicLayer())
        cache.layers[-1].lazy_initialization(past[index], past[index + 1])
        cache.layers[-1].keys, cache.layers[-1].values = past[index], past[index + 1]
    # transformers is renaming this argument.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    result = model(
        input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, **{name: cache}
    )
    return result.logits, [part for layer in cache.layers for part in (layer.keys, layer.values)]


def _sample_step(model: Any, batch: int, cached: int, new: int) -> tuple[list[Any], list[Any], Any]:
    """A left-padded step: its token inputs, its past, and its logits computed with no past."""
    import torch

    vocabulary = model.get_input_embeddings().num_embeddings
    ids = torch.from_numpy(
        np.random.default_rng(0).integers(vocabulary, size=(batch, cached + new))
    )
    mask = (torch.arange(cached + new) >= torch.arange(batch)[:, None]).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        logits, cache = _forward(model, ids, mask, positions, [])
    inputs = [ids[:, cached:].clone(), mask, positions[:, cached:].clone()]
    return inputs, [part[:, :, :cached].contiguous() for part in cache], logits[:, cached:]


def _cache_names(past: list[Any]) -> list[str]:
    return [f"{index // 2}.{('key', 'value')[index % 2]}" for index in range(len(past))]


def _check(model: Any, path: Path, tolerance: float) -> None:
    """Run the graph at sizes that it was not traced with: tracing can freeze a Python branch."""
    inputs, past, logits = _sample_step(model, batch=2, cached=11, new=7)
    names = _TOKEN_INPUTS + [f"past_key_values.{name}" for name in _cache_names(past)]
    tensors = dict(zip(names, inputs + past))
    session = open_session(path, quiet_options(), "cpu")
    feed = {given.name: tensors[given.name].numpy() for given in session.get_inputs()}
    expected = logits.float().numpy()
    difference = np.abs(session.run(["logits"], feed)[0] - expected).max()
    if not difference <= tolerance * np.ptp(expected):
        raise OrtopsError(
            f"the exported graph's logits differ from PyTorch's by {difference:.3g}, "
            "so nothing was written"
        )


@contextlib.contextmanager
def _quiet_libraries() -> Iterator[None]:
    """torch and transformers warn at length about their own internals while they export."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
