// The two GEMMs of attention on mma.sync, for a warp with kBlocks blocks of 16 rows.
#pragma once

#include "cuda/common/smem_tile.cuh"
#include "cuda/common/softmax.cuh"

namespace ortops::cuda {

// A lane's row address for ldmatrix, stepping through a tile by 16 rows and 32 bytes. The bits of
// its first chunk and of a step must not overlap, since they meet by an exclusive or.
template <class TileType>
struct MatrixRows {
  uint32_t first;

  ORTOPS_DEVICE MatrixRows(const TileType& tile, int row, int chunk)
      : first(tile.address() + tile.offset(row, chunk)) {}

  ORTOPS_DEVICE uint32_t at(int rows, int step) const {
    return (first ^ step % 4 * 32) + step / 4 * TileType::kSlabBytes + rows * 16 * kSlabRowBytes;
  }
};

// c += a[first_row..] * b^T
template <class T, int kBlocks, int kRows, int kKeys, int kHeadDim>
ORTOPS_DEVICE void gemm_qk(float (&c)[kBlocks][kKeys / 8][4], const Tile<T, kRows, kHeadDim>& a,
                           int first_row, const Tile<T, kKeys, kHeadDim>& b) {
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

// c += a * b, for as many of b's columns as c has, from `first_column` on.
template <class T, int kBlocks, int kColumnBlocks, int kKeys, int kValueDim>
ORTOPS_DEVICE void gemm_pv(float (&c)[kBlocks][kColumnBlocks][4],
                           const Probabilities<T, kKeys> (&a)[kBlocks],
                           const Tile<T, kKeys, kValueDim>& b, int first_column = 0) {
  const MatrixRows b_rows(b, lane_index() % 16, first_column / 8 + lane_index() / 16);
#pragma unroll
  for (int k = 0; k < kKeys / 16; ++k) {
#pragma unroll
    for (int n = 0; n < kColumnBlocks / 2; ++n) {
      uint32_t right[4];
      ptx::load_matrices<true>(right, b_rows.at(k, n));
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
        ptx::mma<T>(c[m][2 * n], a[m].steps[k], right[0], right[1]);
        ptx::mma<T>(c[m][2 * n + 1], a[m].steps[k], right[2], right[3]);
      }
    }
  }
}

}  // namespace ortops::cuda
