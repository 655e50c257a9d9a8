#include "cpu/rows.h"

#include <algorithm>

namespace ortops::cpu {

void read_floats(const Primitives& simd, Format format, const void* array, int64_t first, int count,
                 float* values) {
  const void* codes = static_cast<const uint8_t*>(array) + bytes_of(format, first);
  for (int i = simd.widen(format, codes, count, values); i < count; ++i) {
    values[i] = load(format, codes, i);
  }
}

void write_floats(const Primitives& simd, Format format, void* array, int64_t first, int count,
                  const float* values) {
  void* codes = static_cast<uint8_t*>(array) + bytes_of(format, first);
  for (int i = simd.narrow(format, values, count, codes); i < count; ++i) {
    store(format, codes, i, values[i]);
  }
}

void read_cache_row(const Primitives& simd, const Cache& cache, int slot, int head, float* values) {
  const int width = cache.width;
  read_floats(simd, cache.format, cache.row(slot, head), 0, width, values);
  if (cache.scaling == Scaling::kPerChannel) {
    const float* scales = cache.scale + head * width;
    for (int i = 0; i < width; ++i) values[i] *= scales[i];
  } else if (cache.scaling != Scaling::kNone) {
    const int group_size = cache.scaling == Scaling::kPerGroup ? cache.group_size : width;
    for (int begin = 0; begin < width; begin += group_size) {
      const Affine map = cache.affine(slot, head, begin);
      const int end = std::min(begin + group_size, width);
      for (int i = begin; i < end; ++i) values[i] = values[i] * map.scale + map.offset;
    }
  }
}

void write_cache_row(const Primitives& simd, const Cache& cache, int slot, int head,
                     const float* values) {
  uint8_t* bytes = cache.row(slot, head);
  if (cache.scaling == Scaling::kNone) {
    return write_floats(simd, cache.format, bytes, 0, cache.width, values);
  }
  const int bits = bits_of(cache.format);
  uint32_t pending = 0;
  int pending_bits = 0;
  Affine map;
  for (int i = 0; i < cache.width; ++i) {
    if (cache.scaling != Scaling::kPerGroup) {
      map.scale = cache.fixed_scale(head, i);
    } else if (i % cache.group_size == 0) {
      const int end = std::min(i + cache.group_size, cache.width);
      const auto [low, high] = std::minmax_element(values + i, values + end);
      map = cache.fit_group(*low, *high);
      cache.write_group(slot, head, cache.group_of(i), map);
    }
    pending |= quantize(cache.format, map, values[i]) << pending_bits;
    for (pending_bits += bits; pending_bits >= 8; pending_bits -= 8, pending >>= 8) {
      *bytes++ = static_cast<uint8_t>(pending);
    }
  }
  if (pending_bits > 0) *bytes = static_cast<uint8_t>(pending);
}

Prologue::Prologue(const Primitives& simd, const Problem& p, const Norm& norm)
    : simd_(simd), p_(p), norm_(norm) {
  if (!norm.weight) return;
  read_floats(simd, p.format, norm.weight, 0, p.head_size, gain_);
  for (int i = 0; i < p.head_size; ++i) gain_[i] += norm.shift;
}

void Prologue::move_to(const Sequence& s, int query) {
  const Rotary& rotary = p_.rotary;
  if (!rotary.cos) return;
  const auto first_of = [&](int axis) {
    return int64_t{rotary_row(p_, s, query, axis)} * rotary.pairs;
  };
  if (rotary.axes == 1) {
    cos_ = view_floats(simd_, p_.format, rotary.cos, first_of(0), rotary.pairs, cos_buffer_);
    sin_ = view_floats(simd_, p_.format, rotary.sin, first_of(0), rotary.pairs, sin_buffer_);
    return;
  }
  for (int pair = 0; pair < rotary.pairs; ++pair) {
    const int64_t index = first_of(rotary.axis_of(pair)) + pair;
    cos_buffer_[pair] = load(p_.format, rotary.cos, index);
    sin_buffer_[pair] = load(p_.format, rotary.sin, index);
  }
  cos_ = cos_buffer_;
  sin_ = sin_buffer_;
}

void Prologue::apply(float* __restrict head) const {
  if (norm_.weight) {
    const int size = p_.head_size;
    double squares = 0;
    for (int i = 0; i < size; ++i) squares += double{head[i]} * head[i];
    const double factor = 1 / std::sqrt(squares / size + norm_.epsilon);
    for (int i = 0; i < size; ++i) head[i] = static_cast<float>(factor * head[i] * gain_[i]);
    round(head);
  }
  const Rotary& rotary = p_.rotary;
  if (rotary.cos) simd_.rotate(head + rotary.offset, cos_, sin_, rotary.pairs, rotary.interleaved);
}

void Prologue::round(float* head) const {
  if (p_.format == Format::kFloat32) return;
  uint16_t codes[kMaxWidth];
  write_floats(simd_, p_.format, codes, 0, p_.head_size, head);
  read_floats(simd_, p_.format, codes, 0, p_.head_size, head);
}

}  // namespace ortops::cpu
