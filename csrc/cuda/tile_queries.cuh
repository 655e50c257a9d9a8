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
  ptx::commit_copies();
}

// Waits for the warp's copies, and normalizes and rotates its rows in place. kLanes lanes take the
// parts from `first_part` on: of kTogether heads of one token at a time, or of twice as many
// tokens. The latent kernel has no gathered angles.
template <class T, int kCount, int kLanes, int kTogether = 2, bool kLatent = false, int kRows,
          int kWidth, class Wait = Nothing>
ORTOPS_DEVICE void finish_queries(const Job& p, const RowTile& tile, int first_row,
                                  Tile<kRows, kWidth>& rows, int first_part = 0,
                                  Wait wait_for_angles = {}) {
  constexpr int kAtOnce = 32 / kLanes;
  const Sequence& s = tile.sequence;
  const unsigned lane = ptx::keep(lane_index()) % 32;
  const HeadTransform<T> transform(p, p.query_norm, first_part + lane % kLanes, kLanes);

  const auto angles_of = [&](int row) {
    const int query = place_of(p, 0, tile.first_row + lesser(row, tile.rows - 1)).query;
    if constexpr (kLatent) {
      return transform.angles(TableRows(p, s, query, true));
    } else {
      return transform.angles(p.angles_by_token ? s.first_token + query : position_of(s, query));
    }
  };
  // The loops are rolled, since fetching this code takes longer than running it.
  const auto finish = [&](auto own_rows, auto together, auto tokens) {
#pragma unroll 1
    for (int done = 0; done < kCount; done += kAtOnce * own_rows.value) {
      const int row = first_row + done + lane / kLanes * own_rows.value;
      HeadPart angles[tokens.value];
      wait_for_angles();
#pragma unroll
      for (int t = 0; t < tokens.value; ++t) angles[t] = angles_of(row + t);
      __syncwarp();  // or ptxas would start those loads after the wait
      ptx::wait_for_copies<0>();
      __syncwarp();
#pragma unroll 1
      for (int first = 0; first < own_rows.value; first += together.value) {
        HeadPart queries[together.value] = {};
        const auto each_chunk = [&](auto visit) {
#pragma unroll
          for (int e = 0; e < 2 * together.value; ++e) {
            const int channel = transform.channel(e % 2);
            if (kLanes * kPartWidth == kWidth || channel < kWidth)
              visit(queries[e / 2].chunks[e % 2], rows.below(row, channel >> 3, first + e / 2));
          }
        };
        each_chunk([](Chunk& own, const void* at) { own = *static_cast<const Chunk*>(at); });
        transform.normalize(queries);
        transform.rotate(queries, angles);
        each_chunk([](const Chunk& own, void* at) { store_chunk(at, own); });
      }
    }
  };
  // A lane's rows are neighbours, and so often heads of one token.
  constexpr int kHeads = lesser(kCount / kAtOnce, 4), kTokens = lesser(kHeads, 2 * kTogether);
  if (kHeads == 1 || p.group_size % kHeads == 0)
    return finish(Int<kHeads>{}, Int<lesser(kHeads, kTogether)>{}, Int<1>{});
  finish(Int<kTokens>{}, Int<kTokens>{}, Int<kTokens>{});
}

}  // namespace ortops::cuda
