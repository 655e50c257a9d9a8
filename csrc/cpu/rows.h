// One head of one token, between its stored form and floats.
#pragma once

#include "attention/mask.h"
#include "cpu/primitives.h"

namespace ortops::cpu {

constexpr int kMaxWidth = 1024;

inline int padded(int count) { return ceil_div(count, kPadding) * kPadding; }

// `count` elements from number `first` on, which must start a byte.
void read_floats(const Primitives& simd, Format format, const void* array, int64_t first, int count,
                 float* values);
// The same elements without a copy, if they are floats already. Otherwise they go to `buffer`.
inline const float* view_floats(const Primitives& simd, Format format, const void* array,
                                int64_t first, int count, float* buffer) {
  if (format == Format::kFloat32) return static_cast<const float*>(array) + first;
  read_floats(simd, format, array, first, count, buffer);
  return buffer;
}
// Starts to fetch those elements. The processor cannot foresee short rows that lie far apart.
inline void prefetch(Format format, const void* array, int64_t first, int count) {
  const char* start = static_cast<const char*>(array) + bytes_of(format, first);
  for (int i = 0, bytes = bytes_of(format, count); i < bytes; i += 64)
    __builtin_prefetch(start + i);
}
// For formats of whole bytes.
void write_floats(const Primitives& simd, Format format, void* array, int64_t first, int count,
                  const float* values);

void read_cache_row(const Primitives& simd, const Cache& cache, int slot, int head, float* values);
// Quantizes as the cache asks, deriving its group parameters.
void write_cache_row(const Primitives& simd, const Cache& cache, int slot, int head,
                     const float* values);

// Norm and rotary for the heads of Q, or of K.
class Prologue {
 public:
  Prologue(const Primitives& simd, const Problem& p, const Norm& norm);

  bool changes_heads() const { return norm_.weight || p_.rotary.cos; }
  // Looks up the cosines and sines of a sequence's query number `query`.
  void move_to(const Sequence& s, int query);
  void apply(float* head) const;

  // To the nearest values of the activation format.
  void round(float* head) const;

 private:
  const Primitives& simd_;
  const Problem& p_;
  const Norm& norm_;
  float gain_[kMaxWidth];
  const float* cos_ = nullptr;
  const float* sin_ = nullptr;
  float cos_buffer_[kMaxWidth / 2];
  float sin_buffer_[kMaxWidth / 2];
};

}  // namespace ortops::cpu
