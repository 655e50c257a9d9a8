#include "ort/storage.h"

#include <algorithm>

namespace ortops::ort {

Storage::Storage(const Node& node, const std::string& side, bool is_paged)
    : type_name(side + "_quant_type"), codes_name(side + "_cache_dtype") {
  scaling = node.choice<Scaling>(type_name.c_str(), {{"NONE", Scaling::kNone},
                                                     {"PER_TENSOR", Scaling::kPerTensor},
                                                     {"PER_CHANNEL", Scaling::kPerChannel},
                                                     {"PER_GROUP", Scaling::kPerGroup}});
  if (!is_paged) {
    require(scaling != Scaling::kPerGroup, "attribute '", type_name,
            "' is 'PER_GROUP', which only PagedAttention has; expected 'NONE', 'PER_TENSOR' or "
            "'PER_CHANNEL'");
  } else if (scaling == Scaling::kPerGroup) {
    require(!node.text(codes_name.c_str(), "").empty(), "attribute '", codes_name,
            "' is missing; PER_GROUP needs the format of the codes, such as 'uint4'");
    codes = node.choice<Format>(codes_name.c_str(), {{"uint2", Format::kUInt2},
                                                     {"uint3", Format::kUInt3},
                                                     {"uint4", Format::kUInt4},
                                                     {"uint5", Format::kUInt5},
                                                     {"uint6", Format::kUInt6},
                                                     {"uint8", Format::kUInt8},
                                                     {"float4e2m1", Format::kFloat4E2M1},
                                                     {"float8e4m3fn", Format::kFloat8E4M3},
                                                     {"float8e5m2", Format::kFloat8E5M2}});
    const int64_t size = node.integer((side + "_group_size").c_str(), std::nullopt, 1);
    group_size = static_cast<int>(std::min<int64_t>(size, kMaxPosition));
  } else {
    codes = node.choice<std::optional<Format>>(codes_name.c_str(),
                                               {{"", std::nullopt},
                                                {"float32", Format::kFloat32},
                                                {"float16", Format::kFloat16},
                                                {"bfloat16", Format::kBFloat16},
                                                {"int8", Format::kInt8},
                                                {"int4", Format::kInt4},
                                                {"float8e4m3fn", Format::kFloat8E4M3},
                                                {"float8e5m2", Format::kFloat8E5M2}});
  }
}

Format Storage::format_in(const Tensor& cache, Type activations) const {
  if (scaling == Scaling::kPerGroup) {
    cache.expect_type({kUInt8});
    return *codes;
  }
  if (is_quantized()) {
    require(cache.type != activations, "input '", cache.name, "' has type ", cache.type,
            "; expected int8, uint8 or a float8, since attribute '", type_name, "' is set");
    cache.expect_type({kInt8, kUInt8, kFloat8E4M3, kFloat8E5M2});
  } else {
    require(!cache || cache.type == activations, "input '", cache.name, "' has type ", cache.type,
            "; expected ", activations, ", since attribute '", type_name, "' is 'NONE'");
    cache.expect_type({activations});
  }
  require(!codes || *codes == format_of(cache.type), "attribute '", codes_name,
          "' does not match input '", cache.name, "', which has type ", cache.type,
          "; expected that type, 'int4' for uint8, or nothing");
  return format_of(cache.type);
}

Cache Storage::view(Format format, int heads, int width, const Tensor& scale) const {
  Cache cache;
  cache.format = format;
  cache.scaling = scaling;
  cache.heads = heads;
  cache.width = width;
  if (scaling == Scaling::kPerTensor || scaling == Scaling::kPerChannel) {
    const bool per_tensor = scaling == Scaling::kPerTensor;
    const int count = per_tensor ? 1 : heads * width;
    scale.expect_type({kFloat32});
    require(scale.shape.count() == count, "input '", scale.name, "' has shape ", scale.shape,
            "; expected ", count,
            per_tensor ? " element for PER_TENSOR"
                       : " elements (kv_num_heads * head size) for PER_CHANNEL");
    cache.scale = scale.as<float>();
    return cache;
  }
  require(!scale, "input '", scale.name, "' must be absent unless attribute '", type_name,
          "' is 'PER_TENSOR' or 'PER_CHANNEL'");
  if (scaling == Scaling::kPerGroup) {
    cache.group_size = Divisor(std::min(group_size, width));
    cache.groups = ceil_div<int>(width, cache.group_size);
  }
  return cache;
}

}  // namespace ortops::ort
