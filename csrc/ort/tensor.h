// A node's input as the operators see it, and the checks on its type and shape.
#pragma once

#include <initializer_list>
#include <string>

#include "attention/problem.h"
#include "ort/errors.h"

namespace ortops::ort {

using Type = ONNXTensorElementDataType;
constexpr Type kNoType = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
constexpr Type kFloat32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr Type kFloat16 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
constexpr Type kBFloat16 = ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16;
constexpr Type kFloat8E4M3 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN;
constexpr Type kFloat8E5M2 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2;
constexpr Type kInt8 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8;
constexpr Type kUInt8 = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
constexpr Type kInt32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
constexpr Type kInt64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
constexpr Type kBool = ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;

constexpr bool is_activation(Type type) {
  return type == kFloat32 || type == kFloat16 || type == kBFloat16;
}

// Of a float, int8 or uint8 type. A uint8 tensor with no other word on its codes holds int4.
Format format_of(Type type);
int size_of(Type type);
std::string to_text(Type type);

using OwnedTypeAndShape =
    std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(ReleaseTensorTypeAndShapeInfo)>;

// In an expected shape: a dimension of any size.
constexpr int64_t kAny = -1;

struct Shape {
  static constexpr int kMaxRank = 8;
  int rank = 0;
  int64_t sizes[kMaxRank] = {};

  Shape() = default;
  Shape(std::initializer_list<int64_t> list) {
    for (const int64_t size : list) sizes[rank++] = size;
  }

  int64_t operator[](int axis) const { return sizes[axis]; }
  int64_t last() const { return sizes[rank - 1]; }
  Shape with_last(int64_t size) const;
  int64_t count() const;
  bool matches(const Shape& expected) const;
};

std::string to_text(const Shape& shape);

struct Tensor {
  const char* name = "";
  Type type = kNoType;  // of an absent input
  Shape shape;
  void* data = nullptr;  // may be null if there are no elements

  explicit operator bool() const { return type != kNoType; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  size_t bytes() const { return shape.count() * size_of(type); }

  // Each throws unless the tensor is present and as described. `meaning` names the dimensions.
  const Tensor& expect_type(std::initializer_list<Type> accepted) const;
  const Tensor& expect_shape(const Shape& expected, const char* meaning) const;
  const Tensor& expect(Type expected_type, const Shape& expected, const char* meaning) const {
    return expect_type({expected_type}).expect_shape(expected, meaning);
  }
  const Tensor& expect_activations() const { return expect_type({kFloat32, kFloat16, kBFloat16}); }

  // Throws if the tensor is present. `when` completes "must be absent ...".
  void expect_absent(const char* when) const;

  // A dimension that counts tokens, rows or sequences.
  int extent(int axis) const;
};

// Throws unless both are present or both absent.
void expect_pair(const Tensor& first, const Tensor& second);

// A count of `what` that has to fit the kernels' 32-bit indices.
int narrow_count(int64_t count, int limit, const char* what);

}  // namespace ortops::ort
