#include "ort/inference.h"

#include <atomic>
#include <chrono>

namespace ortops::ort {

// ORT would store a nameless dimension as the size -1, and it shares buffers between tensors whose
// symbols agree. The clock keeps these apart from those of a model that another process saved.
Dimension fresh_dimension() {
  static std::atomic<int64_t> next = std::chrono::system_clock::now().time_since_epoch().count();
  Dimension dimension;
  dimension.symbol = "ortops_" + std::to_string(next++);
  return dimension;
}

Dimension operator/(const Dimension& whole, int64_t parts) {
  return whole.is_known() && parts > 0 && whole.size % parts == 0 ? whole.size / parts : kAny;
}

Dimension operator*(const Dimension& size, int64_t factor) {
  int64_t product;
  const bool fits = !__builtin_mul_overflow(size.size, factor, &product);
  return size.is_known() && factor > 0 && fits ? product : kAny;
}

const OrtTensorTypeAndShapeInfo* Inference::info(size_t index) const {
  size_t count = 0;
  OrtTensorTypeAndShapeInfo* found = nullptr;
  check(ShapeInferContext_GetInputCount(context_, &count));
  if (index < count) check(ShapeInferContext_GetInputTypeShape(context_, index, &found));
  return found;
}

size_t Inference::rank(size_t index) const {
  size_t count = 0;
  if (const auto* found = info(index)) check(GetDimensionsCount(found, &count));
  return count;
}

Declared Inference::input(size_t index, size_t expected_rank) const {
  Declared declared{kNoType, std::vector<Dimension>(expected_rank)};
  const auto* found = info(index);
  if (found) check(GetTensorElementType(found, &declared.type));
  if (!found || rank(index) != expected_rank) return declared;
  std::vector<int64_t> sizes(expected_rank);
  std::vector<const char*> symbols(expected_rank);
  check(GetDimensions(found, sizes.data(), expected_rank));
  check(GetSymbolicDimensions(found, symbols.data(), expected_rank));
  for (size_t axis = 0; axis < expected_rank; ++axis) {
    declared.shape[axis].size = sizes[axis];
    if (symbols[axis]) declared.shape[axis].symbol = symbols[axis];
  }
  return declared;
}

int64_t Inference::integer(const char* name, int64_t fallback) const {
  const OrtOpAttr* attribute = nullptr;
  int64_t value = 0;
  size_t size = 0;
  const bool found = succeeded(ShapeInferContext_GetAttribute(context_, name, &attribute)) &&
                     succeeded(ReadOpAttr(attribute, ORT_OP_ATTR_INT, &value, sizeof value, &size));
  return found ? value : fallback;
}

bool Inference::text_is(const char* name, std::string_view expected, bool fallback) const {
  const OrtOpAttr* attribute = nullptr;
  if (!succeeded(ShapeInferContext_GetAttribute(context_, name, &attribute))) return fallback;
  char value[32] = {};
  size_t size = 0;
  return succeeded(ReadOpAttr(attribute, ORT_OP_ATTR_STRING, value, sizeof value - 1, &size)) &&
         expected == value;
}

void Inference::set_output(size_t index, const Declared& output) const {
  if (!output) return;
  std::vector<Dimension> shape = output.shape;
  std::vector<int64_t> sizes;
  std::vector<const char*> symbols;
  for (Dimension& dimension : shape) {
    if (!dimension.is_known() && dimension.symbol.empty()) dimension = fresh_dimension();
    sizes.push_back(dimension.size);
    symbols.push_back(dimension.symbol.c_str());
  }
  OrtTensorTypeAndShapeInfo* created = nullptr;
  check(CreateTensorTypeAndShapeInfo(&created));
  const OwnedTypeAndShape owned(created);
  check(SetTensorElementType(created, output.type));
  check(SetDimensions(created, sizes.data(), sizes.size()));
  check(SetSymbolicDimensions(created, symbols.data(), symbols.size()));
  // There is no call that counts the outputs: ORT refuses an index beyond them.
  succeeded(ShapeInferContext_SetOutputTypeShape(context_, index, created));
}

}  // namespace ortops::ort
