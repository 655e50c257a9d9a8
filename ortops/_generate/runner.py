"""What the scheduler needs of a model, and the outputs that we add to one to make steps cheap."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import TensorProto, helper

from ortops._errors import OrtopsError
from ortops._runtime.device import open_session, quiet_options
from ortops._runtime.library import register
from ortops.passes.graph.files import load

NEXT_LOGITS = "ortops.next_logits"
BEST_TOKENS = "ortops.best_tokens"
LAST_ROWS = "logits_indices"  # as onnxruntime-genai names it


class Chunk(NamedTuple):
    """One sequence's share of a step."""

    sequence: Hashable
    cached: int
    tokens: Sequence[int]


class Prediction(NamedTuple):
    """What follows each chunk. The logits leave the device only on request."""

    best: NDArray[np.int64]
    logits: NDArray[np.float32] | None


class Runner(Protocol):
    max_batch: int
    capacity: int  # in tokens, for all sequences together

    def reserve(self, sequence: Hashable, tokens: int) -> bool: ...

    def release(self, sequence: Hashable) -> None: ...

    def run(self, chunks: Sequence[Chunk], with_logits: bool) -> Prediction: ...


def load_graph(path: Path) -> onnx.ModelProto:
    """The model, with external weights checked and left on disk."""
    return ir.to_proto(load(path))


def is_paged(model: onnx.ModelProto) -> bool:
    return any(given.name == "block_table" for given in model.graph.input)


def metadata(model: onnx.ModelProto, key: str) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == key), None)


def add_token_choice(model: onnx.ModelProto) -> None:
    """Replace the output `logits` by each sequence's last row, in fp32, and that row's argmax."""
    graph = model.graph
    logits = next((output for output in graph.output if output.name == "logits"), None)
    if logits is None:
        raise OrtopsError("the model has no output named logits, so it cannot generate text")
    picks_rows = any(given.name == LAST_ROWS for given in graph.input)
    last = "ortops.last_logits"
    if not is_paged(model):
        graph.initializer.append(helper.make_tensor(LAST_ROWS, TensorProto.INT64, [], [-1]))
        graph.node.append(helper.make_node("Gather", ["logits", LAST_ROWS], [last], axis=1))
    elif picks_rows or metadata(model, "ortops.logits") == "last":
        last = "logits"
    else:
        graph.input.append(helper.make_tensor_value_info(LAST_ROWS, TensorProto.INT32, [None]))
        graph.node.append(helper.make_node("Gather", ["logits", LAST_ROWS], [last]))
    graph.node.append(helper.make_node("Cast", [last], [NEXT_LOGITS], to=TensorProto.FLOAT))
    graph.node.append(helper.make_node("ArgMax", [NEXT_LOGITS], [BEST_TOKENS], axis=1, keepdims=0))
    graph.output.remove(logits)
    graph.output.append(helper.make_tensor_value_info(NEXT_LOGITS, TensorProto.FLOAT, None))
    graph.output.append(helper.make_tensor_value_info(BEST_TOKENS, TensorProto.INT64, None))


def vocabulary_size(model: onnx.ModelProto) -> int:
    for output in model.graph.output:
        sizes = output.type.tensor_type.shape.dim
        if output.name == "logits" and sizes and sizes[-1].dim_value:
            return int(sizes[-1].dim_value)
    raise OrtopsError("the model has no output named logits that states the vocabulary's size")


def open_model(
    model: onnx.ModelProto, folder: Path, device: str, cuda_graph: bool = False
) -> ort.InferenceSession:
    """A session for a graph that was changed in memory and whose weights lie in `folder`."""
    options = quiet_options()
    register(options)
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    # TF32 would make an fp32 model's tokens depend on the size of the batch.
    cuda_options = {"use_tf32": 0, "enable_cuda_graph": int(cuda_graph)}
    return open_session(model.SerializeToString(), options, device, **cuda_options)


def check_inputs(session: ort.InferenceSession, known: Sequence[str]) -> None:
    for given in session.get_inputs():
        if given.name not in known and not given.name.startswith("past_key_values."):
            raise OrtopsError(f"cannot generate with this model: it needs the input {given.name}")
