// Matrix products, in blocks that fill the vector registers: 16, or 32 with AVX-512.
#pragma once

#include "cpu/primitives.h"
#include "cpu/simd/vector.h"

namespace ortops::cpu {
namespace {

constexpr int kBlockRows = 6;

template <int kRows, int kVectors, class Vector = Floats>
void multiply_block(const Product& p, int row, int column) {
  constexpr int kWidth = sizeof(Vector) / sizeof(float);
  Vector sums[kRows][kVectors] = {};
  const int64_t row_stride = p.a_row_stride, depth_stride = p.a_depth_stride;
  const float* a = p.a + row * row_stride;
#pragma GCC unroll 2
  for (int k = 0; k < p.depth; ++k, a += depth_stride) {
    Vector b[kVectors];
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) b[j] = load_floats<Vector>(p.b[k] + column + j * kWidth);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vector factor = splat<Vector>(a[i * row_stride]);
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(factor, b[j], sums[i][j]);
    }
  }
  const float* keep = p.keep;
  const int64_t c_stride = p.c_stride;
  float* c = p.c + row * c_stride + column;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i, c += c_stride) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      if (keep)
        sums[i][j] = multiply_add(splat<Vector>(keep[row + i]), load_floats<Vector>(c + j * kWidth),
                                  sums[i][j]);
      store_floats(c + j * kWidth, sums[i][j]);
    }
  }
}

// A panel of b stays in the first-level cache while every row of a passes it.
template <int kVectors, class Vector = Floats>
void multiply_panel(const Product& p, int column) {
  int row = 0;
  // Two blocks of 4 keep the multipliers busier than one of 6 and one of 2.
  for (; p.rows - row >= kBlockRows && p.rows - row != 8; row += kBlockRows) {
    multiply_block<kBlockRows, kVectors, Vector>(p, row, column);
  }
  if (p.rows - row == 5) return multiply_block<5, kVectors, Vector>(p, row, column);
  for (; p.rows - row >= 4; row += 4) multiply_block<4, kVectors, Vector>(p, row, column);
  if (p.rows - row == 3) multiply_block<3, kVectors, Vector>(p, row, column);
  if (p.rows - row == 2) multiply_block<2, kVectors, Vector>(p, row, column);
  if (p.rows - row == 1) multiply_block<1, kVectors, Vector>(p, row, column);
}

void multiply(const Product& p) {
  int column = 0;
#ifdef __AVX512F__
  for (; column + 64 <= p.columns; column += 64) multiply_panel<4, WideFloats>(p, column);
  for (; column + 32 <= p.columns; column += 32) multiply_panel<2, WideFloats>(p, column);
  for (; column + 16 <= p.columns; column += 16) multiply_panel<1, WideFloats>(p, column);
#endif
  // Few rows need more columns to hide the latency of the additions.
  for (; p.rows <= 2 && column + 4 * kLanes <= p.columns; column += 4 * kLanes) {
    p.rows == 1 ? multiply_block<1, 4>(p, 0, column) : multiply_block<2, 4>(p, 0, column);
  }
  for (; column + 2 * kLanes <= p.columns; column += 2 * kLanes) multiply_panel<2>(p, column);
  if (column < p.columns) multiply_panel<1>(p, column);
}

// Writes four columns, those past kColumns as zeros.
template <class Vector, int kRows, int kColumns>
void dots_block(const Dots& p, int row, int column) {
  Vector sums[kRows][4] = {};
  for (int k = 0; k < p.depth; k += sizeof(Vector) / sizeof(float)) {
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      __builtin_prefetch(p.upcoming[row + i] + k);
      prefetch_past(p.a[row + i] + k, p.lookahead);
    }
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) {
      const Vector b = load_floats<Vector>(p.b[column + j] + k);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] = multiply_add(load_floats<Vector>(p.a[row + i] + k), b, sums[i][j]);
      }
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kRows; ++i) {
    const auto& [s0, s1, s2, s3] = sums[i];
    store_sums(p.c + (row + i) * p.c_stride + column, {fold(s0), fold(s1), fold(s2), fold(s3)});
  }
}

template <class Vector, int kRows>
void dots_rows(const Dots& p, int row) {
  int column = 0;
  for (; column + 4 <= p.columns; column += 4) dots_block<Vector, kRows, 4>(p, row, column);
  if (p.columns - column == 3) dots_block<Vector, kRows, 3>(p, row, column);
  if (p.columns - column == 2) dots_block<Vector, kRows, 2>(p, row, column);
  if (p.columns - column == 1) dots_block<Vector, kRows, 1>(p, row, column);
}

template <class Vector>
void dots_with(const Dots& p) {
  int row = 0;
  for (; row + 2 <= p.rows; row += 2) dots_rows<Vector, 2>(p, row);
  if (row < p.rows) dots_rows<Vector, 1>(p, row);
}

void dots(const Dots& p) {
#ifdef __AVX512F__
  if (p.depth % 16 == 0) return dots_with<WideFloats>(p);
#endif
  dots_with<Floats>(p);
}

}  // namespace
}  // namespace ortops::cpu
