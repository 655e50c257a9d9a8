// SampleTokens: the next token of each sequence, by that sequence's own settings.
#include "ort/operator.h"

namespace ortops::ort {
namespace {

enum In { kLogits, kTemperature, kTopP, kTopK, kSeed, kPosition };
enum Out { kTokens, kLogprobs };

class SampleTokens final : public Kernel {
 public:
  explicit SampleTokens(const Node&) {}

  void compute(Run& run) const override {
    const Tensor logits = run.input(kLogits);
    logits.expect_activations().expect_shape({kAny, kAny}, "(rows, vocabulary)");
    require(logits.shape[1] > 0, "input 'logits' has shape ", logits.shape,
            "; expected a vocabulary of at least 1");
    const Shape rows = {logits.shape[0]};
    const auto setting = [&](In index, Type type) {
      return run.input(index).expect(type, rows, "(the rows of 'logits')");
    };

    SampleProblem p;
    p.format = format_of(logits.type);
    p.rows = logits.extent(0);
    p.vocabulary = logits.extent(1);
    p.logits = logits.data;
    p.temperature = setting(kTemperature, kFloat32).as<float>();
    p.top_p = setting(kTopP, kFloat32).as<float>();
    p.top_k = setting(kTopK, kInt32).as<int32_t>();
    p.seed = setting(kSeed, kInt64).as<int64_t>();
    p.position = setting(kPosition, kInt32).as<int32_t>();
    p.tokens = static_cast<int32_t*>(run.output_or_scratch(kTokens, kInt32, rows));
    p.logprobs = static_cast<float*>(run.output_or_scratch(kLogprobs, kFloat32, rows));
    if (p.rows > 0) run.backend().sample(p, run);
  }
};

void infer(const Inference& graph) {
  const Dimension rows = graph.input(kLogits, 2).shape[0];
  graph.set_output(kTokens, {kInt32, {rows}});
  graph.set_output(kLogprobs, {kFloat32, {rows}});
}

}  // namespace

const Operator kSampleTokens = {
    "SampleTokens",
    {{"logits", Input::kRequired},
     {"temperature", Input::kRequired},
     {"top_p", Input::kRequired},
     {"top_k", Input::kRequired},
     {"seed", Input::kRequired},
     {"position", Input::kRequired}},
    {"tokens", "logprobs"},
    create<SampleTokens>,
    infer,
};

}  // namespace ortops::ort
