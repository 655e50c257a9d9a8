// The two GEMMs of attention for a warp with 16 rows and a slice of the channels, with Q in
// registers. fp32 runs as 3xTF32, which keeps fp32's accuracy.
#pragma once

#include "cuda/common/gemm_sm80.cuh"

namespace ortops::cuda::sliced {

// The left operand of one step, which is 32 bytes of each row.
template <class T>
struct Left {
  const uint32_t (&a)[4];

  ORTOPS_DEVICE explicit Left(const uint32_t (&words)[4]) : a(words) {}

  ORTOPS_DEVICE void multiply(float (&c)[4], uint32_t b0, uint32_t b1) const {
    ptx::mma<T>(c, a, b0, b1);
  }
};

template <>
struct Left<float> {
  uint32_t high[4], low[4];

  ORTOPS_DEVICE explicit Left(const uint32_t (&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t word = words[i];
      asm volatile(""
                   : "+r"(word));  // split ahead of the main loop, Q would take twice the registers
      split(word, high[i], low[i]);
    }
  }

  // Tensor cores round their sums toward zero, which would add up. So each step starts from zero,
  // and an ordinary addition takes it to c.
  ORTOPS_DEVICE void multiply(float (&c)[4], uint32_t b0, uint32_t b1) const {
    uint32_t b_high[2], b_low[2];
    split(b0, b_high[0], b_low[0]);
    split(b1, b_high[1], b_low[1]);
    float sum[4] = {};
    ptx::mma_tf32(sum, low, b_high[0], b_high[1]);
    ptx::mma_tf32(sum, high, b_low[0], b_low[1]);
    ptx::mma_tf32(sum, high, b_high[0], b_high[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += sum[i];
  }

 private:
  // Into the nearest TF32 number and the rest. A NaN survives in the rest.
  ORTOPS_DEVICE static void split(uint32_t x, uint32_t& high, uint32_t& low) {
    high = (x + 0x1000) & 0xffffe000;
    low = __float_as_uint(__uint_as_float(x) - __uint_as_float(high));
  }
};

// s += q * k^T, over every kSlices-th step from `slice` on, as far as the head has channels.
template <int kSlices, class T, int kSteps, int kKeys, int kHeadDim>
ORTOPS_DEVICE void gemm_qk(float (&s)[kKeys / 8][4], const uint32_t (&q)[kSteps][4],
                           const Tile<T, kKeys, kHeadDim>& k, int slice, int head_size) {
  const int lane = lane_index();
  const MatrixRows rows(k, lane % 8 + lane / 16 * 8, 2 * slice + lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    // Looking at every step would keep their loads from overlapping.
    if (step % 4 == 0 && step > 0 && step * kSlices * 32 >= head_size * sizeof(T)) return;
    const Left<T> left(q[step]);
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n) {
      uint32_t right[4];
      ptx::load_matrices(right, rows.at(n, step * kSlices));
      left.multiply(s[2 * n], right[0], right[1]);
      left.multiply(s[2 * n + 1], right[2], right[3]);
    }
  }
}

// o += p * v, for the columns of v from `first_column` on.
template <class T, int kBlocks, int kKeys, int kValueDim>
ORTOPS_DEVICE void gemm_pv(float (&o)[1][kBlocks][4], const float (&p)[kKeys / 8][4],
                           const Tile<T, kKeys, kValueDim>& v, int first_column) {
  if constexpr (sizeof(T) == 2) {
    Probabilities<T, kKeys> rounded[1];
    rounded[0].assign(p);
    cuda::gemm_pv<T>(o, rounded, v, first_column);
  } else {
    // ldmatrix cannot transpose floats. A lane loads the two keys whose probabilities it holds.
    const int g = lane_index() / 4, key = lane_index() % 4 * 2, chunk = first_column / 4 + g / 4;
    const MatrixRows even(v, key, chunk), odd(v, key + 1, chunk);
#pragma unroll
    for (int step = 0; step < kKeys / 8; ++step) {
      const auto word = [&](int i) { return __float_as_uint(p[step][i]); };
      const Left<float> left({word(0), word(2), word(1), word(3)});
      const int offset = step * 8 * kSlabRowBytes + g % 4 * 4;
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) {
        left.multiply(o[0][n], ptx::load_shared_word(even.at(0, n) + offset),
                      ptx::load_shared_word(odd.at(0, n) + offset));
      }
    }
  }
}

}  // namespace ortops::cuda::sliced
