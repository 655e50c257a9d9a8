// How a warp brings its rows of Q into a tile: `copy_queries`, and then `finish_queries`.
#pragma once

#include "cuda/heads.cuh"
#include "cuda/tile_rows.cuh"

namespace ortops::cuda {

template <int kCount, int kRows, int kWidth>
ORTOPS_DEVICE void copy_queries(const Job& p, const RowTile& tile, int kv_head, int first_row,
                                Tile<kRows, kWidth>& target) {
  copy_rows<kCount>(RowPlaces(p, p.query, tile, kv_head, first_row), p.head_size, first_row,
                    target);
}

// Waits for the warp's copies, and normalizes and rotates its rows in place. kLanes lanes take the
// parts from `first_part` on, and have registers for the angles of kMostTokens tokens.
// The latent kernel has no gathered angles.
template <class T, int kCount, int kLanes, int kMostTokens = 4, bool kLatent = false, int kRows,
          int kWidth, class Wait = Nothing>
ORTOPS_DEVICE void finish_queries(const Job& p, const RowTile& tile, int first_row,
                                  Tile<kRows, kWidth>& rows, int first_part = 0,
                                  Wait wait_for_angles = {}) {
  constexpr int kAtOnce = 32 / kLanes;
  const auto finish = [&](auto rows_at_once, auto tokens) {
    constexpr int kOwn = rows_at_once.value;
#pragma unroll 1
    for (int done = 0; done < kCount; done += kAtOnce * kOwn) {
      const int lane = ptx::keep(lane_index()) % 32;
      const int row = first_row + done + lane / kLanes * kOwn;
      const HeadTransform<T> transform(p, p.query_norm, first_part + lane % kLanes, kLanes);
      const Sequence& s = tile.sequence;
      HeadPart queries[kOwn] = {}, angles[tokens.value];
      const auto each_chunk = [&](auto visit) {
#pragma unroll
        for (int e = 0; e < 2 * kOwn; ++e) {
          const int channel = transform.channel(e % 2);
          if (kLanes * kPartWidth == kWidth || channel < kWidth)
            visit(queries[e / 2].chunks[e % 2], rows.at(row + e / 2, channel >> 3));
        }
      };

      wait_for_angles();
#pragma unroll
      for (int t = 0; t < tokens.value; ++t) {
        const int query = place_of(p, 0, tile.first_row + lesser(row + t, tile.rows - 1)).query;
        if constexpr (kLatent) {
          angles[t] = transform.angles(TableRows(p, s, query, true));
        } else {
          angles[t] =
              transform.angles(p.angles_by_token ? s.first_token + query : position_of(s, query));
        }
      }
      ptx::wait_for_copies<0>();
      __syncwarp();
      each_chunk([](Chunk& own, const void* at) { own = *static_cast<const Chunk*>(at); });
      transform.normalize(queries);
      transform.rotate(queries, angles);
      each_chunk([](const Chunk& own, void* at) { store_chunk(at, own); });
    }
  };
  // A lane's rows are neighbours, and so often heads of one token.
  constexpr int kHeads = lesser(kCount / kAtOnce, 4), kTokens = lesser(kHeads, kMostTokens);
  if (kHeads == 1 || p.group_size % kHeads == 0) return finish(Int<kHeads>{}, Int<1>{});
  finish(Int<kTokens>{}, Int<kTokens>{});
}

}  // namespace ortops::cuda
