"""The names of a decoder's inputs and metadata. The inputs' are onnxruntime-genai's."""

import re

import onnx_ir as ir
import onnxruntime as ort

from ortops._runtime.schemas import OVERRIDDEN

WINDOWED_TABLE = "block_table_windowed"
WINDOWED_BLOCKS = "num_blocks_windowed"  # the first axis of the caches that it indexes
LAST_ROWS = "logits_indices"

WINDOW = "ortops.window"
ROTARY_SWITCH = "ortops.rotary_switch"


def is_cache(name: str) -> bool:
    return name.startswith("past_key_values.")


def is_state(name: str) -> bool:
    """`past.N.conv`, or `past_conv.N` as transformers.js has it, and likewise `recurrent`."""
    return re.fullmatch(r"past(\.\d+\.(conv|recurrent)|_(conv|recurrent)\.\d+)", name) is not None


def present_name(past_name: str) -> str:
    return re.sub("^past(_key_values)?", "present", past_name)


def cache_inputs(session: ort.InferenceSession) -> list[ort.NodeArg]:
    return [given for given in session.get_inputs() if is_cache(given.name)]


def state_inputs(session: ort.InferenceSession) -> list[ort.NodeArg]:
    return [given for given in session.get_inputs() if is_state(given.name)]


def is_paged(model: ir.Model) -> bool:
    return any(value.name == "block_table" for value in model.graph.inputs)


def has_stock_attention(model: ir.Model) -> bool:
    """Whether the model needs the override to run on our kernels."""
    nodes = model.graph.all_nodes()
    return any(node.domain == "com.microsoft" and node.op_type in OVERRIDDEN for node in nodes)
