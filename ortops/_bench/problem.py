"""The tensors and nodes of a workload: several layers, each with a cache of its own."""

from typing import Any

import onnx
import torch
from onnx import helper

from ortops._bench.workloads import GROUP_SIZE, LATENT_VALUE_SIZE, Workload

# An input's position in its node. Optional ones that no workload uses are "-".
_DENSE_INPUTS = """query key value key_cache value_cache seqlens_k total_sequence_length cos sin
    position_ids - head_sink k_scale v_scale q_norm k_norm - key_mask"""
_PAGED_INPUTS = """query key value key_cache value_cache cumulative past block_table cos sin -
    head_sink q_norm k_norm k_scale v_scale metadata position_ids - - key_params value_params"""
_OUTPUTS = "output key_cache value_cache - key_params value_params"
_SCALES = {"int8": 0.02, "fp8": 1.0, "int4": 0.3}


class Problem:
    def __init__(self, workload: Workload, device: str) -> None:
        torch.manual_seed(0)
        self.workload = work = workload
        self.device = device
        self.dtype = getattr(torch, work.dtype)
        self.attributes: dict[str, Any] = {
            "num_heads": work.heads,
            "kv_num_heads": work.kv_heads,
            "do_rotary": 1,
            "local_window_size": work.window,
            "softcap": work.softcap,
        }
        self._new = self._integers([new for new, _ in work.lengths])
        self._totals = self._integers([total for _, total in work.lengths])
        self._longest = work.capacity or max(total for _, total in work.lengths)
        batch, most_new = len(work.lengths), int(self._new.max())
        self.tokens = (int(self._new.sum()),) if work.block_size else (batch, most_new)

        angles = 6.28 * torch.rand(self._longest, (work.rotary or work.head_size) // 2)
        self.shared = {
            "query": self.normal(*self.tokens, work.heads * work.head_size * (1 + work.gated)),
            "key": self.normal(*self.tokens, work.kv_heads * work.head_size),
            "value": self.normal(*self.tokens, work.kv_heads * work.head_size),
            "cos": angles.cos().to(device, self.dtype),
            "sin": angles.sin().to(device, self.dtype),
        }
        rows = self._add_pages(most_new) if work.block_size else self._add_lengths()
        self._add_features()
        # Enough caches that none is still in L2 when its turn comes again.
        count = min(32, int(1e9 / work.bytes_read), int(1e12 / work.flops))
        self.layers = [self._caches(rows) for _ in range(max(4, count if device == "cuda" else 0))]
        width = work.heads * work.value_size
        self.outputs = [self.normal(*self.tokens, width) for _ in self.layers]

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, dtype=self.dtype, device=self.device)

    def graph(
        self, domain: str
    ) -> tuple[list[onnx.NodeProto], dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """One node for each layer, and the tensors to bind to the inputs and to the outputs."""
        paged = bool(self.workload.block_size)
        nodes, inputs = [], dict(self.shared)
        outputs: dict[str, torch.Tensor] = {}
        for index, (caches, output) in enumerate(zip(self.layers, self.outputs)):
            written = {"output": output, **caches}
            sources = {name: name for name in self.shared} | {n: f"{n}.{index}" for n in caches}
            results = {name: f"new.{name}.{index}" for name in written}
            inputs |= {sources[name]: tensor for name, tensor in caches.items()}
            outputs |= {results[name]: tensor for name, tensor in written.items()}
            node = helper.make_node(
                "PagedAttention" if paged else "GroupQueryAttention",
                _in_order(_PAGED_INPUTS if paged else _DENSE_INPUTS, sources),
                _in_order(_OUTPUTS, results),
                domain=domain,
                **self.attributes,
            )
            nodes.append(node)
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
        if cache.dtype == torch.float8_e4m3fn:  # torch cannot index that type
            cache = cache.view(torch.uint8)
        if not (size := self.workload.block_size):
            return cache[sequence].transpose(0, 1), slice(start, end)
        positions = torch.arange(start, end, device=self.device)
        blocks = self.shared["block_table"][sequence, positions // size].long()
        return cache, (blocks, positions % size)

    def _integers(self, values: list[int], device: str | None = None) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device or self.device)

    def _add_lengths(self) -> tuple[int, ...]:
        self.shared["seqlens_k"] = self._totals - 1
        self.shared["total_sequence_length"] = self._integers([self._longest], "cpu")
        return len(self._totals), self.workload.kv_heads, self._longest

    def _add_pages(self, most_new: int) -> tuple[int, ...]:
        work = self.workload
        counts = [-(-total // work.block_size) for _, total in work.lengths]
        table = torch.full((len(counts), -(-self._longest // work.block_size)), -1)
        for row, blocks in zip(table, torch.randperm(sum(counts)).split(counts)):
            row[: len(blocks)] = blocks
        least_longest = 0 if work.capacity else self._longest
        self.shared |= {
            "cumulative": torch.cat([self._integers([0]), self._new.cumsum(0).int()]),
            "past": self._totals - self._new,
            # An unused entry names block 0, as it does in servers that pad with zeros.
            "block_table": table.clamp(min=0).to(self.device, torch.int32),
            "metadata": self._integers([most_new, self._longest, least_longest], "cpu"),
        }
        return sum(counts), work.block_size, work.kv_heads

    def _add_features(self) -> None:
        work, shared, attributes = self.workload, self.shared, self.attributes
        if work.latent:
            del shared["value"]
            attributes |= {"kv_cache_layout": "LATENT", "scale": 0.04}
            attributes |= {"v_head_size": LATENT_VALUE_SIZE, "rotary_offset": LATENT_VALUE_SIZE}
        for side in "kv" if work.cache else "":
            if work.cache in _SCALES:
                shared[f"{side}_scale"] = torch.tensor([_SCALES[work.cache]], device=self.device)
                attributes[f"{side}_quant_type"] = "PER_TENSOR"
            else:
                attributes |= {f"{side}_quant_type": "PER_GROUP", f"{side}_group_size": GROUP_SIZE}
            if not work.block_size:
                attributes["kv_cache_bit_width"] = 4 if work.cache == "int4" else 8
            elif work.cache not in ("int8", "fp8"):
                attributes[f"{side}_cache_dtype"] = work.cache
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

    def _caches(self, rows: tuple[int, ...]) -> dict[str, torch.Tensor]:
        work, caches = self.workload, {}
        size = work.head_size
        for side in ("key",) if work.latent else ("key", "value"):
            if work.cache in ("", "fp8"):
                cache = self.normal(*rows, size)
                cache = cache.to(torch.float8_e4m3fn) if work.cache else cache
            elif work.cache == "int8":
                cache = torch.randint(
                    -127, 128, (*rows, size), dtype=torch.int8, device=self.device
                )
            else:
                width = size if work.cache == "uint8" else size // 2
                cache = torch.randint(256, (*rows, width), dtype=torch.uint8, device=self.device)
            caches[f"{side}_cache"] = cache
            if work.cache.startswith("uint"):
                span = 3 + 2 * torch.rand(*rows, size // GROUP_SIZE, device=self.device)
                steps = 255 if work.cache == "uint8" else 15
                caches[f"{side}_params"] = torch.stack([span / steps, -span / 2], -1).half()
        return caches


def _in_order(order: str, names: dict[str, str]) -> list[str]:
    listed = [names.get(name, "") for name in order.split()]
    while not listed[-1]:
        listed.pop()
    return listed
