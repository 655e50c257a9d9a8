"""Time whole steps of a Llama with seeded weights: as exported, after onnxscript, and fused."""

import functools
import hashlib
import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort
import torch

import ortops
from ortops._bench.timing import Run, bound_run, median_us, require_close, synchronize
from ortops._errors import OrtopsError
from ortops._export.export import trace
from ortops._generate.cache import present_name
from ortops._model.folders import cache_folder, staged
from ortops._runtime.device import open_session, quiet_options
from ortops._runtime.library import register

MODEL_PEERS = ("exported", "onnxscript", "ours", "ours-no-graph", "ours-paged", "ours-qkv")
_BLOCK_SIZE = 16
_WEIGHTS = "weights.bin"
_GRAPH_IDS = itertools.count(1)


@dataclass(frozen=True)
class Llama:
    layers: int = 16
    hidden: int = 2048
    mlp: int = 8192
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 32000
    dtype: str = "float16"

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def layer_weights(self) -> int:
        return self.hidden * (2 * self.hidden + 2 * self.kv_heads * self.head_size + 3 * self.mlp)


@dataclass(frozen=True)
class ModelStep:
    name: str
    batch: int
    new: int
    cached: int
    model: Llama = Llama()
    twin: str = ""

    @property
    def _weights(self) -> int:
        model = self.model
        return model.layers * model.layer_weights + model.hidden * model.vocabulary

    @property
    def bytes_read(self) -> float:
        model = self.model
        row = 2 * model.layers * model.kv_heads * model.head_size
        size: int = getattr(torch, model.dtype).itemsize
        return size * (self._weights + self.batch * (self.cached + self.new) * row)

    @property
    def flops(self) -> float:
        seen = self.cached + (self.new + 1) / 2
        attention = 2 * self.model.layers * self.model.hidden * seen
        return 2 * self.batch * self.new * (self._weights + attention)


MODEL_STEPS = (
    ModelStep("prefill-4k", batch=1, new=4096, cached=0),
    ModelStep("decode-1x4k", batch=1, new=1, cached=4096),
    ModelStep("decode-16x4k", batch=16, new=1, cached=4096),
)


def measure_step(step: ModelStep, peer: str, device: str, scratch: Path) -> tuple[float, float]:
    """Microseconds for one step, and the error of its logits against the unfused export's."""
    expected = _exported_logits(step, device, scratch)
    run, logits = _bind(step, peer, device, scratch)
    run()  # captures the graph, so that what is checked is a replay
    synchronize(device)
    logits.fill_(torch.nan)
    synchronize(device)
    run()
    synchronize(device)
    error = require_close("logits", logits.flatten(0, -2), expected, 0.03)
    return median_us(run, device), error


@functools.cache
def _exported_logits(step: ModelStep, device: str, scratch: Path) -> torch.Tensor:
    run, logits = _bind(step, "exported", device, scratch)
    run()
    synchronize(device)
    return logits.flatten(0, -2)


def _bind(step: ModelStep, peer: str, device: str, scratch: Path) -> tuple[Run, torch.Tensor]:
    """Ours update a cache with spare rows in place. The others can only make a longer copy."""
    model, total = step.model, step.cached + step.new
    session = _session(model, peer, device, scratch)
    capacity = -(-total // 256) * 256
    dtype = getattr(torch, model.dtype)
    torch.manual_seed(0)
    ids = torch.randint(model.vocabulary, (step.batch, step.new), device=device)
    shape = (step.batch, model.kv_heads, capacity, model.head_size)
    # Wide enough that each query attends to few keys, and a wrong one shows in the logits. Any
    # wider, and the export's own fp16 scores are too noisy to compare with.
    caches = {
        f"past_key_values.{layer}.{side}": 2 * torch.randn(shape, dtype=dtype, device=device)
        for layer in range(model.layers)
        for side in ("key", "value")
    }
    inputs = {
        "input_ids": ids,
        "attention_mask": (torch.arange(capacity, device=device) < total)
        .long()
        .repeat(len(ids), 1),
        "position_ids": torch.arange(step.cached, total, device=device).repeat(len(ids), 1),
    }
    presents = caches
    if peer == "ours-paged":
        page = (_BLOCK_SIZE, model.kv_heads, model.head_size)
        presents = caches = {
            name: cache.transpose(1, 2).contiguous().view(-1, *page)
            for name, cache in caches.items()
        }
        count = functools.partial(torch.arange, dtype=torch.int32, device=device)
        inputs = {
            "input_ids": ids.flatten(),
            "cumulative_sequence_lengths": count(step.batch + 1) * step.new,
            "past_sequence_lengths": torch.full_like(count(step.batch), step.cached),
            "block_table": count(step.batch * capacity // _BLOCK_SIZE).view(step.batch, -1),
            "attention_metadata": torch.tensor([step.new, capacity, 0], dtype=torch.int32),
        }
    elif not peer.startswith("ours"):
        inputs["attention_mask"] = inputs["attention_mask"][:, :total].contiguous()
        presents = {
            name: cache[:, :, :total].clone().contiguous() for name, cache in caches.items()
        }
        caches = {name: cache[:, :, : step.cached].contiguous() for name, cache in caches.items()}
    logits = torch.empty(*inputs["input_ids"].shape, model.vocabulary, dtype=dtype, device=device)
    outputs = {"logits": logits} | {present_name(name): x for name, x in presents.items()}
    inputs = {given.name: (inputs | caches)[given.name] for given in session.get_inputs()}
    return bound_run(session, inputs, outputs, graph_id=next(_GRAPH_IDS)), logits


@functools.lru_cache(maxsize=2)  # the export, for the expected logits, and the peer in turn
def _session(model: Llama, peer: str, device: str, scratch: Path) -> ort.InferenceSession:
    options = quiet_options()
    if peer.startswith("ours"):
        register(options)
    path = _model_file(model, peer.removesuffix("-no-graph"), device, scratch)
    return open_session(
        path, options, device, enable_cuda_graph=int(peer in ("ours", "ours-paged", "ours-qkv"))
    )


@functools.cache
def _model_file(model: Llama, peer: str, device: str, scratch: Path) -> Path:
    path = scratch / f"{peer}.onnx"
    if peer == "exported":
        path.write_bytes(weightless_export(model).read_bytes())
        _write_weights(path, device)
        return path
    exported = _model_file(model, "exported", device, scratch)
    if peer == "onnxscript":
        from onnxscript.rewriter.ort_fusions import optimize_for_ort

        optimized, fusions = optimize_for_ort(ir.load(exported))
        if fusions["gqa"] < model.layers:
            raise OrtopsError(f"onnxscript fused {fusions['gqa']} of {model.layers} layers")
        ir.save(optimized, path)
    else:
        ortops.fuse(
            exported,
            path,
            strict=True,
            paged=peer == "ours-paged",
            block_size=_BLOCK_SIZE,
            norms=True,
            pack_qkv=peer == "ours-qkv",
        )
    return path


def weightless_export(model: Llama) -> Path:
    """The exported graph, with its matrices in a file that does not exist yet. It is cached."""
    digest = hashlib.sha256(repr(model).encode()).hexdigest()[:12]
    folder = cache_folder() / "bench" / f"llama-{digest}"
    if not folder.exists():
        import transformers

        config = transformers.LlamaConfig(
            num_hidden_layers=model.layers,
            hidden_size=model.hidden,
            intermediate_size=model.mlp,
            num_attention_heads=model.heads,
            num_key_value_heads=model.kv_heads,
            vocab_size=model.vocabulary,
            max_position_embeddings=8192,
        )
        torch.manual_seed(0)
        llama = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, model.dtype), attn_implementation="eager"
        )
        llama.model.rotary_emb.forward = functools.partial(_rotary_tables, llama.model.rotary_emb)
        graph, offset = trace(llama.eval()), 0
        for name, value in graph.graph.initializers.items():
            if (tensor := value.const_value) is not None and tensor.size > model.hidden:
                value.const_value = ir.ExternalTensor(
                    _WEIGHTS,
                    offset,
                    tensor.nbytes,
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=name,
                )
                offset += tensor.nbytes
        with staged(folder) as scratch:
            ir.save(graph, scratch / "model.onnx")
    return folder / "model.onnx"


def _rotary_tables(
    module: torch.nn.Module, x: torch.Tensor, position_ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Cos and sin from a matrix product, without which onnxscript fuses no attention."""
    angles = (module.inv_freq[None, :, None] @ position_ids[:, None, :].float()).transpose(1, 2)
    angles = torch.cat([angles, angles], -1)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def _write_weights(path: Path, device: str) -> None:
    torch.manual_seed(0)
    with path.with_name(_WEIGHTS).open("wb") as file:
        for value in ir.load(path).graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                weights = 0.02 * torch.randn(math.prod(tensor.shape.numpy()), device=device)
                file.seek(tensor.offset or 0)
                file.write(weights.to(getattr(torch, tensor.dtype.numpy().name)).cpu().numpy())
