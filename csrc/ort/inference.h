// Type and shape inference, when a graph is loaded. It reports no errors: the kernel does, with the
// real shapes at hand.
#pragma once

#include <string>
#include <vector>

#include "ort/tensor.h"

namespace ortops::ort {

struct Dimension {
  int64_t size = kAny;
  std::string symbol;

  Dimension() = default;
  Dimension(int64_t known) : size(known) {}

  bool is_known() const { return size >= 0; }
};

// This one is itself, and equal to no other.
Dimension fresh_dimension();

// `whole / parts` and `size * factor`; unknown unless that is a sensible size.
Dimension operator/(const Dimension& whole, int64_t parts);
Dimension operator*(const Dimension& size, int64_t factor);

struct Declared {
  Type type = kNoType;  // of an absent input
  std::vector<Dimension> shape;

  explicit operator bool() const { return type != kNoType; }
};

class Inference {
 public:
  explicit Inference(const OrtShapeInferContext* context) : context_(context) {}

  // With exactly `rank` dimensions, all unknown if the graph declares another number.
  Declared input(size_t index, size_t rank) const;
  // ORT shows an input of unknown rank as a scalar, so 0 may mean either.
  size_t rank(size_t index) const;

  int64_t integer(const char* name, int64_t fallback) const;
  bool text_is(const char* name, std::string_view expected, bool fallback) const;

  // Does nothing if the node does not have this output.
  void set_output(size_t index, const Declared& output) const;

 private:
  const OrtTensorTypeAndShapeInfo* info(size_t index) const;

  const OrtShapeInferContext* context_;
};

}  // namespace ortops::ort
