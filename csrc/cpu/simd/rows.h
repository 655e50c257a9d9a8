// Loops over the channels of a head, and the transpose that turns rows into lanes.
#pragma once

#include "cpu/primitives.h"
#include "cpu/simd/vector.h"

namespace ortops::cpu {
namespace {

void scale(float* target, const float* source, int count, float factor) {
  const int done = for_each_vector(count, [&](auto vector, int i) {
    store_floats(target + i, factor * load_floats<decltype(vector)>(source + i));
  });
  for (int i = done; i < count; ++i) target[i] = factor * source[i];
}

// The compiler vectorizes these loops.
void rotate(float* __restrict x, const float* cos, const float* sin, int pairs, bool interleaved) {
  const auto rotate_pair = [&](int pair, float& first, float& second) {
    const float a = first, b = second;
    first = a * cos[pair] - b * sin[pair];
    second = b * cos[pair] + a * sin[pair];
  };
  if (interleaved) {
    for (int i = 0; i < pairs; ++i) rotate_pair(i, x[2 * i], x[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; ++i) rotate_pair(i, x[i], x[i + pairs]);
  }
}

ORTOPS_INLINE void transpose_square(Floats (&v)[kLanes]) {
#ifdef __AVX2__
  Floats pairs[8], quads[8];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  for (int i = 0; i < 8; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
  for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
#else
  const Floats a = v[0], b = v[1], c = v[2], d = v[3];
  for (int i = 0; i < 4; ++i) v[i] = Floats{a[i], b[i], c[i], d[i]};
#endif
}

void transpose(const Transpose& p) {
  const int64_t stride = p.target_stride;
  const int columns = p.columns, last_row = p.rows - 1;
  const bool adds = p.adds;
  for (int row = 0; row <= (last_row | (kPadding - 1)); row += kLanes) {
    const float* sources[kLanes];
    for (int i = 0; i < kLanes; ++i) sources[i] = p.source[row + i < last_row ? row + i : last_row];
    float* const target = p.target + row;
    const auto write = [&](int column, Floats values) {
      float* place = target + column * stride;
      store_floats(place, adds ? load_floats(place) + values : values);
    };
    int column = 0;
    for (; column + kLanes <= columns; column += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = load_floats(sources[i] + column);
      transpose_square(square);
      for (int i = 0; i < kLanes; ++i) write(column + i, square[i]);
    }
    for (; column < columns; ++column) {
      Floats values = {};
      for (int i = 0; i < kLanes; ++i) values[i] = sources[i][column];
      write(column, values);
    }
  }
}

}  // namespace
}  // namespace ortops::cpu
