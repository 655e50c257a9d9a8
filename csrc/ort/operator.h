// What an operator's file provides to the registration.
#pragma once

#include <memory>
#include <vector>

#include "ort/inference.h"
#include "ort/node.h"
#include "ort/run.h"

namespace ortops::ort {

// A node's attributes, read once. Threads share it.
class Kernel {
 public:
  virtual ~Kernel() = default;
  // Reads and checks the inputs, lowers them to a problem, and hands that to the back end.
  virtual void compute(Run& run) const = 0;
};

struct Operator {
  const char* name;
  std::vector<Input> inputs;
  std::vector<const char*> outputs;
  std::unique_ptr<Kernel> (*create)(const Node&);
  void (*infer)(const Inference&);
  // How many of the inputs and outputs ORT's operator of this name has, if there is one.
  size_t stock_inputs = 0;
  size_t stock_outputs = 0;
};

template <class Derived>
std::unique_ptr<Kernel> create(const Node& node) {
  return std::make_unique<Derived>(node);
}

extern const Operator kGroupQueryAttention;
extern const Operator kPagedAttention;
extern const Operator kRaggedAttention;
extern const Operator kMergeAttention;
extern const Operator kPagedAttentionGrad;
extern const Operator kSampleTokens;

inline constexpr const Operator* kOperators[] = {&kGroupQueryAttention, &kPagedAttention,
                                                 &kRaggedAttention,     &kMergeAttention,
                                                 &kPagedAttentionGrad,  &kSampleTokens};

}  // namespace ortops::ort
