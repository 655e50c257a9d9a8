// How a warp brings its rows of Q into a tile.
#pragma once

#include "cuda/heads.cuh"
#include "cuda/result.cuh"
#include "cuda/tile.cuh"

namespace ortops::cuda {

struct ReadyAngles {
  ORTOPS_DEVICE bool are_ready() const { return true; }
  ORTOPS_DEVICE void wait() const {}
};

// Normalizes and rotates kCount rows of Q, from `first_row` of the tile on. kLanes lanes take the
// parts from `first_part` on, and have registers for the angles of kMostTokens tokens. Rows past
// the tile's end repeat its last ones, so that no load needs a condition of its own.
// While the previous kernel may still be gathering the angles, the norm goes first.
// The latent kernel wants only the channels that turn, and has no gathered angles.
template <class T, int kCount, int kLanes, int kMostTokens = 4, bool kLatent = false, int kRows,
          int kWidth, class Gathering = ReadyAngles>
ORTOPS_DEVICE void stage_queries(const Job& p, const RowTile& tile, int kv_head, int first_row,
                                 Tile<kRows, kWidth>& target, int first_part = 0,
                                 Gathering gathering = {}) {
  constexpr int kAtOnce = 32 / kLanes;
  const auto stage = [&](auto rows_in_flight, auto tokens) {
    constexpr int kInFlight = rows_in_flight.value, kEach = kInFlight / tokens.value;
#pragma unroll 1
    for (int done = 0; done < kCount; done += kAtOnce * kInFlight) {
      const int lane = ptx::keep(lane_index()) % 32;
      const int row = first_row + done + lane / kLanes * kInFlight;
      const HeadTransform<T> transform(p, p.query_norm, first_part + lane % kLanes, kLanes);
      const Sequence& s = tile.sequence;
      const bool is_early = !gathering.are_ready();
      HeadPart queries[kInFlight], angles[tokens.value] = {};
      int table_rows[tokens.value];
#pragma unroll
      for (int t = 0; t < tokens.value; ++t) {
        const auto [query, head] =
            place_of(p, kv_head, tile.first_row + lesser(row + t, tile.rows - kEach));
        const T* source =
            static_cast<const T*>(p.query.data) + p.query.index(s.first_token + query, head);
#pragma unroll
        for (int i = 0; i < kEach; ++i, source += p.query.head_stride)
          queries[t * kEach + i] = transform.fetch(source, 0, p.head_size);
        table_rows[t] = p.angles_by_token ? s.first_token + query : position_of(s, query);
        if constexpr (kLatent) {
          angles[t] = transform.angles(TableRows(p, s, query, true));
        } else if (!is_early) {
          angles[t] = transform.angles(table_rows[t]);
        }
      }
      transform.normalize(queries);
      if (is_early) {
        gathering.wait();
#pragma unroll
        for (int t = 0; t < tokens.value; ++t) angles[t] = transform.angles(table_rows[t]);
      }
      transform.rotate(queries, angles);
#pragma unroll
      for (int e = 0; e < 2 * kInFlight; ++e) {
        const int i = e / 2, channel = transform.channel(e % 2);
        if (kLatent ? transform.turns() : kLanes * kPartWidth == kWidth || channel < kWidth)
          store_chunk(target.at(row + i, channel >> 3), queries[i].chunks[e % 2]);
      }
    }
  };
  // A lane's rows are neighbours, and so often heads of one token.
  constexpr int kHeads = lesser(kCount / kAtOnce, 4), kTokens = lesser(kHeads, kMostTokens);
  if (kHeads == 1 || p.group_size % kHeads == 0) return stage(Int<kHeads>{}, Int<1>{});
  stage(Int<kTokens>{}, Int<kTokens>{});
}

}  // namespace ortops::cuda
