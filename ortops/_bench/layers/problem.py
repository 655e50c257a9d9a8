"""The tensors and nodes of a workload: several layers, each with a K and a V of its own."""

from typing import Any

import onnx
import torch
from onnx import helper

from ortops._bench.layers.caches import random_codes, random_group_params
from ortops._bench.layers.workload import CACHE_FORMATS, GROUP_SIZE, LATENT_VALUE_SIZE, Workload

# An input's position in its node. Optional ones that no workload uses are "-".
_INPUTS = {
    "GroupQueryAttention": """query key value key_cache value_cache seqlens_k total_sequence_length
        cos sin position_ids bias head_sink k_scale v_scale q_norm k_norm - key_mask""",
    "PagedAttention": """query key value key_cache value_cache cumulative past block_table cos sin -
        head_sink q_norm k_norm k_scale v_scale metadata position_ids - kv_seqlens key_params
        value_params q_scale out_scale""",
    "MultiHeadAttention": "query key value - - bias",
}
_OUTPUTS = "output key_cache value_cache - key_params value_params"
_FLOAT8_OUTPUT_SCALE = 1 / 64  # a mean of thousands of values would be subnormal without it


class Problem:
    def __init__(self, workload: Workload, device: str) -> None:
        torch.manual_seed(0)
        self.workload = work = workload
        self.device = device
        self.dtype = getattr(torch, work.dtype)
        self.attributes: dict[str, Any] = {
            "num_heads": work.heads,
            "kv_num_heads": work.kv_heads,
            "local_window_size": work.window,
            "softcap": work.softcap,
        }
        self._new = self._integers([new for new, _ in work.lengths])
        self._totals = self._integers([total for _, total in work.lengths])
        self._longest = work.capacity or max(total for _, total in work.lengths)
        batch, most_new = len(work.lengths), int(self._new.max())
        self.tokens = (int(self._new.sum()),) if work.block_size else (batch, most_new)

        query = self.normal(*self.tokens, work.heads * work.head_size * (1 + work.gated))
        self.shared = {"query": query.to(torch.float8_e4m3fn) if work.fp8_compute else query}
        if work.form == "append":
            self._add_new_rows()
        rows = self._add_pages(most_new) if work.block_size else self._add_lengths()
        self._add_quantization()
        self._add_features()
        # Enough layers that no K or V is still in L2 when its turn comes again.
        count = min(32, int(1e9 / work.bytes_read), int(1e12 / work.flops))
        self.layers = [self._layer(rows) for _ in range(max(4, count if device == "cuda" else 0))]
        shape = (*self.tokens, work.heads * work.value_size)
        self.outputs = [self.shared["query"].new_empty(shape) for _ in self.layers]

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, dtype=self.dtype, device=self.device)

    def graph(
        self, domain: str
    ) -> tuple[list[onnx.NodeProto], dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """One node for each layer, and the tensors to bind to the inputs and to the outputs."""
        work, attributes = self.workload, self.attributes
        operator = "PagedAttention" if work.block_size else "GroupQueryAttention"
        if work.form == "no cache" and domain != "ortops":
            operator = "MultiHeadAttention"  # ORT's own choice for an encoder
            attributes = {"num_heads": work.heads, "unidirectional": int(work.causal)}
        nodes, inputs = [], dict(self.shared)
        outputs: dict[str, torch.Tensor] = {}
        for index, (layer, output) in enumerate(zip(self.layers, self.outputs)):
            written = {"output": output} | (layer if work.form == "append" else {})
            sources = {name: name for name in self.shared} | {n: f"{n}.{index}" for n in layer}
            results = {name: f"new.{name}.{index}" for name in written}
            inputs |= {sources[name]: tensor for name, tensor in layer.items()}
            outputs |= {results[name]: tensor for name, tensor in written.items()}
            names = _in_order(_INPUTS[operator], sources), _in_order(_OUTPUTS, results)
            nodes.append(helper.make_node(operator, *names, domain=domain, **attributes))
        return nodes, inputs, outputs

    def set_lengths(self, at_capacity: bool) -> None:
        totals = torch.full_like(self._totals, self._longest) if at_capacity else self._totals
        if self.workload.block_size:
            self.shared["past"].copy_(totals - self._new)
        else:
            self.shared["seqlens_k"].copy_(totals - 1)

    def rows(self, name: str, sequence: int, start: int, end: int) -> tuple[torch.Tensor, Any]:
        """A view of the first layer's cache, and the index of these positions' rows in it."""
        cache = self.layers[0][name]
        if cache.itemsize == 1:  # torch cannot index a float8
            cache = cache.view(torch.uint8)
        if not (size := self.workload.block_size):
            return cache[sequence].transpose(0, 1), slice(start, end)
        positions = torch.arange(start, end, device=self.device)
        blocks = self.shared["block_table"][sequence, positions // size].long()
        return cache, (blocks, positions % size)

    def _integers(self, values: list[int], device: str | None = None) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device or self.device)

    def _scalar(self, value: float | None) -> torch.Tensor:
        return torch.tensor([value], device=self.device)

    def _keys_and_values(self) -> dict[str, torch.Tensor]:
        width = self.workload.kv_heads * self.workload.head_size
        return {side: self.normal(*self.tokens, width) for side in self.workload.sides}

    def _add_new_rows(self) -> None:
        pairs = (self.workload.rotary or self.workload.head_size) // 2
        angles = 2 * torch.pi * torch.rand(self._longest, pairs, device=self.device)
        self.shared |= {"cos": angles.cos().to(self.dtype), "sin": angles.sin().to(self.dtype)}
        self.shared |= self._keys_and_values()
        self.attributes["do_rotary"] = 1

    def _add_lengths(self) -> tuple[int, ...]:
        self.shared["seqlens_k"] = self._totals - 1
        self.shared["total_sequence_length"] = self._integers([self._longest], "cpu")
        return len(self._totals), self.workload.kv_heads, self._longest

    def _add_pages(self, most_new: int) -> tuple[int, ...]:
        work = self.workload
        common = work.prefix_length // work.block_size
        own = [-(-total // work.block_size) - common for _, total in work.lengths]
        counts = own + [common] * work.prefixes
        runs = torch.randperm(sum(counts)).split(counts)
        # An unused entry names block 0, as it does in servers that pad with zeros.
        table = torch.zeros(len(own), -(-self._longest // work.block_size), dtype=torch.int32)
        for sequence, row in enumerate(table):
            if work.prefixes:
                row[:common] = runs[len(own) + sequence % work.prefixes]
            row[common : common + own[sequence]] = runs[sequence]
        least_longest = 0 if work.capacity else self._longest
        self.shared |= {
            "cumulative": torch.cat([self._integers([0]), self._new.cumsum(0).int()]),
            "past": self._totals - self._new,
            "block_table": table.to(self.device),
            "metadata": self._integers([most_new, self._longest, least_longest], "cpu"),
        }
        if work.form == "read-only":
            self.shared["kv_seqlens"] = self._totals
        return sum(counts), work.block_size, work.kv_heads

    def _add_quantization(self) -> None:
        work, attributes = self.workload, self.attributes
        if not work.cache:
            return
        cache = CACHE_FORMATS[work.cache]
        for side in (name[0] for name in work.sides):
            if work.grouped:
                attributes |= {f"{side}_quant_type": "PER_GROUP", f"{side}_group_size": GROUP_SIZE}
            else:
                attributes[f"{side}_quant_type"] = "PER_TENSOR"
                self.shared[f"{side}_scale"] = self._scalar(cache.scale)
            if not work.block_size:
                attributes["kv_cache_bit_width"] = cache.bits
            elif work.cache not in ("int8", "fp8"):  # the tensor's type names those two
                attributes[f"{side}_cache_dtype"] = work.cache
        if work.fp8_compute:
            attributes["fp8_compute"] = 1
            self.shared["q_scale"] = self._scalar(1.0)
            self.shared["out_scale"] = self._scalar(_FLOAT8_OUTPUT_SCALE)

    def _add_features(self) -> None:
        work, shared, attributes = self.workload, self.shared, self.attributes
        if work.latent:
            attributes |= {"kv_cache_layout": "LATENT", "scale": 0.04}
            attributes |= {"v_head_size": LATENT_VALUE_SIZE, "rotary_offset": LATENT_VALUE_SIZE}
        if not work.causal:
            attributes["is_causal" if work.block_size else "causal"] = 0
        if work.bias:
            shared["bias"] = self.normal(1, work.heads, self.tokens[-1], self._longest)
        if work.left_padding:
            padding = 1 + (37 * torch.arange(1, len(work.lengths) + 1)) % 100
            shared["key_mask"] = (torch.arange(self._longest) >= padding[:, None]).to(self.device)
        if work.sinks:  # as heavy as thousands of keys, so that a kernel cannot drop them unseen
            shared["head_sink"] = 8 + self.normal(work.heads)
        if work.norm:
            for name in ("q_norm", "k_norm"):
                shared[name] = 0.2 * self.normal(work.head_size) + (0 if work.gated else 1)
        if work.gated:
            pairs = shared["cos"].shape[1]
            spatial = pairs * 5 // 16
            attributes |= {"gated_query": 1, "qk_norm_shift": 1.0, "mrope_interleaved": 1}
            attributes["mrope_sections"] = [pairs - 2 * spatial, spatial, spatial]
            text = torch.cat([torch.arange(total - new, total) for new, total in work.lengths])
            positions = torch.stack([text, text // 2, text % 32]).view(3, *self.tokens)
            shared["position_ids"] = positions.to(self.device)
        if work.batch_invariant:
            attributes["batch_invariant"] = 1

    def _layer(self, rows: tuple[int, ...]) -> dict[str, torch.Tensor]:
        work = self.workload
        if work.form == "no cache":
            return self._keys_and_values()
        if not work.cache:
            return {f"{side}_cache": self.normal(*rows, work.head_size) for side in work.sides}
        shape = (work.cache, rows, work.head_size, self.device)
        layer = {f"{side}_cache": random_codes(*shape) for side in work.sides}
        if work.grouped:
            layer |= {f"{side}_params": random_group_params(*shape) for side in work.sides}
        return layer


def _in_order(order: str, names: dict[str, str]) -> list[str]:
    listed = [names.get(name, "") for name in order.split()]
    while not listed[-1]:
        listed.pop()
    return listed
