// How a warp on Hopper takes 16 rows from an accumulator to a tile, through a gate in a tile.
#pragma once

#include "cuda/prefill/epilogue.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ortops::cuda {

// What a lane gives to ldmatrix or stmatrix for channels 16k.. of the rows from `first_row` on.
template <int kRows, int kHeadDim>
ORTOPS_DEVICE uint32_t matrix_row(const Tile<kRows, kHeadDim>& tile, int first_row, int k) {
  return tile.address() + tile.offset(first_row + lane_index() % 16, 2 * k + lane_index() / 16);
}

// Stores channels 16k.. of the output. `finish(pair, e)` gives a lane's e-th pair its last change,
// and that pair is in the lane's row e % 2.
template <class T, int kBlocks, class Target, class Finish>
ORTOPS_DEVICE void deposit_step(const float (&output)[kBlocks][4], int k, Target& target,
                                int first_row, Finish finish) {
  uint32_t pairs[4];
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const float (&block)[4] = output[2 * k + e / 2];
    const float2 pair = finish(float2{block[e % 2 * 2], block[e % 2 * 2 + 1]}, e);
    pairs[e] = pack<T>(pair.x, pair.y);
  }
  ptx::store_matrices(matrix_row(target, first_row, k), pairs);
}

// `deposit_rows` in fewer instructions.
template <class T, int kBlocks, class Target>
ORTOPS_DEVICE void deposit_matrices(const float (&output)[kBlocks][4], const float (&factors)[2],
                                    Target& target, int first_row) {
#pragma unroll
  for (int k = 0; k < kBlocks / 2; ++k) {
    deposit_step<T>(output, k, target, first_row, [&](float2 pair, int e) {
      return float2{pair.x * factors[e % 2], pair.y * factors[e % 2]};
    });
  }
}

// The same through the gate that lies in `target`. tanh sets the pace, so the stores go between.
template <class T, int kBlocks, class Target, class Wait>
ORTOPS_DEVICE void deposit_gated(const float (&output)[kBlocks][4], const float (&factors)[2],
                                 Target& target, int first_row, Wait wait_for_output) {
  constexpr int kSteps = kBlocks / 2, kAhead = kSteps == 8 ? 8 : 4;  // as registers allow
  uint32_t gates[kSteps][4];
  const auto load = [&](int k) { ptx::load_matrices(gates[k], matrix_row(target, first_row, k)); };
#pragma unroll
  for (int k = 0; k < kAhead; ++k) load(k);
  wait_for_output();
#pragma unroll
  for (int k = 0; k < kSteps; ++k) {
    if (k + kAhead < kSteps) load(k + kAhead);
    deposit_step<T>(output, k, target, first_row, [&](float2 pair, int e) {
      const float2 halves = halves_of<T>(gates[k][e]);
      return float2{pair.x * scaled_sigmoid(halves.x, factors[e % 2]),
                    pair.y * scaled_sigmoid(halves.y, factors[e % 2])};
    });
  }
}

// Waits for the warp's copies, and replaces the 16 rows from `first_row` on with their sigmoids.
template <class T, int kRows, int kHeadDim>
ORTOPS_DEVICE void squash_rows(Tile<kRows, kHeadDim>& gate, int first_row) {
  ptx::finish_copies();
  __syncwarp();
  Chunk* own = reinterpret_cast<Chunk*>(gate.bytes + first_row * kSlabRowBytes) + lane_index();
#pragma unroll 1
  for (int slab = 0; slab < gate.kSlabs; ++slab, own += gate.kSlabBytes / sizeof(Chunk)) {
#pragma unroll 2
    for (int i = 0; i < 4; ++i) store_chunk(own + i * 32, sigmoids_of<T>(own[i * 32]));
  }
}

}  // namespace ortops::cuda
