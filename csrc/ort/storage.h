// How a cache stores K or V: from the quantization attributes, the cache's type and its scales.
#pragma once

#include <optional>

#include "ort/node.h"
#include "ort/tensor.h"

namespace ortops::ort {

// The attributes of one side, K or V.
struct Storage {
  // `side` is "k" or "v". Only a paged cache can name its codes and be quantized by groups.
  Storage(const Node& node, const std::string& side, bool is_paged);

  bool is_quantized() const { return scaling != Scaling::kNone; }

  // The format of the codes in `cache`, after checking its type.
  Format format_in(const Tensor& cache, Type activations) const;

  // A view of rows of `width` channels, without its data, strides and group parameters.
  Cache view(Format format, int heads, int width, const Tensor& scale) const;

  std::string type_name;   // of the attribute: k_quant_type
  std::string codes_name;  // k_cache_dtype
  Scaling scaling;
  std::optional<Format> codes;
  int group_size = 0;
};

// The last axis of a tensor of `type` that holds the rows of `cache`.
inline int64_t row_elements(const Cache& cache, Type type) {
  return bytes_of(cache.format, cache.width) / size_of(type);
}

// Points a view at (slots, Nkv, row): a paged cache, or ragged K or V.
inline void place_by_token(Cache& cache, void* data) {
  cache.data = static_cast<uint8_t*>(data);
  cache.head_stride = bytes_of(cache.format, cache.width);
  cache.slot_stride = cache.heads * cache.head_stride;
}

// An unquantized view of such a tensor.
inline Cache plain_cache(const Tensor& tensor, int heads, int width) {
  Cache cache;
  cache.format = format_of(tensor.type);
  cache.heads = heads;
  cache.width = width;
  place_by_token(cache, tensor.data);
  return cache;
}

}  // namespace ortops::ort
