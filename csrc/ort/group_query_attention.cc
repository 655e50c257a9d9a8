// GroupQueryAttention: a padded batch, with one contiguous cache per row.
#include <algorithm>
#include <climits>

#include "ort/activations.h"
#include "ort/operator.h"
#include "ort/storage.h"

namespace ortops::ort {
namespace {

enum In {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kSeqlensK,
  kTotal,
  kCos,
  kSin,
  kPositionIds,
  kBias,
  kHeadSink,
  kKScale,
  kVScale,
  kQNorm,
  kKNorm,
  kQuerySeqlens,
  kKeyMask,
  kSpans,
  kQueryStarts
};
enum Out { kOutput, kPresentKey, kPresentValue, kOutputQk, kLse };
enum Scores { kNoScores, kScores, kProbabilities };

// Of a quantized cache that has no past to show it.
Type default_codes(int64_t bit_width) { return bit_width == 4 ? kUInt8 : kInt8; }

// Where a step finds its keys and values.
enum class Source {
  kAppended,  // in the cache, after the new ones have joined it
  kPast,      // in the past alone
  kInputs,    // in `key` and `value`, where they lie
};

// The sizes of one step, in rows.
struct Step {
  int batch;         // B
  int queries;       // S
  int total;         // the input total_sequence_length
  int past_rows;     // C
  int present_rows;  // max(C, total), or C of a window-sized cache
  int working_rows;  // of the buffer that the kernels see
  Source source;
};

// The buffers of K or of V.
struct Side {
  Tensor past;  // has its type and shape even when there is none
  Out present_index;
  Cache& cache;
  void* present = nullptr;
};

class GroupQueryAttention final : public Kernel {
 public:
  explicit GroupQueryAttention(const Node& node)
      : settings_(node, "causal"),
        prologue_(node, nullptr),
        key_storage_(node, "k", false),
        value_storage_(node, "v", false),
        bit_width_(node.integer("kv_cache_bit_width", 0, 0)),
        scores_(node.integer("qk_output", kNoScores, kNoScores, kProbabilities)),
        windowed_(node.flag("sliding_window_cache", false)),
        smooth_(node.integer("smooth_softmax", -1, INT64_MIN) == 1) {
    require(bit_width_ == 0 || bit_width_ == 4 || bit_width_ == 8,
            "attribute 'kv_cache_bit_width' is ", bit_width_, "; expected 8, 4 or 0");
    require(!windowed_ || settings_.mask.left < kMaxPosition,
            "attribute 'sliding_window_cache' is 1, which needs a positive 'local_window_size'");
    require((scores_ != kNoScores) == node.has_output(kOutputQk), "attribute 'qk_output' is ",
            scores_, "; the node must have the output 'output_qk' exactly when that is 1 or 2");
  }

  void compute(Run& run) const override {
    const Tensor query = run.input(kQuery);
    query.expect_activations().expect_shape({kAny, kAny, kAny}, "(batch, tokens, width)");
    Problem p = settings_.start(query.type);
    Side sides[] = {{run.input(kPastKey), kPresentKey, p.key},
                    {run.input(kPastValue), kPresentValue, p.value}};
    const bool has_past = bool(sides[0].past);
    expect_pair(sides[0].past, sides[1].past);
    const Format key_format = read_format(sides[0].past, key_storage_, query.type);
    const Format value_format = read_format(sides[1].past, value_storage_, query.type);

    const Source source = lower_activations(p, run, query, sides[1].past, has_past, value_format);
    const Step step = read_step(run, query, has_past, sides[0].past, source);
    p.key = key_storage_.view(key_format, p.kv_heads, p.head_size, run.input(kKScale));
    p.value = value_storage_.view(value_format, p.kv_heads, p.value_size, run.input(kVScale));
    for (Side& side : sides) {
      const Shape shape = {step.batch, p.kv_heads, step.past_rows,
                           row_elements(side.cache, side.past.type)};
      if (!has_past) side.past.shape = shape;
      side.past.expect_shape(shape, "(batch, kv_num_heads, rows, head size as stored)");
    }
    lower_lengths(p, run, step);
    lower_prologue(p, run, query.type, step);
    lower_masks(p, run, query.type, step);
    run.backend().check(p);

    lower_outputs(p, run, query, step);
    if (source == Source::kInputs) {
      read_in_place(p.new_key, p.key);
      read_in_place(p.new_value, p.value);
    } else {
      for (Side& side : sides) claim_present(p, run, side, step);
      for (Side& side : sides) open_cache(p, run, side, step);
    }
    if (source != Source::kAppended) p.new_key = p.new_value = {};
    if (p.lengths.tokens > 0) run.backend().attend(p, run);
    if (!windowed_) return;
    for (const Side& side : sides) {
      move(p, run, side.cache,
           {side.cache.data, side.present, step.working_rows, step.present_rows, 0, true});
    }
  }

 private:
  // Gives an absent past the type that its present will have.
  Format read_format(Tensor& past, const Storage& storage, Type activations) const {
    if (past) {
      past.expect_shape({kAny, kAny, kAny, kAny}, "(batch, kv_num_heads, rows, head size)");
    } else {
      past.type = storage.is_quantized() ? default_codes(bit_width_) : activations;
    }
    const Format format = storage.format_in(past, activations);
    require(!storage.is_quantized() || bit_width_ == 0 || bit_width_ == bits_of(format), "input '",
            past.name, "' has type ", past.type, ", but attribute 'kv_cache_bit_width' is ",
            bit_width_, "; expected uint8 for 4 bits, and int8 or a float8 for 8");
    return format;
  }

  Source lower_activations(Problem& p, Run& run, const Tensor& query, const Tensor& past_value,
                           bool has_past, Format value_format) const {
    const Tensor key = run.input(kKey), value = run.input(kValue);
    const bool gated = prologue_.gated;
    expect_pair(key, value);
    if (run.input(kQueryStarts)) return lower_read_only(p, run, query, has_past, value_format);
    if (key) {
      const bool shared_kv = query.shape[1] > 0 && key.shape.matches({kAny, 0, kAny});
      lower_separate(p, settings_, gated, query, key, value,
                     {query.shape[0], shared_kv ? 0 : query.shape[1]});
      if (shared_kv) return Source::kPast;
    } else {
      const int64_t even = even_packed_size(settings_, gated, query.shape.last());
      lower_packed(p, settings_, gated, query,
                   has_past ? value_size_in(past_value, value_format, even) : 0);
    }
    const bool changes_kv = prologue_.do_rotary || run.input(kKNorm) || is_quantized();
    return has_past || has_present(run) || changes_kv ? Source::kAppended : Source::kInputs;
  }

  Source lower_read_only(Problem& p, Run& run, const Tensor& query, bool has_past,
                         Format value_format) const {
    constexpr const char* kWhen = "when 'query_starts' makes the node read-only";
    const Tensor key = run.input(kKey), past_value = run.input(kPastValue);
    require(!has_present(run), "the node must have no present outputs ", kWhen);
    require(bool(key) != has_past, "expected either 'key' and 'value' or a past ", kWhen);
    run.input(kKNorm).expect_absent(kWhen);
    if (has_past) {
      const int64_t size = query_head_size(settings_, prologue_.gated, query);
      settings_.set_sizes(p, size, query, value_size_in(past_value, value_format, size),
                          past_value);
      lower_query(p, query, prologue_.gated);
      return Source::kPast;
    }
    require(!is_quantized(), "attributes 'k_quant_type' and 'v_quant_type' need a past ", kWhen);
    key.expect_shape({query.shape[0], kAny, kAny}, "(batch, keys, kv_num_heads * head size)");
    lower_separate(p, settings_, prologue_.gated, query, key, run.input(kValue),
                   {query.shape[0], key.shape[1]});
    return Source::kInputs;
  }

  bool is_quantized() const { return key_storage_.is_quantized() || value_storage_.is_quantized(); }

  static bool has_present(const Run& run) {
    return run.has_output(kPresentKey) || run.has_output(kPresentValue);
  }

  // A node that appends to no past may leave its lengths out, and then attends to every key.
  static int read_total(const Run& run, bool has_past, Source source) {
    const Tensor length = run.input(kTotal), key = run.input(kKey);
    expect_pair(run.input(kSeqlensK), length);
    if (length) {
      length.expect_type({kInt32});
      if (length.shape.rank != 0) length.expect_shape({1}, "a scalar, or one element");
      return *length.as<int32_t>();
    }
    require(!has_past || source == Source::kPast,
            "inputs 'seqlens_k' and 'total_sequence_length' are missing; a node that appends to a "
            "past needs them");
    require(!run.input(kQuerySeqlens) || run.input(kQueryStarts),
            "input 'seqlens_k' is missing; 'query_seqlens' needs it");
    return has_past ? run.input(kPastKey).extent(2) : (key ? key : run.input(kQuery)).extent(1);
  }

  Step read_step(Run& run, const Tensor& query, bool has_past, const Tensor& past_key,
                 Source source) const {
    const int batch = query.extent(0), queries = query.extent(1);
    const int total = read_total(run, has_past, source);
    const int rows = has_past ? past_key.extent(2) : 0;
    const bool read_only = bool(run.input(kQueryStarts));
    const int least = batch > 0 && queries > 0 && !read_only;
    require(least <= total && total <= kMaxPosition, "input 'total_sequence_length' is ", total,
            "; expected ", least, " to ", kMaxPosition);

    if (windowed_) {
      require(source != Source::kPast,
              "input 'key' has no tokens; a sliding_window_cache needs new K and V");
      require(
          rows >= settings_.mask.left, "input 'past_key' has ", rows,
          " rows; a sliding_window_cache needs at least local_window_size = ", settings_.mask.left);
      return {batch, queries, total, rows, rows, rows + queries, source};
    }
    if (read_only && source == Source::kInputs) {
      const int keys = run.input(kKey).extent(1);
      require(total <= keys, "input 'total_sequence_length' is ", total, "; expected at most the ",
              keys, " tokens of 'key'");
      return {batch, queries, total, 0, keys, keys, source};
    }
    if (source == Source::kPast) {
      require(total <= rows, "input 'total_sequence_length' is ", total,
              "; with no new 'key' (shared KV), expected at most the ", rows,
              " rows of 'past_key'");
    }
    require(total <= rows || total == rows + queries || run.input(kQuerySeqlens),
            "input 'total_sequence_length' is ", total, "; expected at most the ", rows,
            " rows of 'past_key' (a preallocated cache), or those plus the new tokens, ",
            rows + queries, " (a growing one)");
    const int present_rows =
        source == Source::kInputs ? std::min(queries, total) : std::max(rows, total);
    const int working_rows = source == Source::kInputs ? queries : present_rows;
    return {batch, queries, total, rows, present_rows, working_rows, source};
  }

  void lower_lengths(Problem& p, Run& run, const Step& step) const {
    Lengths& lengths = p.lengths;
    const Tensor last_key = run.input(kSeqlensK), queries = run.input(kQuerySeqlens);
    if (last_key) {
      last_key.expect_type({kInt32});
      if (!last_key.shape.matches({step.batch, 1})) last_key.expect_shape({step.batch}, "(batch)");
    }
    if (queries) lengths.queries = queries.expect(kInt32, {step.batch}, "(batch)").as<int32_t>();
    lengths.layout = Layout::kDense;
    lengths.batch = step.batch;
    lengths.tokens = narrow_count(int64_t{step.batch} * step.queries, kMaxPosition, "query tokens");
    lengths.padded_queries = step.queries;
    lengths.last_key = last_key.as<int32_t>();
    lengths.window_rows = windowed_ ? step.past_rows : 0;
    // Not `total` where the buffer is longer: a CUDA graph replays with the total of its capture.
    lengths.total_limit = windowed_ ? step.total : step.present_rows;
    if (const Tensor starts = run.input(kQueryStarts)) {
      lengths.past_stride = !starts.shape.matches({1});
      lengths.past =
          starts.expect(kInt32, {lengths.past_stride ? step.batch : 1}, "(batch), or one element")
              .as<int32_t>();
    } else {
      lengths.past_limit = step.past_rows;
      // A first prompt sees only itself, however large its cache is.
      if (!queries && step.total == step.queries) lengths.total_limit = step.total;
    }

    const char* what = "cache rows (batch * kv_num_heads * rows)";
    const int64_t heads = step.source == Source::kInputs ? 1 : p.kv_heads;
    p.paging.slots_per_sequence = narrow_count(heads * step.working_rows, INT_MAX, what);
    p.paging.slots = narrow_count(int64_t{step.batch} * p.paging.slots_per_sequence, INT_MAX, what);
    p.max_queries = step.queries;
  }

  void lower_prologue(Problem& p, Run& run, Type type, const Step& step) const {
    const Tensor cos = run.input(kCos), position_ids = run.input(kPositionIds);
    prologue_.lower_norms(p, type, run.input(kQNorm), run.input(kKNorm));
    prologue_.lower_rotary(p, type, cos, run.input(kSin), position_ids, {step.batch, step.queries});
    require(!prologue_.do_rotary || position_ids || p.lengths.past || p.rotary.rows >= step.total,
            "input 'cos_cache' has shape ", cos.shape,
            "; expected at least total_sequence_length = ", step.total, " rows");
  }

  void lower_masks(Problem& p, Run& run, Type type, const Step& step) const {
    lower_sinks(p, type, run.input(kHeadSink));
    p.zero_sink = smooth_;
    lower_spans(p, run.input(kSpans));
    int& limit = p.lengths.total_limit;
    if (const Tensor mask = run.input(kKeyMask)) {
      const int64_t keys = p.lengths.last_key ? kAny : step.total;
      p.mask.keys = mask.expect(kBool, {step.batch, keys}, "(batch, keys)").as<uint8_t>();
      p.mask.key_stride = mask.shape[1];
      limit = std::min(limit, mask.extent(1));
    }
    if (const Tensor bias = run.input(kBias)) {
      Shape expected = {step.batch, p.heads, step.queries, step.total};
      for (int axis = 0; axis < 3; ++axis) {
        if (bias.shape[axis] == 1) expected.sizes[axis] = 1;
      }
      bias.expect(type, expected,
                  "(batch or 1, num_heads or 1, tokens or 1, total_sequence_length)");
      p.bias = score_tensor(bias.data, expected);
    }
    if (p.bias.data || scores_ != kNoScores) limit = std::min(limit, step.total);
    p.max_keys = std::min(limit, step.working_rows);
  }

  static ScoreTensor score_tensor(void* data, const Shape& shape) {
    if (shape.count() == 0) return {};
    const auto stride = [&](int axis, int64_t elements) { return shape[axis] == 1 ? 0 : elements; };
    return {data, stride(0, shape[1] * shape[2] * shape[3]), stride(1, shape[2] * shape[3]),
            stride(2, shape[3]), static_cast<int>(shape[3])};
  }

  void lower_outputs(Problem& p, Run& run, const Tensor& query, const Step& step) const {
    claim_results(p, run, query, kOutput, kLse);
    if (scores_ == kNoScores) return;
    const Shape shape = {step.batch, p.heads, step.queries, step.total};
    p.scores = score_tensor(run.output(kOutputQk, query.type, shape), shape);
    p.scores_are_probabilities = scores_ == kProbabilities;
  }

  static Shape cache_shape(const Problem& p, const Side& side, int rows) {
    return {p.lengths.batch, p.kv_heads, rows, side.past.shape.last()};
  }

  static void claim_present(const Problem& p, Run& run, Side& side, const Step& step) {
    side.present =
        run.output(side.present_index, side.past.type, cache_shape(p, side, step.present_rows));
    require(side.present != side.past.data || side.past.bytes() == 0 ||
                step.present_rows == step.past_rows,
            "output '", run.output_name(side.present_index), "' is bound to the buffer of '",
            side.past.name, "', which has ", step.past_rows, " rows; it needs ", step.present_rows);
  }

  static void read_in_place(const Tokens& tokens, Cache& cache) {
    cache.data = static_cast<uint8_t*>(tokens.data);
    cache.slot_stride = bytes_of(cache.format, tokens.token_stride);
    cache.head_stride = bytes_of(cache.format, tokens.head_stride);
  }

  // Picks the buffer that the kernels work on, and brings the past there.
  void open_cache(const Problem& p, Run& run, Side& side, const Step& step) const {
    Cache& cache = side.cache;
    cache.slot_stride = bytes_of(cache.format, cache.width);
    cache.head_stride = cache.slot_stride * step.working_rows;
    void* working = side.present;
    if (!working && step.source == Source::kPast) working = side.past.data;
    if (!working || windowed_) working = run.scratch(p.paging.slots * cache.slot_stride);
    cache.data = static_cast<uint8_t*>(working);
    if (working != side.past.data || step.past_rows == 0) {
      move(p, run, cache, {side.past.data, working, step.past_rows, step.working_rows});
    }
  }

  static void move(const Problem& p, Run& run, const Cache& cache, CacheMove move) {
    move.row_bytes = static_cast<int>(cache.slot_stride);
    if (move.target && p.paging.slots > 0) run.backend().move_cache(p, move, run);
  }

  AttentionSettings settings_;
  PrologueSettings prologue_;
  Storage key_storage_;
  Storage value_storage_;
  int64_t bit_width_;
  int64_t scores_;
  bool windowed_;
  bool smooth_;
};

void infer(const Inference& graph) {
  const Declared query = graph.input(kQuery, 3), value = graph.input(kValue, 3);
  const Declared pasts[] = {graph.input(kPastKey, 4), graph.input(kPastValue, 4)};
  // Passing a wrong type on would end in ORT's complaint about an output, not ours about the input.
  const Type type = is_activation(query.type) || !value ? query.type : value.type;
  const Dimension batch = query.shape[0], tokens = query.shape[1];
  const int64_t heads = graph.integer("num_heads", kAny);
  const int64_t kv_heads = graph.integer("kv_num_heads", kAny);

  const Dimension head_size =
      infer_head_size(graph, query.shape[2], !value && !graph.input(kQueryStarts, 1));
  const Dimension sizes[] = {head_size, infer_value_size(graph, value, pasts[1], head_size)};
  graph.set_output(kOutput, {type, {batch, tokens, sizes[1] * heads}});

  // Only the run knows whether the present is as long as the past.
  const Dimension rows = fresh_dimension();
  const char* quant_types[] = {"k_quant_type", "v_quant_type"};
  for (int side = 0; side < 2; ++side) {
    Declared present = pasts[side];
    if (graph.text_is(quant_types[side], "NONE", true)) {
      present.type = type;
    } else if (!present) {
      present.type = default_codes(graph.integer("kv_cache_bit_width", 0));
    }
    if (!pasts[side]) present.shape[3] = sizes[side] / (present.type == kUInt8 ? 2 : 1);
    graph.set_output(kPresentKey + side, {present.type, {batch, kv_heads, rows, present.shape[3]}});
  }
  graph.set_output(kOutputQk, {type, {batch, heads, tokens, kAny}});
  graph.set_output(kLse, {kFloat32, {batch, tokens, heads}});
}

}  // namespace

const Operator kGroupQueryAttention = {
    "GroupQueryAttention",
    {{"query", Input::kRequired},
     {"key"},
     {"value"},
     {"past_key"},
     {"past_value"},
     {"seqlens_k"},
     {"total_sequence_length", Input::kOnHost},
     {"cos_cache"},
     {"sin_cache"},
     {"position_ids"},
     {"attention_bias"},
     {"head_sink"},
     {"k_scale"},
     {"v_scale"},
     {"q_norm_weight"},
     {"k_norm_weight"},
     {"query_seqlens"},
     {"key_mask"},
     {"bidirectional_spans"},
     {"query_starts"}},
    {"output", "present_key", "present_value", "output_qk", "lse"},
    create<GroupQueryAttention>,
    infer,
    kQuerySeqlens + 1,
    kOutputQk + 1,
};

}  // namespace ortops::ort
