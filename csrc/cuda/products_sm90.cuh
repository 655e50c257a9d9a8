// The two products of attention over tiles, for a warpgroup with 64 rows. Each starts one group of
// products, which `ptx::wait_for_products` then waits for.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile.cuh"

namespace ortops::cuda {

// c = a[first_row..] * b^T
template <class T, int kRows, int kKeys, int kWidth>
ORTOPS_DEVICE void start_product_transposed(float (&c)[kKeys / 8][4], const Tile<kRows, kWidth>& a,
                                            int first_row, const Tile<kKeys, kWidth>& b) {
  const auto left = ptx::Descriptor::of(a.address() + first_row * kSlabRowBytes);
  const auto right = ptx::Descriptor::of(b.address());
  ptx::begin_products();
  ptx::multiply_transposed<T, false>(c, left, right);
#pragma unroll
  for (int k = 1; k < kWidth / 16; ++k) {
    ptx::multiply_transposed<T, true>(c, left + a.step_offset(k), right + b.step_offset(k));
  }
  ptx::commit_products();
}

// c += a * b, for as many of b's channels as c has, from slab `first_slab` on.
template <class T, int kBlocks, int kKeys, int kWidth>
ORTOPS_DEVICE void start_product(float (&c)[kBlocks][4], const uint32_t (&a)[kKeys / 16][4],
                                 const Tile<kKeys, kWidth>& b, int first_slab = 0) {
  const auto right = ptx::Descriptor::of(b.address() + first_slab * b.kSlabBytes, b.kSlabBytes);
  ptx::pin(c);
  ptx::begin_products();
#pragma unroll
  for (int k = 0; k < kKeys / 16; ++k) ptx::multiply<T>(c, a[k], right + k * 16 * kSlabRowBytes);
  ptx::commit_products();
}

}  // namespace ortops::cuda
