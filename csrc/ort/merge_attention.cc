// MergeAttention: the attention over two disjoint sets of keys, from the result of each.
#include <algorithm>

#include "ort/activations.h"
#include "ort/operator.h"

namespace ortops::ort {
namespace {

enum In { kOutputA, kLseA, kOutputB, kLseB };
enum Out { kOutput, kLse };

class MergeAttention final : public Kernel {
 public:
  explicit MergeAttention(const Node&) {}

  void compute(Run& run) const override {
    const Tensor output = run.input(kOutputA), lse = run.input(kLseA);
    output.expect_activations();
    require(output.shape.rank >= 2, "input 'output_a' has shape ", output.shape,
            "; expected (tokens, heads * head size) or (batch, tokens, heads * head size)");
    lse.expect(kFloat32, output.shape.with_last(kAny), "(the tokens of 'output_a', heads)");
    require(lse.shape.last() > 0, "input 'lse_a' has shape ", lse.shape,
            "; expected at least one head");
    const int64_t width = head_size_of(output, lse.shape.last(), "the heads of 'lse_a'");
    require(width > 0, "input 'output_a' has shape ", output.shape,
            "; expected a head size of at least 1");

    MergeProblem p;
    p.format = format_of(output.type);
    p.rows = lse.shape.count();
    p.width = narrow_count(width, kMaxPosition, "channels in a head");
    p.outputs[0] = output.data;
    p.lses[0] = lse.as<float>();
    p.outputs[1] =
        run.input(kOutputB).expect(output.type, output.shape, "the shape of 'output_a'").data;
    p.lses[1] = run.input(kLseB).expect(kFloat32, lse.shape, "the shape of 'lse_a'").as<float>();
    p.output = run.output_or_scratch(kOutput, output.type, output.shape);
    p.lse = static_cast<float*>(run.output_or_scratch(kLse, kFloat32, lse.shape));
    if (p.rows > 0) run.backend().merge(p, run);
  }
};

void infer(const Inference& graph) {
  size_t rank = 0;
  for (const In index : {kOutputA, kLseA, kOutputB, kLseB})
    rank = std::max(rank, graph.rank(index));
  // Any rank that is stated would be a guess, so the output's type is left to ORT: it takes that of
  // the last input whose type is open, which is why that of lse_b is not.
  if (rank == 0) return;
  graph.set_output(kOutput, graph.input(kOutputA, rank));
  graph.set_output(kLse, graph.input(kLseA, rank));
}

}  // namespace

const Operator kMergeAttention = {
    "MergeAttention",
    {{"output_a", Input::kRequired},
     {"lse_a", Input::kRequired},
     {"output_b", Input::kRequired},
     {"lse_b", Input::kRequired, kFloat32}},
    {"output", "lse"},
    create<MergeAttention>,
    infer,
};

}  // namespace ortops::ort
