// How a warp on Hopper takes 16 rows from an accumulator to a tile, through a gate in another.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/softmax.cuh"
#include "cuda/tile_output.cuh"

namespace ortops::cuda {

// What a lane gives to ldmatrix or stmatrix for channels 16k.. of the rows from `first_row` on.
template <int kRows, int kWidth>
ORTOPS_DEVICE uint32_t matrix_row(const Tile<kRows, kWidth>& tile, int first_row, int k) {
  return tile.address() + tile.offset(first_row + lane_index() % 16, 2 * k + lane_index() / 16);
}

// The gate, laid out as an accumulator. Making it needs no output yet. The slow part is left to
// `apply`, where other instructions can go between those of tanh.
template <class T, int kWidth>
class GateFragment {
 public:
  template <int kRows>
  ORTOPS_DEVICE GateFragment(const Tile<kRows, kWidth>& gate, int first_row) {
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      uint32_t pairs[4];
      ptx::load_matrices<false>(pairs, matrix_row(gate, first_row, k));
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float2 both = halves_of<T>(pairs[e]);
        halves_[2 * k + e / 2][e % 2 * 2] = both.x;
        halves_[2 * k + e / 2][e % 2 * 2 + 1] = both.y;
      }
    }
    ptx::pin(halves_);
  }

  // Applies the rows' factors too.
  ORTOPS_DEVICE void apply(float (&output)[kWidth / 8][4], const float (&factors)[2]) const {
#pragma unroll
    for (int e = 0; e < kWidth / 2; ++e)
      output[e / 4][e % 4] *= scaled_sigmoid(halves_[e / 4][e % 4], factors[e / 2 % 2]);
  }

 private:
  float halves_[kWidth / 8][4];
};

// Waits for the warp's copies, and replaces the 16 rows from `first_row` on with their sigmoids.
template <class T, int kRows, int kWidth>
ORTOPS_DEVICE void squash_rows(Tile<kRows, kWidth>& gate, int first_row) {
  ptx::wait_for_copies<0>();
  __syncwarp();
  Chunk* own = reinterpret_cast<Chunk*>(gate.bytes + first_row * kSlabRowBytes) + lane_index();
#pragma unroll 1
  for (int slab = 0; slab < gate.kSlabs; ++slab, own += gate.kSlabBytes / sizeof(Chunk)) {
#pragma unroll 2
    for (int i = 0; i < 4; ++i) store_chunk(own + i * 32, sigmoids_of<T>(own[i * 32]));
  }
}

// `deposit_rows` in fewer instructions, but more registers.
template <class T, int kRows, int kWidth>
ORTOPS_DEVICE void deposit_matrices(const float (&output)[kWidth / 8][4],
                                    Tile<kRows, kWidth>& target, int first_row) {
  uint32_t pairs[kWidth / 16][4];
  Softmax<T, kWidth>::narrow(output, pairs);
#pragma unroll
  for (int k = 0; k < kWidth / 16; ++k)
    ptx::store_matrices(matrix_row(target, first_row, k), pairs[k]);
}

}  // namespace ortops::cuda
