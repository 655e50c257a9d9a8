// PagedAttentionGrad: the backward pass of a read-only, unquantized PagedAttention.
#include "ort/activations.h"
#include "ort/operator.h"
#include "ort/packed_tokens.h"
#include "ort/storage.h"

namespace ortops::ort {
namespace {

enum In {
  kOutputGrad,
  kQuery,
  kKeyCache,
  kValueCache,
  kOffsets,
  kPastSeqlens,
  kBlockTable,
  kKvSeqlens,
  kForwardOutput,
  kForwardLse
};
enum Out { kQueryGrad, kKeyGrad, kValueGrad };

class PagedAttentionGrad final : public Kernel {
 public:
  explicit PagedAttentionGrad(const Node& node) : settings_(node, "is_causal") {}

  void compute(Run& run) const override {
    const Tensor query = run.input(kQuery);
    const Tensor keys = run.input(kKeyCache), values = run.input(kValueCache);
    const Type type = query.expect_activations().type;
    query.expect_shape({kAny, kAny}, "(tokens, num_heads * head size)");

    GradProblem grad;
    Problem& p = grad.forward = settings_.start(type);
    lower_query_offsets(p, Layout::kPaged, query, run.input(kOffsets));
    p.lengths.past = per_sequence(p, run.input(kPastSeqlens));
    p.lengths.keys = per_sequence(p, run.input(kKvSeqlens));
    lower_paging(p, keys.expect_type({type}), run.input(kBlockTable));
    expect_paged(p, values.expect_type({type}), kAny);
    settings_.set_sizes(p, query_head_size(settings_, false, query), query, values.shape[3],
                        values);
    expect_paged(p, keys, p.head_size);
    lower_query(p, query, false);
    p.key = plain_cache(keys, p.kv_heads, p.head_size);
    p.value = plain_cache(values, p.kv_heads, p.value_size);

    const Shape output = query.shape.with_last(p.heads * p.value_size);
    const char* meaning = "(tokens, num_heads * value head size)";
    grad.output_grad = run.input(kOutputGrad).expect(type, output, meaning).data;
    p.output = run.input(kForwardOutput).expect(type, output, meaning).data;
    const Tensor lse = run.input(kForwardLse);
    p.lse = lse.expect(kFloat32, output.with_last(p.heads), "(tokens, num_heads)").as<float>();
    run.backend().check(p);

    grad.query_grad = run.output_or_scratch(kQueryGrad, type, query.shape);
    grad.key_grad = run.output_or_scratch(kKeyGrad, type, keys.shape);
    grad.value_grad = run.output_or_scratch(kValueGrad, type, values.shape);
    run.backend().backward(grad, run);
  }

 private:
  AttentionSettings settings_;
};

void infer(const Inference& graph) {
  graph.set_output(kQueryGrad, graph.input(kQuery, 2));
  graph.set_output(kKeyGrad, graph.input(kKeyCache, 4));
  graph.set_output(kValueGrad, graph.input(kValueCache, 4));
}

}  // namespace

const Operator kPagedAttentionGrad = {
    "PagedAttentionGrad",
    {{"output_grad", Input::kRequired},
     {"query", Input::kRequired},
     {"key_cache", Input::kRequired},
     {"value_cache", Input::kRequired},
     {"cumulative_sequence_length", Input::kRequired},
     {"past_seqlens", Input::kRequired},
     {"block_table", Input::kRequired},
     {"kv_seqlens", Input::kRequired},
     {"output", Input::kRequired},
     {"lse", Input::kRequired}},
    {"query_grad", "key_cache_grad", "value_cache_grad"},
    create<PagedAttentionGrad>,
    infer,
};

}  // namespace ortops::ort
