// The two products of attention over tiles, for a warp with kBlocks blocks of 16 rows.
#pragma once

#include "cuda/common/smem_tile.cuh"

namespace ortops::cuda {

// A lane's row address for ldmatrix, stepping through a tile by 16 rows and 16 channels.
template <class TileType>
struct MatrixRows {
  uint32_t first;

  ORTOPS_DEVICE MatrixRows(const TileType& tile, int row, int chunk)
      : first(tile.address() + tile.offset(row, chunk)) {}

  ORTOPS_DEVICE uint32_t at(int rows, int channels) const {
    return (first ^ channels % 4 * 32) + channels / 4 * TileType::kSlabBytes +
           rows * 16 * kSlabRowBytes;
  }
};

// c += a[first_row..] * b^T
template <class T, int kBlocks, int kRows, int kKeys, int kHeadDim>
ORTOPS_DEVICE void gemm_qk(float (&c)[kBlocks][kKeys / 8][4], const Tile<kRows, kHeadDim>& a,
                           int first_row, const Tile<kKeys, kHeadDim>& b) {
  const int lane = lane_index();
  const MatrixRows a_rows(a, first_row + lane % 16, lane / 16);
  const MatrixRows b_rows(b, lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
  for (int k = 0; k < kHeadDim / 16; ++k) {
    uint32_t left[kBlocks][4], right[4];
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) ptx::load_matrices(left[m], a_rows.at(m, k));
#pragma unroll
    for (int n = 0; n < kKeys / 16; ++n) {
      ptx::load_matrices(right, b_rows.at(n, k));
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
        ptx::mma<T>(c[m][2 * n], left[m], right[0], right[1]);
        ptx::mma<T>(c[m][2 * n + 1], left[m], right[2], right[3]);
      }
    }
  }
}

// c += a * b
template <class T, int kBlocks, int kKeys, int kHeadDim>
ORTOPS_DEVICE void gemm_pv(float (&c)[kBlocks][kHeadDim / 8][4],
                           const uint32_t (&a)[kBlocks][kKeys / 16][4],
                           const Tile<kKeys, kHeadDim>& b) {
  const MatrixRows b_rows(b, lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int k = 0; k < kKeys / 16; ++k) {
#pragma unroll
    for (int n = 0; n < kHeadDim / 16; ++n) {
      uint32_t right[4];
      ptx::load_matrices<true>(right, b_rows.at(k, n));
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
        ptx::mma<T>(c[m][2 * n], a[m][k], right[0], right[1]);
        ptx::mma<T>(c[m][2 * n + 1], a[m][k], right[2], right[3]);
      }
    }
  }
}

}  // namespace ortops::cuda
