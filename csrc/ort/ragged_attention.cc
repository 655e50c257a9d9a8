// RaggedAttention: packed queries over packed keys and values, with no cache.
#include "ort/activations.h"
#include "ort/operator.h"
#include "ort/packed_tokens.h"
#include "ort/storage.h"

namespace ortops::ort {
namespace {

enum In { kQuery, kKey, kValue, kQueryOffsets, kKeyOffsets, kQueryStarts };
enum Out { kOutput, kLse };

class RaggedAttention final : public Kernel {
 public:
  explicit RaggedAttention(const Node& node) : settings_(node, "is_causal") {}

  void compute(Run& run) const override {
    const Tensor query = run.input(kQuery), key = run.input(kKey), value = run.input(kValue);
    query.expect_activations().expect_shape({kAny, kAny}, "(tokens, num_heads * head size)");
    key.expect_shape({kAny, kAny}, "(keys, kv_num_heads * head size)");
    Problem p = settings_.start(query.type);
    lower_separate(p, settings_, false, query, key, value, {key.shape[0]});
    // K and V are read where they are, as a cache that is already full.
    p.new_key = p.new_value = {};
    p.key = plain_cache(key, p.kv_heads, p.head_size);
    p.value = plain_cache(value, p.kv_heads, p.value_size);
    p.paging.slots = p.lengths.total_limit = p.max_keys = key.extent(0);

    lower_query_offsets(p, Layout::kRagged, query, run.input(kQueryOffsets));
    const Tensor key_offsets = run.input(kKeyOffsets);
    p.lengths.key_offsets =
        key_offsets.expect(kInt32, {p.lengths.batch + 1}, "(batch + 1)").as<int32_t>();
    p.lengths.past = per_sequence(p, run.input(kQueryStarts));
    run.backend().check(p);

    claim_results(p, run, query, kOutput, kLse);
    if (p.lengths.tokens > 0) run.backend().attend(p, run);
  }

 private:
  AttentionSettings settings_;
};

void infer(const Inference& graph) {
  const Declared query = graph.input(kQuery, 2);
  const int64_t heads = graph.integer("num_heads", kAny);
  const Dimension value_size = graph.input(kValue, 2).shape[1] / graph.integer("kv_num_heads", 0);
  graph.set_output(kOutput, {query.type, {query.shape[0], value_size * heads}});
  graph.set_output(kLse, {kFloat32, {query.shape[0], heads}});
}

}  // namespace

const Operator kRaggedAttention = {
    "RaggedAttention",
    {{"query", Input::kRequired},
     {"key", Input::kRequired},
     {"value", Input::kRequired},
     {"cumulative_query_length", Input::kRequired},
     {"cumulative_key_length", Input::kRequired},
     {"query_starts"}},
    {"output", "lse"},
    create<RaggedAttention>,
    infer,
};

}  // namespace ortops::ort
