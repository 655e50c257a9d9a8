// Stores a warp's 16 rows through shared memory and TMA. The warp can then go on at once, where
// stores from its registers would hold it until they have drained.
#pragma once

#include "cuda/common/gemm_sm80.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/ptx/tma.cuh"

namespace ortops::cuda::sm90 {

// The output as a tensor of (channel, head, token).
struct OutputMap {
  CUtensorMap map;
  bool has_boxes;  // whether 16 rows are whole queries, or a part of one
};

inline OutputMap map_output(const Params& p) {
  const int heads = lesser(p.group_size, 16);
  if (p.output_format != p.format || 16 % heads || p.group_size % heads) return {};
  const int64_t row_bytes = bytes_of(p.format, p.value_size);
  return {make_map<Half>(p.output, p.value_size, {p.heads, row_bytes, heads},
                         {kMaxPosition, row_bytes * p.heads, 16 / heads}),
          true};
}

// All 16 rows must be the tile's. `ptx::wait_for_tma_stores` must follow before the warp exits.
template <class T, int kRows, int kColumns>
ORTOPS_DEVICE void store_output_by_tma(const Params& p, const OutputMap& output,
                                       const RowTile& tile, int first_row,
                                       const float (&o)[kColumns / 8][4], const float (&factors)[2],
                                       Tile<T, kRows, kColumns>& staging) {
  const MatrixRows rows(staging, first_row + lane_index() % 16, lane_index() / 16);
  ptx::wait_for_tma_stores();
  __syncwarp();
#pragma unroll
  for (int n = 0; n < kColumns / 16; ++n) {
    uint32_t matrices[4];
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const float* pair = o[2 * n + m / 2] + m % 2 * 2;
      matrices[m] = pack<T>(pair[0] * factors[m % 2], pair[1] * factors[m % 2]);
    }
    ptx::store_matrices(rows.at(0, n), matrices);
  }
  ptx::fence_async_proxy();
  __syncwarp();
  const RowPlace place = place_in(p, tile, first_row);
  const int head = uniform(place.head), token = uniform(tile.sequence.first_token + place.query);
  if (ptx::elect_one()) {
#pragma unroll
    for (int slab = 0; slab < staging.kSlabs; ++slab) {
      ptx::tma_store(output.map, slab * staging.kSlabColumns, head, token,
                     staging.address() + staging.offset(0, slab * 8) + first_row * kSlabRowBytes);
    }
  }
  ptx::commit_tma_stores();
  __syncwarp();
}

}  // namespace ortops::cuda::sm90
