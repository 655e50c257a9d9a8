// PagedAttention: packed tokens, and a cache in blocks that a table maps.
#include <algorithm>

#include "ort/activations.h"
#include "ort/operator.h"
#include "ort/packed_tokens.h"
#include "ort/storage.h"

namespace ortops::ort {
namespace {

enum In {
  kQuery,
  kKey,
  kValue,
  kKeyCache,
  kValueCache,
  kOffsets,
  kPastSeqlens,
  kBlockTable,
  kCos,
  kSin,
  kSlotMapping,
  kHeadSink,
  kQNorm,
  kKNorm,
  kKScale,
  kVScale,
  kMetadata,
  kPositionIds,
  kSpans,
  kKvSeqlens,
  kKParams,
  kVParams,
  kQScale,
  kOutScale,
  kRopeCache
};
enum Out { kOutput, kKeyCacheOut, kValueCacheOut, kLse, kKParamsOut, kVParamsOut, kRopeCacheOut };

// The inputs that a step updates, each with the output that shows the result.
enum State { kKeys, kValues, kKeyParams, kValueParams, kKeyTail, kStateCount };
constexpr std::pair<In, Out> kStates[kStateCount] = {{kKeyCache, kKeyCacheOut},
                                                     {kValueCache, kValueCacheOut},
                                                     {kKParams, kKParamsOut},
                                                     {kVParams, kVParamsOut},
                                                     {kRopeCache, kRopeCacheOut}};
using States = Tensor[kStateCount];

bool is_float8(Type type) { return type == kFloat8E4M3 || type == kFloat8E5M2; }

class PagedAttention final : public Kernel {
 public:
  explicit PagedAttention(const Node& node)
      : settings_(node, "is_causal"),
        prologue_(node, "rotary_offset"),
        key_storage_(node, "k", true),
        value_storage_(node, "v", true),
        latent_(node.choice<bool>("kv_cache_layout", {{"SEPARATE", false}, {"LATENT", true}})),
        fp8_compute_(node.flag("fp8_compute", false)),
        value_size_(node.integer("v_head_size", 0, 0, kMaxPosition)) {
    if (!latent_) return;
    require(settings_.kv_heads == 1, "attribute 'kv_num_heads' is ", settings_.kv_heads,
            "; the LATENT layout needs 1");
    require(!value_storage_.is_quantized() && !value_storage_.codes,
            "attributes 'v_quant_type' and 'v_cache_dtype' must be unset in the LATENT layout, "
            "where V is a part of K");
  }

  void compute(Run& run) const override {
    const Tensor query = run.input(kQuery), kv_seqlens = run.input(kKvSeqlens);
    query.expect_type({kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2});
    query.expect_shape({kAny, kAny}, "(tokens, width)");
    States states;
    for (int i = 0; i < kStateCount; ++i) states[i] = run.input(kStates[i].first);
    const Type type = is_float8(query.type) ? type_beside_float8(run, states) : query.type;

    Problem p = settings_.start(type);
    p.latent = latent_;
    p.fp8_compute = fp8_compute_;
    lower_code_scales(p, run, query, bool(kv_seqlens));
    lower_query_offsets(p, Layout::kPaged, query, run.input(kOffsets));
    p.lengths.past = per_sequence(p, run.input(kPastSeqlens));
    p.lengths.keys = per_sequence(p, kv_seqlens);
    lower_paging(p, states[kKeys], run.input(kBlockTable));
    if (const Tensor slots = run.input(kSlotMapping)) {
      p.paging.slot_mapping = slots.expect(kInt32, {query.shape[0]}, "(tokens)").as<int32_t>();
    }
    tighten_bounds(p, run.input(kMetadata));

    lower_activations(p, run, query, type, states[kValues], bool(kv_seqlens));
    lower_caches(p, run, type, states);
    prologue_.lower_norms(p, type, run.input(kQNorm), run.input(kKNorm));
    prologue_.lower_rotary(p, type, run.input(kCos), run.input(kSin), run.input(kPositionIds),
                           {query.shape[0]});
    lower_sinks(p, type, run.input(kHeadSink));
    lower_spans(p, run.input(kSpans));
    run.backend().check(p);

    claim_results(p, run, query, kOutput, kLse);
    open_states(run, states);
    place_caches(p, states);
    if (p.lengths.tokens > 0) run.backend().attend(p, run);
  }

 private:
  // The type of the unquantized tensors of a node whose query does not show it.
  Type type_beside_float8(const Run& run, const States& states) const {
    for (const In index : {kCos, kHeadSink, kQNorm, kKNorm, kRopeCache}) {
      if (const Tensor tensor = run.input(index)) return tensor.expect_activations().type;
    }
    for (const State state : {kKeys, kValues}) {
      if (states[state] && size_of(states[state].type) > 1)
        return states[state].expect_activations().type;
    }
    return kBFloat16;
  }

  static void lower_code_scales(Problem& p, const Run& run, const Tensor& query, bool read_only) {
    const auto read = [&](In index) -> const float* {
      const Tensor scale = run.input(index);
      if (!is_float8(query.type)) scale.expect_absent("unless 'query' is a float8");
      if (!scale) return nullptr;
      if (scale.shape.rank != 0) scale.expect_shape({1}, "a scalar, or one element");
      return scale.expect_type({kFloat32}).as<float>();
    };
    require(read_only || !is_float8(query.type), "input 'query' has type ", query.type,
            "; expected float32, float16 or bfloat16 unless 'kv_seqlens' makes the node read-only");
    p.query_format = p.output_format = format_of(query.type);
    p.query_code_scale = read(kQScale);
    p.output_code_scale = read(kOutScale);
  }

  static void tighten_bounds(Problem& p, const Tensor& metadata) {
    if (!metadata) return;
    metadata.expect_type({kInt32});
    if (!metadata.shape.matches({2})) metadata.expect_shape({3}, "2 entries, or 3");
    const int32_t* bounds = metadata.as<int32_t>();
    const int queries = bounds[0], keys = bounds[1], least = metadata.shape[0] == 3 ? bounds[2] : 0;
    require(queries >= 0 && keys >= 0 && least >= 0 && (keys == 0 || least <= keys),
            "input 'attention_metadata' holds ", queries, ", ", keys, ", ", least,
            "; expected upper bounds on new and on total tokens, then a lower bound on the "
            "longest total that is within the upper one, each 0 if unknown");
    if (queries > 0) p.max_queries = std::min(p.max_queries, queries);
    if (keys > 0) p.max_keys = std::min(p.max_keys, keys);
  }

  void lower_activations(Problem& p, const Run& run, const Tensor& query, Type type,
                         const Tensor& value_cache, bool read_only) const {
    const Tensor key = run.input(kKey), value = run.input(kValue);
    const bool gated = prologue_.gated;
    const auto cached_value_size = [&](int64_t likely) {
      const Format format = value_storage_.format_in(value_cache, type);
      expect_paged(p, value_cache, kAny);
      return value_size_in(value_cache, format, value_size_ ? value_size_ : likely);
    };
    if (read_only) {
      for (const Tensor& unused : {key, value, run.input(kSlotMapping)}) {
        unused.expect_absent("when 'kv_seqlens' makes the node read-only");
      }
    }
    if (latent_) {
      value.expect_absent("in the LATENT layout");
      const int64_t size = query_head_size(settings_, gated, query);
      require(value_size_ <= size, "attribute 'v_head_size' is ", value_size_,
              "; expected at most the head size of 'query', ", size);
      settings_.set_sizes(p, size, query, value_size_ ? value_size_ : size, query);
      require(p.value_size == size || settings_.scale != 0.f,
              "attribute 'scale' is missing; the LATENT layout needs it when 'v_head_size' differs "
              "from the head size");
      lower_query(p, query, gated);
      if (read_only) return;
      key.expect(type, {query.shape[0], size}, "(tokens, head size)");
      p.new_key = tokens_of(key, p.head_size);
    } else if (read_only) {
      const int64_t size = query_head_size(settings_, gated, query);
      settings_.set_sizes(p, size, query, cached_value_size(size), value_cache);
      lower_query(p, query, gated);
    } else if (key || value) {
      expect_pair(key, value);
      lower_separate(p, settings_, gated, query, key, value, {query.shape[0]});
    } else {
      const int64_t even = even_packed_size(settings_, gated, query.shape.last());
      lower_packed(p, settings_, gated, query, cached_value_size(even));
    }
    require(value_size_ == 0 || value_size_ == p.value_size, "attribute 'v_head_size' is ",
            value_size_, "; expected 0 or the width of the values, ", p.value_size);
  }

  static Cache read_cache(const Problem& p, const Storage& storage, Type type, int width,
                          const Tensor& codes, const Tensor& scale, const Tensor& params) {
    Cache cache = storage.view(storage.format_in(codes, type), p.kv_heads, width, scale);
    expect_paged(p, codes, row_elements(cache, codes.type));
    if (cache.scaling == Scaling::kPerGroup) {
      params.expect_type({kFloat16, kFloat32});
      params.expect_shape({p.paging.blocks, p.paging.block_size, p.kv_heads, cache.groups, 2},
                          "(blocks, block size, kv_num_heads, groups, 2)");
      cache.has_half_params = params.type == kFloat16;
    } else {
      require(!params, "input '", params.name, "' must be absent unless attribute '",
              storage.type_name, "' is 'PER_GROUP'");
    }
    return cache;
  }

  void lower_caches(Problem& p, const Run& run, Type type, const States& states) const {
    const Tensor& tail = states[kKeyTail];
    const Tensor value_scale = run.input(kVScale);
    if (!latent_) tail.expect_absent("outside the LATENT layout");
    if (tail) {
      require(p.value_size < p.head_size,
              "input 'rope_cache' must be absent when 'v_head_size' "
              "leaves no channels for it");
      expect_paged(p, tail.expect_type({type}), p.head_size - p.value_size);
    }
    p.key = read_cache(p, key_storage_, type, tail ? p.value_size : p.head_size, states[kKeys],
                       run.input(kKScale), states[kKeyParams]);
    if (!latent_) {
      p.value = read_cache(p, value_storage_, type, p.value_size, states[kValues], value_scale,
                           states[kValueParams]);
      return;
    }
    for (const Tensor& unused : {states[kValues], states[kValueParams], value_scale}) {
      unused.expect_absent("in the LATENT layout");
    }
  }

  // A state is updated in its output if it has one, else where it is.
  static void open_states(Run& run, States& states) {
    void* targets[kStateCount];
    for (int i = 0; i < kStateCount; ++i) {
      const Out out = kStates[i].second;
      require(states[i] || !run.has_output(out), "the node has the output '", run.output_name(out),
              "' without the input '", states[i].name, "'");
      targets[i] = run.output(out, states[i].type, states[i].shape);
    }
    for (int i = 0; i < kStateCount; ++i) {
      if (!targets[i] || targets[i] == states[i].data || states[i].bytes() == 0) continue;
      run.backend().copy(targets[i], states[i].data, states[i].bytes(), run);
      states[i].data = targets[i];
    }
  }

  static void place_caches(Problem& p, const States& states) {
    place_by_token(p.key, states[kKeys].data);
    p.key.group_params = states[kKeyParams].data;
    if (states[kKeyTail]) p.key_tail = plain_cache(states[kKeyTail], 1, p.head_size - p.value_size);
    if (p.latent) {
      p.value = p.key;
      p.value.width = p.value_size;
    } else {
      place_by_token(p.value, states[kValues].data);
      p.value.group_params = states[kValueParams].data;
    }
  }

  AttentionSettings settings_;
  PrologueSettings prologue_;
  Storage key_storage_;
  Storage value_storage_;
  bool latent_;
  bool fp8_compute_;
  int64_t value_size_;  // 0: from the tensors
};

void infer(const Inference& graph) {
  const Declared query = graph.input(kQuery, 2);
  const bool packed = !graph.input(kKey, 2) && !graph.input(kKvSeqlens, 1);
  const int64_t heads = graph.integer("num_heads", kAny);
  Dimension value_size = graph.integer("v_head_size", 0);
  if (value_size.size == 0) {
    value_size = infer_value_size(graph, graph.input(kValue, 2), graph.input(kValueCache, 4),
                                  infer_head_size(graph, query.shape[1], packed));
  }
  graph.set_output(kOutput, {query.type, {query.shape[0], value_size * heads}});
  graph.set_output(kLse, {kFloat32, {query.shape[0], heads}});
  for (const auto& [in, out] : kStates) {
    graph.set_output(out, graph.input(in, in == kKParams || in == kVParams ? 5 : 4));
  }
}

}  // namespace

const Operator kPagedAttention = {
    "PagedAttention",
    {{"query", Input::kRequired},
     {"key"},
     {"value"},
     {"key_cache", Input::kRequired},
     {"value_cache"},
     {"cumulative_sequence_length", Input::kRequired},
     {"past_seqlens", Input::kRequired},
     {"block_table", Input::kRequired},
     {"cos_cache"},
     {"sin_cache"},
     {"slot_mapping"},
     {"head_sink"},
     {"q_norm_weight"},
     {"k_norm_weight"},
     {"k_scale"},
     {"v_scale"},
     {"attention_metadata", Input::kOnHost},
     {"position_ids"},
     {"bidirectional_spans"},
     {"kv_seqlens"},
     {"k_group_params"},
     {"v_group_params"},
     {"q_scale"},
     {"out_scale"},
     {"rope_cache"}},
    {"output", "key_cache_out", "value_cache_out", "lse", "k_group_params_out",
     "v_group_params_out", "rope_cache_out"},
    create<PagedAttention>,
    infer,
    kMetadata + 1,
    kValueCacheOut + 1,
};

}  // namespace ortops::ort
