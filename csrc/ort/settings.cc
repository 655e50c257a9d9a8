#include "ort/settings.h"

#include <algorithm>
#include <cmath>

namespace ortops::ort {
namespace {

constexpr int kMaxHeads = 65535;
constexpr int kMinHeadSize = 1;
constexpr int kMaxHeadSize = 1024;

// -1 is no bound.
int read_window(const Node& node, const char* name) {
  const int64_t size = node.integer(name, -1, -1);
  return size < 0 ? kMaxPosition : static_cast<int>(std::min<int64_t>(size, kMaxPosition));
}

int checked_head_size(int64_t size, const Tensor& source) {
  require(kMinHeadSize <= size && size <= kMaxHeadSize, "input '", source.name, "' of shape ",
          source.shape, " has a head size of ", size, "; expected ", kMinHeadSize, " to ",
          kMaxHeadSize);
  return static_cast<int>(size);
}

}  // namespace

AttentionSettings::AttentionSettings(const Node& node, const char* causal_name)
    : heads(node.integer("num_heads", std::nullopt, 1, kMaxHeads)),
      kv_heads(node.integer("kv_num_heads", std::nullopt, 1, kMaxHeads)),
      scale(node.number("scale", 0.f)),
      softcap(node.non_negative("softcap", 0.f)),
      output_scale(node.number("output_scale", 1.f)),
      batch_invariant(node.flag("batch_invariant", false)) {
  require(heads % kv_heads == 0, "attribute 'kv_num_heads' is ", kv_heads,
          "; expected a divisor of 'num_heads', which is ", heads);
  mask.left = read_window(node, "local_window_size");
  require(mask.left > 0,
          "attribute 'local_window_size' is 0; expected a positive number of keys, or -1 for all");
  const int right = read_window(node, "right_window_size");
  mask.right = node.flag(causal_name, true) ? 0 : right;
}

Problem AttentionSettings::start(Type activations) const {
  Problem p;
  p.format = p.query_format = p.output_format = format_of(activations);
  p.heads = heads;
  p.kv_heads = kv_heads;
  p.mask = mask;
  p.softcap = softcap;
  p.output_scale = output_scale;
  p.batch_invariant = batch_invariant;
  return p;
}

void AttentionSettings::set_sizes(Problem& p, int64_t head_size, const Tensor& key_source,
                                  int64_t value_size, const Tensor& value_source) const {
  p.head_size = checked_head_size(head_size, key_source);
  p.value_size = checked_head_size(value_size, value_source);
  p.scale = scale != 0.f ? scale : static_cast<float>(1 / std::sqrt(p.head_size));
}

PrologueSettings::PrologueSettings(const Node& node, const char* offset_name)
    : gated(node.flag("gated_query", false)), do_rotary(node.flag("do_rotary", false)) {
  const float epsilon = node.non_negative("qk_norm_epsilon", 1e-6f);
  query_norm.epsilon = node.non_negative("q_norm_epsilon", epsilon);
  key_norm.epsilon = node.non_negative("k_norm_epsilon", epsilon);
  query_norm.shift = key_norm.shift = node.number("qk_norm_shift", 0.f);

  // onnxruntime-genai's builder can write these. Ignoring one would give wrong results.
  for (const char* name : {"qk_rotation", "v_rotation"}) {
    const std::string rotation = node.text(name, "NONE");
    require(rotation == "NONE", "attribute '", name, "' is '", rotation,
            "'; ortops does not rotate the cache's channels, so it accepts only 'NONE'");
  }

  rotary.interleaved = node.flag("rotary_interleaved", false);
  if (offset_name) rotary.offset = node.integer(offset_name, 0, 0, kMaxHeadSize);
  rotary.sections_interleaved = node.flag("mrope_interleaved", false);
  const std::vector<int64_t> sections = node.integers("mrope_sections");
  if (sections.empty()) return;
  require(sections.size() == 3, "attribute 'mrope_sections' has ", sections.size(),
          " entries; expected 3: time, height and width");
  rotary.axes = 3;
  for (int axis = 0; axis < 3; ++axis) {
    require(0 <= sections[axis] && sections[axis] <= kMaxHeadSize,
            "attribute 'mrope_sections' holds ", sections[axis], "; expected a number of pairs");
    rotary.sections[axis] = static_cast<int>(sections[axis]);
  }
}

void PrologueSettings::lower_norms(Problem& p, Type type, const Tensor& query_weight,
                                   const Tensor& key_weight) const {
  const auto lower = [&](Norm norm, const Tensor& weight) {
    if (weight) norm.weight = weight.expect(type, {p.head_size}, "(head size)").data;
    return norm;
  };
  p.query_norm = lower(query_norm, query_weight);
  p.key_norm = lower(key_norm, key_weight);
}

void PrologueSettings::lower_rotary(Problem& p, Type type, const Tensor& cos, const Tensor& sin,
                                    const Tensor& position_ids, const Shape& tokens) const {
  expect_pair(cos, sin);
  if (!do_rotary) return;
  require(bool(cos), "attribute 'do_rotary' is 1, which needs 'cos_cache' and 'sin_cache'");
  cos.expect(type, {kAny, kAny}, "(positions, rotary pairs)");
  sin.expect(type, cos.shape, "the shape of 'cos_cache'");
  const int room = (p.head_size - rotary.offset) / 2;
  require(1 <= cos.shape[1] && cos.shape[1] <= room, "input 'cos_cache' has shape ", cos.shape,
          "; expected 1 to ", room, " columns for a head size of ", p.head_size,
          " and a rotary_offset of ", rotary.offset);
  // The kernels take null tables to mean no rotary, so empty ones are only for an empty step.
  require(cos.shape[0] > 0 || tokens.count() == 0, "input 'cos_cache' has shape ", cos.shape,
          "; expected at least one row");

  p.rotary = rotary;
  p.rotary.cos = cos.data;
  p.rotary.sin = sin.data;
  p.rotary.rows = cos.extent(0);
  p.rotary.pairs = cos.extent(1);
  Shape ids = tokens;
  if (rotary.axes == 3) {
    const int sum = rotary.sections[0] + rotary.sections[1] + rotary.sections[2];
    require(sum == p.rotary.pairs, "attribute 'mrope_sections' sums to ", sum,
            "; expected the width of 'cos_cache', which is ", p.rotary.pairs);
    ids = tokens.rank == 2 ? Shape{3, tokens[0], tokens[1]} : Shape{3, tokens[0]};
  }
  if (position_ids || rotary.axes == 3) {
    const char* meaning = rotary.axes == 3 ? "one id per axis and token" : "one id per token";
    p.rotary.position_ids =
        position_ids.expect_shape(ids, meaning).expect_type({kInt64}).as<int64_t>();
  }
}

void lower_sinks(Problem& p, Type type, const Tensor& head_sink) {
  if (head_sink) p.sinks = head_sink.expect(type, {p.heads}, "(num_heads)").data;
}

void lower_spans(Problem& p, const Tensor& spans) {
  if (!spans) return;
  spans.expect(kInt32, {p.lengths.batch, kAny, 2}, "(batch, spans, 2)");
  p.mask.spans = spans.as<int32_t>();
  p.mask.span_count = spans.extent(1);
}

}  // namespace ortops::ort
