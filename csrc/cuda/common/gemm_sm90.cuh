// The two products of attention over tiles, for a warpgroup with 64 rows. Each starts one group of
// products, which `ptx::wait_for_products` then waits for.
#pragma once

#include "cuda/common/smem_tile.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ortops::cuda {

// c = a[first_row..] * b^T
template <class T, int kRows, int kKeys, int kHeadDim>
ORTOPS_DEVICE void issue_qk(float (&c)[kKeys / 8][4], const Tile<kRows, kHeadDim>& a, int first_row,
                            const Tile<kKeys, kHeadDim>& b) {
  const auto left = ptx::Descriptor::of(a.address() + first_row * kSlabRowBytes);
  const auto right = ptx::Descriptor::of(b.address());
  ptx::wgmma_fence();
  ptx::wgmma_ss<T, false>(c, left, right);
#pragma unroll
  for (int k = 1; k < kHeadDim / 16; ++k) {
    ptx::wgmma_ss<T, true>(c, left + a.step_offset(k), right + b.step_offset(k));
  }
  ptx::wgmma_commit();
}

// c += a * b, for as many of b's channels as c has, from slab `first_slab` on.
template <class T, int kBlocks, int kKeys, int kHeadDim>
ORTOPS_DEVICE void issue_pv(float (&c)[kBlocks][4], const uint32_t (&a)[kKeys / 16][4],
                            const Tile<kKeys, kHeadDim>& b, int first_slab = 0) {
  const auto right = ptx::Descriptor::of(b.address() + first_slab * b.kSlabBytes, b.kSlabBytes);
  ptx::pin(c);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kKeys / 16; ++k) ptx::wgmma_rs<T>(c, a[k], right + k * 16 * kSlabRowBytes);
  ptx::wgmma_commit();
}

}  // namespace ortops::cuda
