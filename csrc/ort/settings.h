// The attributes that the operators share, and the part of a problem that follows from them alone.
#pragma once

#include "ort/node.h"
#include "ort/tensor.h"

namespace ortops::ort {

// Heads, mask and softmax: of every operator that attends.
struct AttentionSettings {
  // The operators disagree on the name of the causal flag.
  AttentionSettings(const Node& node, const char* causal_name);

  // A problem with everything that needs no tensor.
  Problem start(Type activations) const;
  // Checks and sets the head sizes, which came from the named inputs, and with them the scale.
  void set_sizes(Problem& p, int64_t head_size, const Tensor& key_source, int64_t value_size,
                 const Tensor& value_source) const;

  int heads;
  int kv_heads;
  float scale;  // 0: from the head size
  float softcap;
  float output_scale;
  bool batch_invariant;
  Mask mask;
};

// What happens to Q and new K before they meet: of the two operators that append to a cache.
struct PrologueSettings {
  PrologueSettings(const Node& node, const char* offset_name);

  void lower_norms(Problem& p, Type type, const Tensor& query_weight,
                   const Tensor& key_weight) const;
  // `tokens` is the shape of the query without its last axis.
  void lower_rotary(Problem& p, Type type, const Tensor& cos, const Tensor& sin,
                    const Tensor& position_ids, const Shape& tokens) const;

  bool gated;
  bool do_rotary;
  Rotary rotary;
  Norm query_norm;
  Norm key_norm;
};

void lower_sinks(Problem& p, Type type, const Tensor& head_sink);
void lower_spans(Problem& p, const Tensor& bidirectional_spans);

}  // namespace ortops::ort
