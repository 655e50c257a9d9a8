"""Runs a written graph against transformers, since tracing can freeze a branch of Python's."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from ortops._errors import OrtopsError, one_line
from ortops._export.bfloat16 import widen_model
from ortops._export.cache import FlatCache, grows
from ortops._export.decoder import Decoder, Tensors, step_inputs
from ortops._export.experts import find_experts
from ortops._model.folder import ModelFolder
from ortops._runtime.device import open_session, quiet_options

# The largest error that passes, as a share of the logits' range.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 3e-2}
_STEP_ENDS = (11, 18, 19)  # a prompt, a chunk and a decode
_THRESHOLD_NAMES = re.compile(r"window|chunk|original_max_position|topk|budget|threshold")
_USUAL_LENGTH = 1024  # checked in any case, for thresholds that have no such name
_MOST_NEW = 64


class _InFloat32(torch.overrides.TorchFunctionMode):
    """Widens 16-bit weights as they are used, so that no second copy of the model is held."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(x: torch.Tensor) -> torch.Tensor:
            return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x

        if function not in (torch.Tensor.__getitem__, torch.nn.functional.embedding):
            args, kwargs = pytree.tree_map_only(torch.Tensor, widen, (args, kwargs))
        return function(*args, **kwargs or {})


class _Graph:
    """The written model on the CPU, where bfloat16, which has no kernels there, runs as float32."""

    def __init__(self, path: Path) -> None:
        model, options = ir.load(path), quiet_options()
        widen_model(model)
        for key, value in {
            "session.model_external_initializers_file_folder_path": str(path.parent),
            # Either would hold a second copy of the weights.
            "session.disable_prepacking": "1",
            "optimization.disable_specified_optimizers": "ConstantFolding",
        }.items():
            options.add_session_config_entry(key, value)
        self._session = open_session(ir.to_proto(model).SerializeToString(), options, "cpu")
        self._inputs = {str(value.name): value for value in model.graph.inputs}

    def run(self, inputs: Tensors, past: Tensors) -> tuple[torch.Tensor, Tensors]:
        """The logits and the cache. What `past` lacks starts empty, or as zeros."""
        feed, batch = {}, len(inputs["attention_mask"])
        for name, value in self._inputs.items():
            assert value.shape is not None and value.dtype is not None
            if (given := inputs.get(name, past.get(name.partition(".")[2]))) is None:
                given = torch.zeros(
                    batch, *(n if isinstance(n, int) else 0 for n in value.shape[1:])
                )
            given = given.float() if given.is_floating_point() else given
            feed[name] = given.numpy().astype(value.dtype.numpy(), copy=False)
        try:
            logits, *presents = map(torch.from_numpy, self._session.run(None, feed))
        except Exception as error:  # ORT's exceptions share no narrower base
            raise OrtopsError(f"its graph does not run: {one_line(error)}") from error
        names = (output.name.partition(".")[2] for output in self._session.get_outputs()[1:])
        return logits.float(), dict(zip(names, presents))


@torch.no_grad()
def require_same_logits(decoder: Decoder, path: Path, source: ModelFolder) -> None:
    """Compare steps from an empty cache with a fresh pass, then one step past each threshold."""
    graph, length = _Graph(path), _STEP_ENDS[-1]
    # Steps that cross longrope's switch differ from a fresh pass in transformers too.
    switch = source.rotary_switch or length
    inputs = decoder.sample(2, length, first_position=switch if switch < length else 0)
    past: Tensors = {}
    steps = []
    for start, end in pairwise((0, *_STEP_ENDS)):
        logits, past = graph.run(step_inputs(inputs, start, end), past)
        steps.append(logits)
    real = inputs["attention_mask"].bool()
    if (
        decoder.model.dtype == torch.float16
        and not decoder.run(inputs, None)[real].isfinite().all()
    ):
        raise OrtopsError("its activations overflow float16; use bfloat16 or float32")
    with _InFloat32():
        expected = decoder.run(inputs, None)
    _compare(decoder, torch.cat(steps, 1)[real], expected[real], length)

    # A long cache is made of the short one's rows, which costs far less than a long prompt.
    rows = {name: tensor[:1].float() for name, tensor in past.items() if grows(name)}
    for cached, new, position in _far_steps(decoder.model.config, source.context_length):
        past = {name: tensor[:, :, torch.arange(cached) % length] for name, tensor in rows.items()}
        inputs = decoder.sample(1, cached + new, first_position=position - cached)
        inputs = step_inputs(inputs, cached, cached + new)
        with _InFloat32():
            expected = decoder.run(inputs, FlatCache(decoder.model, past))
        _compare(decoder, graph.run(inputs, past)[0][0], expected[0], position + new)


@torch.no_grad()
def require_finite_logits(decoder: Decoder, path: Path) -> None:
    logits, _ = _Graph(path).run(decoder.sample(1, _STEP_ENDS[0]), {})
    if not logits.isfinite().all():
        raise OrtopsError("its logits are not finite once its weights are quantized")


def _far_steps(config: Any, context: int | None) -> list[tuple[int, int, int]]:
    """The cached tokens, new tokens and first position of a step beyond each threshold."""
    limit, steps = context or np.iinfo(np.int32).max, set()
    named = _thresholds(config.get_text_config().to_dict())
    for name, threshold in (*named, ("", min(_USUAL_LENGTH, limit // 2))):
        if threshold < limit:
            new = min(threshold + 8, _MOST_NEW, limit - threshold)
            # A threshold of the rotary embedding concerns positions, and needs no long cache.
            cached = min(threshold, _STEP_ENDS[-1]) if "position" in name else threshold
            steps.add((cached, new, threshold))
    return sorted(steps)


def _thresholds(settings: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _thresholds(value)
        elif type(value) is int and value > _STEP_ENDS[0] and _THRESHOLD_NAMES.search(str(name)):
            yield name, value


def _compare(decoder: Decoder, got: torch.Tensor, expected: torch.Tensor, length: int) -> None:
    errors = (got - expected).abs().amax(-1)
    # Where two experts nearly tie, rounding chooses, and that token's logits differ.
    error = errors.median() if find_experts(decoder.model) else errors.max()
    if not error <= _TOLERANCES[decoder.model.dtype] * (expected.max() - expected.min()):
        raise OrtopsError(
            f"at a length of {length} tokens its graph's logits differ from transformers' by "
            f"{error:.3g}: the model computes something that tracing does not capture"
        )
