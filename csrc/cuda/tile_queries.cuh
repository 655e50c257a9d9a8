// How a warp brings its rows of Q into a tile: `copy_queries`, and then `QueryTransform::finish`.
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

// kLanes lanes take a head's parts from `first_part` on. Making one loads the norm's weights. The
// latent kernel has no gathered angles.
template <class T, int kLanes, bool kLatent = false>
class QueryTransform {
 public:
  ORTOPS_DEVICE explicit QueryTransform(const Job& p, int first_part = 0)
      : p_(p),
        lane_(ptx::keep(lane_index()) % 32),
        transform_(p, p.query_norm, first_part + lane_ % kLanes, kLanes) {}

  // Normalizes and rotates kCount rows in place: kTogether heads of one token at a time, or twice
  // as many tokens. It waits for the warp's copies, and calls `on_landing` when they are in.
  template <int kCount, int kTogether = 2, class Rows, class Wait = Nothing, class Hook = Nothing>
  ORTOPS_DEVICE void finish(const RowTile& tile, int first_row, Rows& rows,
                            Wait wait_for_angles = {}, Hook on_landing = {}) const {
    // The loops are rolled, since fetching this code takes longer than running it.
    const auto in_rounds = [&](auto own_rows, auto together, auto tokens) {
#pragma unroll 1
      for (int done = 0; done < kCount; done += kAtOnce * own_rows.value) {
        const int row = first_row + done + lane_ / kLanes * own_rows.value;
        HeadPart angles[tokens.value];
        wait_for_angles();
#pragma unroll
        for (int t = 0; t < tokens.value; ++t) angles[t] = angles_of(tile, row + t);
        __syncwarp();  // or ptxas would start those loads after the wait
        ptx::wait_for_copies<0>();
        __syncwarp();
        if (done == 0) on_landing();
#pragma unroll 1
        for (int below = 0; below < own_rows.value; below += together.value)
          apply<together.value>(rows, row, below, angles);
      }
    };
    // A lane's rows are neighbours, and so often heads of one token.
    constexpr int kHeads = lesser(kCount / kAtOnce, 4), kTokens = lesser(kHeads, 2 * kTogether);
    if (kHeads == 1 || p_.group_size % kHeads == 0)
      return in_rounds(Int<kHeads>{}, Int<lesser(kHeads, kTogether)>{}, Int<1>{});
    in_rounds(Int<kTokens>{}, Int<kTokens>{}, Int<kTokens>{});
  }

 private:
  static constexpr int kAtOnce = 32 / kLanes;

  ORTOPS_DEVICE HeadPart angles_of(const RowTile& tile, int row) const {
    const Sequence& s = tile.sequence;
    const int query = place_of(p_, 0, tile.first_row + lesser(row, tile.rows - 1)).query;
    if constexpr (kLatent) {
      return transform_.angles(TableRows(p_, s, query, true));
    } else {
      return transform_.angles(p_.angles_by_token ? s.first_token + query : position_of(s, query));
    }
  }

  // To the kHeads rows that begin `below` rows under `row`.
  template <int kHeads, int kRows, int kWidth, int kTokens>
  ORTOPS_DEVICE void apply(Tile<kRows, kWidth>& rows, int row, int below,
                           const HeadPart (&angles)[kTokens]) const {
    HeadPart queries[kHeads] = {};
    const auto each_chunk = [&](auto visit) {
#pragma unroll
      for (int e = 0; e < 2 * kHeads; ++e) {
        const int channel = transform_.channel(e % 2);
        if (kLanes * kPartWidth == kWidth || channel < kWidth)
          visit(queries[e / 2].chunks[e % 2], rows.below(row, channel >> 3, below + e / 2));
      }
    };
    each_chunk([](Chunk& own, const void* at) { own = *static_cast<const Chunk*>(at); });
    transform_.normalize(queries);
    transform_.rotate(queries, angles);
    each_chunk([](const Chunk& own, void* at) { store_chunk(at, own); });
  }

  const Job& p_;
  unsigned lane_;
  HeadTransform<T> transform_;
};

}  // namespace ortops::cuda
