// Sums, maxima and exchanges across lanes and blocks.
#pragma once

#include "cuda/ptx/sm80.cuh"

namespace ortops::cuda {

ORTOPS_DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that the value is the same in all lanes. A loop that it bounds then needs no
// code for a warp that has come apart.
ORTOPS_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Moves a branch's code out of the way, since a loop pays for jumping over it.
ORTOPS_DEVICE bool unlikely(bool condition) { return __builtin_expect(condition, false); }

ORTOPS_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// Over the lanes that differ only in the bits from `first` up to, but not including, `end`.
ORTOPS_DEVICE float lane_sum(float x, int first = 1, int end = 32) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    if (first <= bit && bit < end) x += __shfl_xor_sync(kAllLanes, x, bit);
  }
  return x;
}

ORTOPS_DEVICE float lane_max(float x, int first = 1, int end = 32) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    if (first <= bit && bit < end) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, bit));
  }
  return x;
}

// Word j of lane t changes places with word t of lane j, in each group of four lanes. That turns an
// MMA accumulator's pairs of columns into 16 consecutive bytes for each lane, and back.
ORTOPS_DEVICE void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int bit = 1 + e / 2, first = e % 2 * (3 - bit);
    const bool is_upper = lane_index() & bit;
    uint32_t &low = words[first], &high = words[first + bit];
    const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? low : high, bit);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
  }
}

struct Scan {
  int64_t before;  // the sum over earlier threads
  int64_t total;
};

// Only the first `active` threads may give a non-zero value. Two calls need a barrier between them.
ORTOPS_DEVICE Scan block_scan(int64_t value, int active) {
  __shared__ int64_t warp_totals[32];
  const int lane = lane_index(), warp = threadIdx.x / 32;
  const int last = min(active, 32) - 1;
  int64_t through = value;
  for (int step = 1; step <= last; step *= 2) {
    const int64_t earlier = __shfl_up_sync(kAllLanes, through, step);
    if (lane >= step) through += earlier;
  }
  if (active <= 32) return {through - value, __shfl_sync(kAllLanes, through, last & 31)};

  if (lane == 31) warp_totals[warp] = through;
  __syncthreads();
  Scan scan{through - value, 0};
  for (int w = 0; w * 32 < active; ++w) {
    if (w < warp) scan.before += warp_totals[w];
    scan.total += warp_totals[w];
  }
  return scan;
}

}  // namespace ortops::cuda
