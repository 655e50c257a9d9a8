// How a warp brings its rows of Q into a tile: `copy_queries`, and then `transform_queries`.
// The loops are rolled, since a short prompt takes longer to fetch this code than to run it.
#pragma once

#include "cuda/common/norm_rope.cuh"
#include "cuda/common/rows.cuh"
#include "cuda/common/smem_tile.cuh"

namespace ortops::cuda {

// Starts the copy of kCount rows, from `first_row` on. Padding channels arrive as zeros.
template <int kCount, class T, int kRows, int kHeadDim>
ORTOPS_DEVICE void copy_queries(const Params& p, const RowTile& tile, int first_row,
                                Tile<T, kRows, kHeadDim>& target) {
  // Each lane finds one row, and the others ask it.
  const RowPlace place = place_in(p, tile, first_row + lane_index());
  const int token = source_of(p, tile.sequence, place.query).token;
  const size_t found = __cvta_generic_to_global(static_cast<const T*>(p.query.data) +
                                                p.query.index(token, place.head));
  // Without `keep`, these would stay in registers through the main loop, and wide heads would
  // spill.
  const unsigned lane = ptx::keep(lane_index()) % 32, chunk = lane % 8;
  __syncwarp();
#pragma unroll 1
  for (int done = 0; done < kCount; done += 8) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = i * 4 + lane / 8;
      const void* head = __cvta_global_to_generic(__shfl_sync(kAllLanes, found, done + row));
      const uint32_t to =
          target.address() + (first_row + done) * kSlabRowBytes + target.offset(row, chunk);
#pragma unroll
      for (int slab = 0; slab < target.kSlabs; ++slab) {
        ptx::copy_async(to + slab * target.kSlabBytes,
                        static_cast<const Chunk*>(head) + chunk + slab * 8,
                        (slab * 8 + chunk) * 16 < p.head_size * sizeof(T));
      }
    }
  }
  ptx::commit_copies();
}

// Waits for the warp's copies, and normalizes and rotates kCount rows in place. kLanes lanes take
// a head's parts from `first_part` on, of up to kMostRows rows at a time.
template <int kCount, int kLanes, int kMostRows, class T, int kRows, int kHeadDim>
ORTOPS_DEVICE void transform_queries(const Params& p, const RowTile& tile, int first_row,
                                     Tile<T, kRows, kHeadDim>& queries, int first_part = 0) {
  constexpr int kTeams = 32 / kLanes, kOwnRows = lesser(kCount / kTeams, kMostRows);
  if (p.rotary.pairs == 0 && !p.query_norm.weight) return ptx::wait_for_copies<0>();

  const unsigned lane = ptx::keep(lane_index()) % 32;
  const HeadTransform<T> transform(p, p.query_norm, first_part + lane % kLanes,
                                   first_part + kLanes);
  // Shared memory serves eight lanes at once. Two heads among them are four rows apart, which the
  // swizzle puts in different banks.
  int own_row = lane / greater(kLanes, 8) * kOwnRows;
  if (kLanes < 8) own_row += (own_row & ~3) + (lane & 4);

#pragma unroll 1
  for (int done = 0; done < kCount; done += kTeams * kOwnRows) {
    const int row = first_row + done + own_row;
    HeadPart cos_sin[kOwnRows], heads[kOwnRows] = {};
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const QuerySource source = source_of(p, tile.sequence, place_in(p, tile, row + i).query);
      cos_sin[i] = transform.cos_sin(TableRows(p, source));
    }
    __syncwarp();  // or ptxas would start those loads after the wait
    ptx::wait_for_copies<0>();
    __syncwarp();

    const auto for_each_chunk = [&](auto visit) {
#pragma unroll
      for (int e = 0; e < 2 * kOwnRows; ++e) {
        const int channel = transform.channel(e % 2);
        if (kLanes * kPartWidth == kHeadDim || channel < kHeadDim)
          visit(heads[e / 2].chunks[e % 2], queries.below(row, channel >> 3, e / 2));
      }
    };
    for_each_chunk([](Chunk& own, const void* at) { own = *static_cast<const Chunk*>(at); });
    if (p.query_norm.weight) {
#pragma unroll
      for (HeadPart& head : heads) transform.normalize(head);
    }
    transform.rotate(heads, cos_sin);
    for_each_chunk([](const Chunk& own, void* at) { store_chunk(at, own); });
  }
}

}  // namespace ortops::cuda
