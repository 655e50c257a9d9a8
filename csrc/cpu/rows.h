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

  // Looks up the angles of a sequence's query number `query`.
  void move_to(const Sequence& s, int query);
  void apply(float* head) const;

  // To the nearest values of the activation format.
  void round(float* head) const;

 private:
  const Primitives& simd_;
  const Problem& p_;
  const Norm& norm_;
  float gain_[kMaxWidth];
  float cos_[kMaxWidth / 2];
  float sin_[kMaxWidth / 2];
};

}  // namespace ortops::cpu
