// The two GEMMs of attention, for a warpgroup with 64 rows. Each function issues one group of
// wgmmas, which `ptx::wgmma_wait` then waits for.
#pragma once

#include "cuda/common/smem_tile.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ortops::cuda {

// s = q[first_row..] * k^T
template <class T, int kRows, int kKeys, int kHeadDim>
ORTOPS_DEVICE void issue_qk(float (&s)[kKeys / 8][4], const Tile<T, kRows, kHeadDim>& q,
                            int first_row, const Tile<T, kKeys, kHeadDim>& k) {
  const auto left = ptx::Descriptor::of(q.address() + first_row * kSlabRowBytes);
  const auto right = ptx::Descriptor::of(k.address());
  ptx::wgmma_fence();
  ptx::wgmma_ss<T, false>(s, left, right);
#pragma unroll
  for (int step = 1; step < k.kSteps; ++step)
    ptx::wgmma_ss<T, true>(s, left + q.step_offset(step), right + k.step_offset(step));
  ptx::wgmma_commit();
}

// o += p * v, for as many of v's channels as o has, from slab `first_slab` on. A float8 tile holds
// v transposed, since wgmma transposes only 16-bit operands.
template <class T, int kBlocks, int kSteps, int kRows, int kColumns>
ORTOPS_DEVICE void issue_pv(float (&o)[kBlocks][4], const uint32_t (&p)[kSteps][4],
                            const Tile<T, kRows, kColumns>& v, int first_slab = 0) {
  constexpr bool kIsTransposed = sizeof(T) == 1;
  const auto right = ptx::Descriptor::of(v.address() + first_slab * v.kSlabBytes,
                                         kIsTransposed ? 16 : v.kSlabBytes);
  // A copy in name only: nvcc keeps an array in memory once the code names its elements about 4096
  // times, as the steps below would do to a wide head's.
  float c[kBlocks][4];
  memcpy(c, o, sizeof(c));
  ptx::pin(c);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int offset = kIsTransposed ? v.step_offset(step) : step * 16 * kSlabRowBytes;
    ptx::wgmma_rs<T>(c, p[step], right + offset);
  }
  ptx::wgmma_commit();
  memcpy(o, c, sizeof(c));
}

}  // namespace ortops::cuda
