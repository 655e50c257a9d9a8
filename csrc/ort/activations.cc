#include "ort/activations.h"

#include <algorithm>

namespace ortops::ort {

int64_t head_size_of(const Tensor& tensor, int64_t heads, const char* meaning) {
  require(tensor.shape.last() % heads == 0, "input '", tensor.name, "' has shape ", tensor.shape,
          "; expected its last axis to be a multiple of ", meaning, " = ", heads);
  return tensor.shape.last() / heads;
}

Tokens tokens_of(const Tensor& tensor, int head_size) {
  return {tensor.data, tensor.shape.last(), head_size};
}

namespace {

Tokens shifted(Tokens tokens, Type type, int64_t elements) {
  if (tokens.data) tokens.data = static_cast<char*>(tokens.data) + elements * size_of(type);
  return tokens;
}

}  // namespace

void lower_query(Problem& p, const Tensor& query, bool gated) {
  p.query = tokens_of(query, gated ? 2 * p.head_size : p.head_size);
  require(!gated || p.value_size == p.head_size,
          "attribute 'gated_query' is 1, which needs values as wide as the query's heads, ",
          p.head_size, "; they are ", p.value_size, " wide");
  if (gated) p.gate = shifted(p.query, query.type, p.head_size);
}

int64_t query_head_size(const AttentionSettings& settings, bool gated, const Tensor& query) {
  return head_size_of(query, settings.heads * (1 + gated), gated ? "2 * num_heads" : "num_heads");
}

void lower_separate(Problem& p, const AttentionSettings& settings, bool gated, const Tensor& query,
                    const Tensor& key, const Tensor& value, const Shape& tokens) {
  const auto with_width = [&](int64_t width) {
    Shape shape = tokens;
    shape.sizes[shape.rank++] = width;
    return shape;
  };
  const int64_t head_size = query_head_size(settings, gated, query);
  key.expect(query.type, with_width(p.kv_heads * head_size), "(tokens, kv_num_heads * head size)");
  value.expect(query.type, with_width(kAny), "(tokens, kv_num_heads * value head size)");
  settings.set_sizes(p, head_size, query, head_size_of(value, p.kv_heads, "kv_num_heads"), value);
  lower_query(p, query, gated);
  p.new_key = tokens_of(key, p.head_size);
  p.new_value = tokens_of(value, p.value_size);
}

void lower_packed(Problem& p, const AttentionSettings& settings, bool gated, const Tensor& query,
                  int64_t value_size) {
  const int64_t query_heads = p.heads * (1 + gated), width = query.shape.last();
  int64_t head_size;
  if (value_size == 0) {
    head_size = value_size = head_size_of(query, query_heads + 2 * p.kv_heads,
                                          "the query, key and value heads that it packs");
  } else {
    const int64_t rest = width - p.kv_heads * value_size;
    require(rest > 0 && rest % (query_heads + p.kv_heads) == 0, "input 'query' has shape ",
            query.shape, "; with no 'key' it is packed, and its last axis must hold ",
            query_heads + p.kv_heads, " query and key heads of one size, then ", p.kv_heads,
            " value heads of the value cache's size, ", value_size);
    head_size = rest / (query_heads + p.kv_heads);
  }
  settings.set_sizes(p, head_size, query, value_size, query);
  lower_query(p, query, gated);
  const int64_t keys = query_heads * head_size, values = keys + p.kv_heads * head_size;
  p.new_key = shifted(tokens_of(query, p.head_size), query.type, keys);
  p.new_value = shifted(tokens_of(query, p.value_size), query.type, values);
}

int64_t value_size_in(const Tensor& cache, Format format, int64_t likely) {
  const int64_t bytes = int64_t{cache.extent(cache.shape.rank - 1)} * size_of(cache.type);
  const bool fits = 0 < likely && likely <= kMaxPosition && bytes_of(format, likely) == bytes;
  return fits ? likely : bytes * 8 / bits_of(format);
}

int64_t even_packed_size(const AttentionSettings& settings, bool gated, int64_t width) {
  const int heads = settings.heads * (1 + gated) + 2 * settings.kv_heads;
  return width % heads == 0 ? width / heads : 0;
}

void claim_results(Problem& p, Run& run, const Tensor& query, size_t output, size_t lse) {
  p.output =
      run.output_or_scratch(output, query.type, query.shape.with_last(p.heads * p.value_size));
  p.lse = static_cast<float*>(run.output(lse, kFloat32, query.shape.with_last(p.heads)));
}

Dimension infer_head_size(const Inference& graph, const Dimension& query_width, bool packed) {
  const auto count = [&](const char* name) {
    return std::clamp<int64_t>(graph.integer(name, 0), 0, kMaxPosition);
  };
  const int64_t query_heads = count("num_heads") * (1 + count("gated_query"));
  return query_width / (query_heads + (packed ? 2 * count("kv_num_heads") : 0));
}

Dimension infer_value_size(const Inference& graph, const Declared& value, const Declared& cache,
                           const Dimension& head_size) {
  if (!value && !cache) return head_size;
  const Dimension given = value.shape.back() / graph.integer("kv_num_heads", 0);
  if (given.is_known()) return given;
  if (cache.type != kUInt8) return cache.shape.back() * 1;
  // Of packed codes, only the usual int4 row is unambiguous enough.
  const bool is_int4 = !graph.text_is("v_quant_type", "PER_GROUP", false);
  return is_int4 && !value && (cache.shape.back() * 2).size == head_size.size ? head_size : kAny;
}

}  // namespace ortops::ort
