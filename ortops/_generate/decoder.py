"""A model's graph as the generator runs it: logits go to SampleTokens, and tokens come out."""

import os
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortops._errors import OrtopsError
from ortops._generate.sampling import SAMPLER_INPUTS
from ortops._generate.tensors import Device
from ortops._model.folder import ModelFolder, section
from ortops._model.interface import (
    LAST_ROWS,
    ROTARY_SWITCH,
    WINDOW,
    WINDOWED_TABLE,
    has_stock_attention,
    is_cache,
    is_paged,
    is_state,
)
from ortops._runtime.device import open_session
from ortops._runtime.library import register
from ortops._runtime.schemas import OVERRIDDEN, refuse_unknown_attributes
from ortops.passes.fallbacks import use_cuda_kernels
from ortops.passes.graph import files
from ortops.passes.outcome import IN_PLACE

NEXT_LOGITS = "ortops.next_logits"
TOKENS = "ortops.tokens"
LOGPROBS = "ortops.logprobs"


class Decoder:
    """A decoder from any of the exporters, with what its graph and its folder say about it."""

    def __init__(self, folder: ModelFolder) -> None:
        self._model = model = files.load(folder.graph)
        refuse_unknown_attributes(model)
        self.inputs = {str(value.name): value for value in model.graph.inputs}
        self.is_paged = is_paged(model)
        self.has_states = any(map(is_state, self.inputs))
        self.context_length = folder.context_length
        self._attention = [node for node in model.graph.all_nodes() if node.op_type in OVERRIDDEN]
        self._weights_folder = _follow_links(model)

        shares_buffer = section(folder.genai_config, "search").get("past_present_share_buffer")
        self.in_place = model.metadata_props.get(IN_PLACE, "1" if shares_buffer else "0") == "1"
        self.window = self._cache_window()
        model.metadata_props[WINDOW] = str(self.window)
        # A branch chooses for a whole step, so the step can hold only one sequence.
        branch_switch = self._rotary_branch()
        self.can_batch = self.is_paged and branch_switch is None
        stated_switch = int(model.metadata_props.get(ROTARY_SWITCH, 0))
        self.rotary_switch = branch_switch or stated_switch or folder.rotary_switch
        self._declare_cache_sizes(folder)
        self.vocabulary, self.logits_type = self._add_sampling()

    def require_only(self, known: list[str]) -> None:
        for name, value in self.inputs.items():
            fed = name in known or is_cache(name) or is_state(name) or value.is_initializer()
            if not fed:
                raise OrtopsError(f"cannot generate with this model: it needs the input {name}")

    def open(
        self, options: ort.SessionOptions, device: Device, cuda_graph: bool = False
    ) -> ort.InferenceSession:
        if device.kind == "cuda":
            use_cuda_kernels(self._model)
        register(options, override=has_stock_attention(self._model))
        if self._weights_folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(self._weights_folder))
        return open_session(
            ir.to_proto(self._model).SerializeToString(),
            options,
            device.kind,
            device_id=device.id,
            enable_cuda_graph=int(cuda_graph),
            use_tf32=0,  # it would make an fp32 model's tokens depend on the size of the batch
        )

    def _cache_window(self) -> int:
        """The widest window among the layers whose cache holds no more than that."""
        table = self.inputs.get(WINDOWED_TABLE)
        windows = [
            node.attributes.get_int("local_window_size", 0)
            for node in self._attention
            if node.attributes.get_int("sliding_window_cache") or (table and table in node.inputs)
        ]
        return max(windows, default=0)

    def _rotary_branch(self) -> int | None:
        """The length above which an If, as genai's builder writes it, picks other rotary tables."""
        for node in self._attention:
            branches = (value.producer() for value in node.inputs[7:10] if value is not None)
            for branch in branches:
                test = branch and branch.op_type == "If" and branch.predecessors()[0]
                if test and test.op_type == "Greater" and (limit := test.inputs[1]) is not None:
                    constant = ir.convenience.get_const_tensor(limit)
                    return None if constant is None else int(constant.numpy().item())
        return None

    def _declare_cache_sizes(self, folder: ModelFolder) -> None:
        """genai's builder leaves these open in the graph, and states them in its configuration."""
        head_size = section(folder.genai_config, "model", "decoder").get("head_size")
        block_size = section(folder.genai_config, "engine", "dynamic_batching").get("block_size")
        for name, value in self.inputs.items():
            if is_cache(name) and value.shape is not None:
                sizes = {"kv_cache_dim": head_size, "block_size": block_size}
                value.shape = ir.Shape([sizes.get(str(size)) or size for size in value.shape])

    def _add_sampling(self) -> tuple[int, ir.DataType]:
        """Sample from each sequence's last row of logits. Return the rows' length and type."""
        graph = self._model.graph
        logits = next((output for output in graph.outputs if output.name == "logits"), None)
        vocabulary = logits.shape[-1] if logits and logits.shape else None
        if logits is None or logits.dtype is None or not isinstance(vocabulary, int):
            raise OrtopsError(
                "the model has no output named logits that states the vocabulary's size, "
                "so it cannot generate text"
            )
        tape = ir.tape.Tape(graph)
        if not self.is_paged:
            last = tape.op("Constant", [], {"value": ir.tensor(-1)})
            rows = tape.op("Gather", [logits, last], {"axis": 1})
        elif LAST_ROWS in self.inputs or self._model.metadata_props.get("ortops.logits") == "last":
            rows = logits
        else:
            rows = tape.op("Gather", [logits, self._add_input(LAST_ROWS, ir.DataType.INT32)])
        settings = [
            self._add_input(name, ir.DataType.from_numpy(np.dtype(dtype)))
            for name, dtype in SAMPLER_INPUTS.items()
        ]
        outputs = tape.op_multi_out(
            "SampleTokens", [rows, *settings], domain="ortops", num_outputs=2
        )
        self._model.opset_imports.setdefault("ortops", 1)
        graph.outputs.remove(logits)
        for value, name, dtype in zip(
            [rows, *outputs],
            [NEXT_LOGITS, TOKENS, LOGPROBS],
            [logits.dtype, ir.DataType.INT32, ir.DataType.FLOAT],
        ):
            value.name, value.dtype = name, dtype
            graph.outputs.append(value)
        return vocabulary, logits.dtype

    def _add_input(self, name: str, dtype: ir.DataType) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape([None]))
        self._model.graph.inputs.append(value)
        return value


def _follow_links(model: ir.Model) -> Path | None:
    """Point the weights at their real files, and return a folder that holds them all.

    ORT follows no link out of the folder of a graph that it gets from memory, and every file in
    the Hugging Face cache is such a link. `files.load` has checked where they lead.
    """
    real = {file: file.resolve() for file in files.data_files(model)}
    if not real:
        return None
    folder = Path(os.path.commonpath([file.parent for file in real.values()]))
    for tensor, replace in files.all_tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            location = real[Path(tensor.base_dir, tensor.location)].relative_to(folder)
            extent = (tensor.offset, tensor.length, tensor.dtype)
            replace(
                ir.ExternalTensor(location, *extent, shape=tensor.shape, name=tensor.name or "")
            )
    return folder
