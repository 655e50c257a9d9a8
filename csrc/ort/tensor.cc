#include "ort/tensor.h"

#include <algorithm>
#include <iterator>

namespace ortops::ort {

Format format_of(Type type) {
  switch (type) {
    case kFloat16:
      return Format::kFloat16;
    case kBFloat16:
      return Format::kBFloat16;
    case kFloat8E4M3:
      return Format::kFloat8E4M3;
    case kFloat8E5M2:
      return Format::kFloat8E5M2;
    case kInt8:
      return Format::kInt8;
    case kUInt8:
      return Format::kInt4;
    default:
      return Format::kFloat32;
  }
}

int size_of(Type type) {
  if (type == kInt64) return 8;
  if (type == kFloat32 || type == kInt32) return 4;
  return type == kFloat16 || type == kBFloat16 ? 2 : 1;
}

std::string to_text(Type type) {
  static constexpr const char* kNames[] = {
      "undefined",      "float32",    "uint8",          "int8",       "uint16",   "int16",
      "int32",          "int64",      "string",         "bool",       "float16",  "float64",
      "uint32",         "uint64",     "complex64",      "complex128", "bfloat16", "float8e4m3fn",
      "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4",      "int4"};
  const size_t index = type;
  return index < std::size(kNames) ? kNames[index] : "ONNX type " + std::to_string(index);
}

Shape Shape::with_last(int64_t size) const {
  Shape changed = *this;
  changed.sizes[rank - 1] = size;
  return changed;
}

int64_t Shape::count() const {
  // The other dimensions of an empty tensor can be anything.
  if (std::count(sizes, sizes + rank, 0)) return 0;
  int64_t product = 1;
  for (int axis = 0; axis < rank; ++axis) {
    require(!__builtin_mul_overflow(product, sizes[axis], &product), "a tensor of shape ", *this,
            " is too large");
  }
  return product;
}

bool Shape::matches(const Shape& expected) const {
  return std::equal(sizes, sizes + rank, expected.sizes, expected.sizes + expected.rank,
                    [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; });
}

std::string to_text(const Shape& shape) {
  std::string text = "(";
  for (int axis = 0; axis < shape.rank; ++axis) {
    if (axis > 0) text += ", ";
    text += shape[axis] == kAny ? "*" : std::to_string(shape[axis]);
  }
  return text + ")";
}

const Tensor& Tensor::expect_type(std::initializer_list<Type> accepted) const {
  if (std::count(accepted.begin(), accepted.end(), type)) return *this;
  std::string names;
  for (const Type& option : accepted) {
    if (!names.empty()) names += &option + 1 == accepted.end() ? " or " : ", ";
    names += to_text(option);
  }
  if (!*this) refuse("input '", name, "' is missing; expected a tensor of ", names);
  refuse("input '", name, "' has type ", type, "; expected ", names);
}

const Tensor& Tensor::expect_shape(const Shape& expected, const char* meaning) const {
  require(bool(*this), "input '", name, "' is missing; expected ", meaning, " = ", expected);
  require(shape.matches(expected), "input '", name, "' has shape ", shape, "; expected ", meaning,
          " = ", expected);
  return *this;
}

void Tensor::expect_absent(const char* when) const {
  require(!*this, "input '", name, "' must be absent ", when);
}

int Tensor::extent(int axis) const {
  require(shape[axis] <= kMaxPosition, "input '", name, "' has shape ", shape, "; axis ", axis,
          " may be at most ", kMaxPosition);
  return static_cast<int>(shape[axis]);
}

void expect_pair(const Tensor& first, const Tensor& second) {
  require(bool(first) == bool(second), "input '", first ? first.name : second.name,
          "' is given without '", first ? second.name : first.name, "'; expected both or neither");
}

int narrow_count(int64_t count, int limit, const char* what) {
  require(count <= limit, "there are ", count, " ", what, "; at most ", limit, " are supported");
  return static_cast<int>(count);
}

}  // namespace ortops::ort
