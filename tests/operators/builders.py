"""Turn a Case into a Node with seeded values."""

import numpy as np

from operators.cases import DTYPES, FLOAT8, GROUP_FORMATS, SCALED_CACHES
from operators.nodes import Node, ints
from ortops.reference._dense import rows_held
from ortops.reference._formats import Grouped, Scaled, Unquantized, saturate

POSITION_ROWS = 40  # with position ids, the tables need only cover those
UNMAPPED = (-1, -7, 2**31 - 1)


def build(case):
    return {"dense": _Dense, "paged": _Paged, "ragged": _Ragged}[case.layout](case).node()


def cache_format(case, side, inputs):
    """The format of the cache of `side`, "k" or "v"."""
    channels = case.dim if side == "k" and not case.rope_cache else case.value_dim
    if case.cache in GROUP_FORMATS:
        name, group = case.v_group if side == "v" and case.v_group else (case.cache, case.group)
        return Grouped(name, group, channels, DTYPES[case.params])
    if case.cache or case.float8:
        codes = FLOAT8[case.float8] if case.float8 else SCALED_CACHES[case.cache]
        return Scaled(np.dtype(codes), inputs[f"{side}_scale"])
    return Unquantized(DTYPES[case.dtype])


def offsets(counts):
    return ints([0, *np.cumsum(counts)])


class _Builder:
    def __init__(self, case):
        self.case, self.rng = case, np.random.default_rng(case.seed)
        self.dtype = DTYPES[case.dtype]
        self.heads, self.kv_heads = case.heads
        self.inputs, self.outputs = {}, {}
        self.attributes = {"num_heads": self.heads, "kv_num_heads": self.kv_heads}
        self.longest = int(case.totals.max(initial=0))
        self.set(
            scale=case.scale,
            softcap=case.softcap,
            local_window_size=max(case.window, 0),
            gated_query=int(case.gate),
            batch_invariant=int(case.batch_invariant),
        )
        if not case.causal:
            self.attributes["causal" if case.layout == "dense" else "is_causal"] = 0
        if case.right_window >= 0:
            self.attributes["right_window_size"] = case.right_window
        if case.output_scale != 1:
            self.set(output_scale=case.output_scale)

    def set(self, **attributes):
        self.attributes |= {name: value for name, value in attributes.items() if value}

    def normal(self, *shape, deviation=1.0):
        return (self.rng.standard_normal(shape, np.float32) * deviation).astype(self.dtype)

    def poison(self, tensor, where):
        """Fill the rows `where` with NaN and Inf, if the case asks and the type has them."""
        if self.case.poison and tensor.dtype.kind not in "iu":
            tensor[where] = np.resize([np.nan, np.inf, -np.inf], tensor.shape[-1])

    def add_activations(self, *lead, new_kv=True):
        case = self.case
        # Scores of deviation 2: a few keys dominate, so that a lost one shows.
        query = self.normal(*lead, self.heads * case.dim * (1 + case.gate), deviation=2)
        self.inputs["query"] = np.zeros_like(query) if case.flat else query
        if new_kv:
            self.inputs["key"] = self.normal(*lead, self.kv_heads * case.dim)
        if new_kv and not case.latent:
            self.inputs["value"] = self.normal(*lead, self.kv_heads * case.value_dim)
        self.outputs["output"] = (*lead, self.heads * case.value_dim), self.dtype
        if case.lse or case.flat:
            self.outputs["lse"] = (*lead, self.heads), np.float32

    def add_shared_features(self, lead, rows):
        """Rotary tables of at least `rows` rows, norm, sinks, spans and packing."""
        case = self.case
        if case.rotary:
            self.add_rotary(lead, rows)
        for side in case.norm:
            if not (side == "k" and case.is_exact):
                weight = self.rng.uniform(0.7, 1.8, case.dim) - case.norm_shift
                self.inputs[f"{side}_norm_weight"] = weight.astype(self.dtype)
                self.set(qk_norm_epsilon=0.125, qk_norm_shift=case.norm_shift)
        if case.sink in ("heads", "both"):
            # Near the other keys' weight, so that counting it twice or never shows.
            sinks = np.log(self.longest + 1) + self.rng.uniform(-1, 2, self.heads)
            self.inputs["head_sink"] = sinks.astype(self.dtype)
        self.set(smooth_softmax=int(case.sink in ("smooth", "both")))
        if case.spans:
            spans = np.zeros((len(case.lengths), 3, 2), np.int32)
            for row, (past, count) in zip(spans, case.lengths):
                ends = np.sort(self.rng.integers(max(past - 3, 0), max(past + count, 0) + 4, 4))
                row[0], row[2] = ends[2:], ends[:2]
            self.inputs["bidirectional_spans"] = spans
        if case.packed:
            parts = [self.inputs.pop(name) for name in ("query", "key", "value")]
            self.inputs["query"] = np.concatenate(parts, axis=-1)

    def add_rotary(self, lead, rows):
        case, pairs = self.case, self.case.rotary // 2
        self.set(
            do_rotary=1, rotary_interleaved=int(case.interleaved), rotary_offset=case.rotary_offset
        )
        if case.mrope:
            sections = [pairs - pairs // 3 - pairs // 4, pairs // 3, pairs // 4]
            self.set(mrope_sections=sections, mrope_interleaved=int(case.mrope == "interleaved"))
        if case.mrope or case.position_ids:
            rows = POSITION_ROWS
            self.inputs["position_ids"] = self.rng.integers(0, rows, (3,) * bool(case.mrope) + lead)
        angles = self.rng.random((max(rows, 1), pairs), np.float32) * 4
        tables = np.cos(angles * np.pi / 2), np.sin(angles * np.pi / 2)
        if case.is_exact:  # quarter turns
            tables = [np.rint(f(np.floor(angles) * np.pi / 2)) for f in (np.cos, np.sin)]
        self.inputs["cos_cache"], self.inputs["sin_cache"] = (t.astype(self.dtype) for t in tables)

    def random_cache(self, side, *lead):
        """Codes, and group parameters if any, for rows (*lead, kv heads). Sets the format up."""
        case = self.case
        channels = case.dim if side == "k" and not case.rope_cache else case.value_dim
        if case.cache in SCALED_CACHES or case.float8:
            per_channel = side in case.per_channel
            shape = (1,) * (case.layout == "dense") + (self.kv_heads, 1, channels)
            shape = shape if per_channel else (1,)
            # Small enough for a few values to saturate.
            scale = {"int8": 2**-5, "int4": 2**-1}.get(case.cache, 2**-7)
            exponent = self.rng.uniform(-1, 0.5, shape)
            scale *= 2 ** (np.rint(exponent) if case.is_exact else exponent)
            self.inputs[f"{side}_scale"] = scale.astype(np.float32)
            self.attributes[f"{side}_quant_type"] = "PER_CHANNEL" if per_channel else "PER_TENSOR"
        storage = cache_format(case, side, self.inputs)
        if isinstance(storage, Grouped):
            self.attributes[f"{side}_quant_type"] = "PER_GROUP"
            self.attributes[f"{side}_cache_dtype"] = storage.name
            self.attributes[f"{side}_group_size"] = storage.group_size
        return storage.encode(self.normal(*lead, self.kv_heads, channels))

    def hidden_from_all(self, b, positions):
        """Which cached positions lie behind the window of sequence b's first query."""
        window = self.case.window
        return (positions <= self.case.pasts[b] - window) & (window > 0)


class _Dense(_Builder):
    def node(self):
        case = self.case
        batch, width = len(case.lengths), int(case.counts.max(initial=1)) + case.padding
        rows, total = self.sizes(width)
        self.add_activations(batch, width)
        self.inputs |= {"seqlens_k": case.totals - 1, "total_sequence_length": ints(total)}
        if case.query_seqlens:
            self.inputs["query_seqlens"] = case.counts
        for name in ("query", "key", "value"):
            self.poison(self.inputs[name], np.arange(width) >= case.counts[:, None])

        shown = np.ones((batch, total), bool)
        if case.key_mask:
            shown = np.arange(total) >= self.rng.integers(0, case.totals * 2 // 3 + 1)[:, None]
            if case.key_mask == "holes":
                shown &= self.rng.random(shown.shape) < 0.8
            self.inputs["key_mask"] = shown
        if case.key_mask and not case.cache and not case.cross:
            new = np.minimum(case.pasts[:, None] + np.arange(width), total - 1)
            for name in ("key", "value"):
                self.poison(self.inputs[name], ~np.take_along_axis(shown, new, axis=1))
        self.add_caches(rows, total, shown)

        if case.shared_kv:
            self.inputs |= {name: self.inputs[name][:, :0] for name in ("key", "value")}
        if case.cross:
            self.make_read_only()
        if case.bias:
            self.add_bias(batch, width, total)
        if case.qk_output:
            self.outputs["output_qk"] = (batch, self.heads, width, total), self.dtype
        self.set(
            qk_output=case.qk_output,
            sliding_window_cache=int(case.window_rows > 0),
            kv_cache_bit_width=case.cache and (4 if case.cache == "int4" else 8),
        )
        self.add_shared_features((batch, width), (case.pasts + case.counts).max(initial=total))
        in_place = case.buffers == "in_place"
        return Node("GroupQueryAttention", self.inputs, self.attributes, self.outputs, in_place)

    def make_read_only(self):
        self.inputs["query_starts"] = self.case.pasts
        for name in ("key", "value"):
            del self.inputs[name], self.outputs[f"present_{name}"]
            if self.case.cross == "inputs":
                past = self.inputs.pop(f"past_{name}").swapaxes(1, 2)
                self.inputs[name] = past.reshape(*past.shape[:2], -1).copy()

    def sizes(self, width):
        """The rows of the past, and the input total_sequence_length."""
        case, past = self.case, int(self.case.pasts.max(initial=0))
        if case.cross:
            return self.longest + 3 * (not case.tight), self.longest
        grows = case.buffers in ("growing", "no_past", "none")
        rows = past if grows else past + width + 3
        total = past + width if grows or case.tight else rows
        if not case.query_seqlens and past == 0 and not case.at_capacity:
            total = width  # a first prompt
        return case.window_rows or rows, total

    def add_caches(self, rows, total, shown):
        case = self.case
        for side, name in zip("kv", ("key", "value")):
            (past,) = self.random_cache(side, len(case.lengths), rows)
            for b, length in enumerate(case.totals if case.shared_kv or case.cross else case.pasts):
                held = rows_held(length, rows, case.window)
                positions = np.arange(length - held, length)
                unseen = np.ones(rows, bool)
                unseen[:held] = self.hidden_from_all(b, positions) | ~shown[b, positions]
                self.poison(past[b], unseen)
            past = np.ascontiguousarray(past.swapaxes(1, 2))
            if case.buffers not in ("no_past", "none"):
                self.inputs[f"past_{name}"] = past
            if case.buffers not in ("no_present", "none"):
                shape = (*past.shape[:2], case.window_rows or max(rows, total), past.shape[3])
                self.outputs[f"present_{name}"] = shape, past.dtype

    def add_bias(self, batch, width, total):
        sizes = zip("bnsk", (batch, self.heads, width, total))
        bias = self.normal(*(size if axis in self.case.bias else 1 for axis, size in sizes))
        bias[self.rng.random(bias.shape) < 0.1] = -np.inf
        self.inputs["attention_bias"] = bias


class _Paged(_Builder):
    def node(self):
        case, tokens = self.case, int(self.case.counts.sum())
        self.add_activations(tokens, new_kv=not case.read_only)
        self.inputs["cumulative_sequence_length"] = offsets(case.counts)
        self.inputs["past_seqlens"] = case.pasts
        if case.read_only:
            self.inputs["kv_seqlens"] = case.totals
        if case.tight:
            self.inputs["attention_metadata"] = ints([case.counts.max(initial=0), self.longest])
        if case.latent:
            self.set(kv_cache_layout="LATENT", v_head_size=case.value_dim)
            self.set(scale=case.scale or float(np.float32(case.dim**-0.5)))
        if case.cache == "int4":
            self.set(k_cache_dtype="int4", v_cache_dtype=not case.latent and "int4")
        if case.float8:
            self.use_float8()
        self.set(fp8_compute=int(case.fp8_compute))
        self.add_caches(self.add_table())
        self.add_shared_features((tokens,), int((case.pasts + case.counts).max(initial=0)))
        in_place = case.buffers == "in_place"
        return Node("PagedAttention", self.inputs, self.attributes, self.outputs, in_place)

    def use_float8(self):
        codes = FLOAT8[self.case.float8]
        self.inputs["query"] = saturate(self.inputs["query"].astype(np.float32) / 0.03, codes)
        self.inputs |= {"q_scale": np.float32([0.03]), "out_scale": np.float32([0.005])}
        self.outputs["output"] = self.outputs["output"][0], codes

    def add_table(self):
        """Deal out shuffled blocks. Return which cached rows a query may see, as (blocks, rows)."""
        case, size = self.case, self.case.block
        needed = -(-case.totals // size)
        spare, *owned = np.split(self.rng.permutation(needed.sum() + 2), offsets(needed)[:-1] + 2)
        live = np.zeros((needed.sum() + 2, size), bool)
        width = max(needed.max(initial=0) + 1, case.table_keys // size)
        table = np.full((len(needed), width), -1, np.int32)
        longest = {}
        for b in sorted(range(len(case.prefixes)), key=lambda b: -case.prefixes[b][1]):
            label, keys = case.prefixes[b]
            owned[b][: keys // size] = longest.setdefault(label, owned[b])[: keys // size]
        table[::2] = spare[0]  # past their end, tables hold -1 or a stale block
        slots = []
        for b, (blocks, (past, count)) in enumerate(zip(owned, case.lengths)):
            if case.shared_blocks:
                blocks[:1] = spare[1]
            table[b, : len(blocks)] = blocks
            positions = np.arange(case.totals[b])
            row = blocks[positions // size] * size + positions % size
            slots.append(row[past : past + count])
            seen = ~self.hidden_from_all(b, positions)
            if not case.read_only and case.slot_mapping != "odd":
                seen &= positions < past
            if case.unmapped:
                lost = np.flatnonzero(self.rng.random(len(blocks)) < 0.25)
                table[b, lost] = self.rng.choice([*UNMAPPED, len(live)], len(lost))
                seen &= ~np.isin(positions // size, lost)
            live.reshape(-1)[row[seen]] = True
        self.inputs["block_table"] = table
        if case.slot_mapping:
            mapping = ints(np.concatenate([[], *slots]))
            if case.slot_mapping == "odd":
                odd = self.rng.permutation(len(mapping))[: len(mapping) // 3 + 1]
                mapping[odd] = self.rng.choice([*UNMAPPED, live.size], len(odd))
                mapping[odd[:1]] = spare[1] * size
            self.inputs["slot_mapping"] = mapping
        return live

    def add_caches(self, live):
        case, caches = self.case, {}
        for side, name in zip("k" if case.latent else "kv", ("key_cache", "value_cache")):
            caches |= zip((name, f"{side}_group_params"), self.random_cache(side, *live.shape))
        if case.rope_cache:
            caches["rope_cache"] = self.normal(*live.shape, 1, case.dim - case.value_dim)
        for name, cache in caches.items():
            self.poison(cache, ~live)
            self.inputs[name] = cache
            if not case.read_only:
                self.outputs[f"{name}_out"] = cache.shape, cache.dtype


class _Ragged(_Builder):
    def node(self):
        case = self.case
        self.add_activations(int(case.counts.sum()), new_kv=False)
        ends = offsets(case.totals)
        for name, size in (("key", case.dim), ("value", case.value_dim)):
            rows = self.inputs[name] = self.normal(ends[-1], self.kv_heads * size)
            for b, total in enumerate(case.totals):
                self.poison(rows[ends[b] : ends[b + 1]], self.hidden_from_all(b, np.arange(total)))
        self.inputs["cumulative_query_length"] = offsets(case.counts)
        self.inputs["cumulative_key_length"] = ends
        if case.keys:
            self.inputs["query_starts"] = case.pasts
        return Node("RaggedAttention", self.inputs, self.attributes, self.outputs)


def gradient_node(forward, output_grad, results):
    """The PagedAttentionGrad of a read-only PagedAttention node that gave `results`."""
    inputs = forward.with_inputs(attention_metadata=None).inputs
    inputs |= {"output_grad": output_grad, "output": results["output"], "lse": results["lse"]}
    outputs = {
        f"{name}_grad": (inputs[name].shape, inputs[name].dtype)
        for name in ("query", "key_cache", "value_cache")
    }
    return Node("PagedAttentionGrad", inputs, forward.attributes, outputs)


def merge_node(a, b):
    """The MergeAttention of two results."""
    inputs = {f"{name}_{side}": x for side, part in zip("ab", (a, b)) for name, x in part.items()}
    return Node("MergeAttention", inputs, {}, {name: (x.shape, x.dtype) for name, x in a.items()})
