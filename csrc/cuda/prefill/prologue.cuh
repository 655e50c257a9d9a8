// How a warp brings its rows of Q into a tile: `copy_queries`, and then `QueryTransform::finish`.
#pragma once

#include <utility>

#include "cuda/common/norm_rope.cuh"
#include "cuda/prefill/tile_rows.cuh"

namespace ortops::cuda {

template <int kCount, int kRows, int kHeadDim>
ORTOPS_DEVICE void copy_queries(const Params& p, const RowTile& tile, int kv_head, int first_row,
                                Tile<kRows, kHeadDim>& target) {
  copy_rows<kCount>(RowPlaces(p, p.query, tile, kv_head, first_row), p.head_size, first_row,
                    target);
  ptx::commit_copies();
}

// kLanes lanes take a head's parts from `first_part` on, kOwnParts each. Making one loads the
// norm's weights. The latent kernel has no gathered angles.
template <class T, int kLanes, int kOwnParts = 1, bool kMla = false>
class QueryTransform {
 public:
  ORTOPS_DEVICE explicit QueryTransform(const Params& p, int first_part = 0)
      : QueryTransform(p, first_part, std::make_integer_sequence<int, kOwnParts>{}) {}

  // Normalizes and rotates kCount rows in place: kTogether heads of one token at a time, or twice
  // as many tokens, or with several own parts one head. It waits for the warp's copies, and calls
  // `on_landing` when they are in.
  template <int kCount, int kTogether = 2, class Rows, class Wait = Nothing, class Hook = Nothing>
  ORTOPS_DEVICE void finish(const RowTile& tile, int first_row, Rows& rows,
                            Wait wait_for_angles = {}, Hook on_landing = {}) const {
    // The loops are rolled, since fetching this code takes longer than running it.
    const auto in_rounds = [&](int own_rows, auto together, auto tokens) {
#pragma unroll 1
      for (int done = 0; done < kCount; done += kAtOnce * own_rows) {
        const int row = first_row + done + first_own_row(own_rows);
        HeadPart cos_sin[kOwnParts][tokens.value];
        wait_for_angles();
#pragma unroll
        for (int t = 0; t < tokens.value; ++t) {
          const auto table_rows = table_rows_of(tile, row + t);
          each_part([&](int j) { cos_sin[j][t] = parts_[j].cos_sin(table_rows); });
        }
        __syncwarp();  // or ptxas would start those loads after the wait
        ptx::wait_for_copies<0>();
        __syncwarp();
        if (done == 0) on_landing();
#pragma unroll 1
        for (int below = 0; below < own_rows; below += together.value)
          apply<together.value>(rows, row, below, cos_sin);
      }
    };
    // A lane's rows are neighbours, and so often heads of one token.
    constexpr int kHeads = lesser(kCount / kAtOnce, 4), kTokens = lesser(kHeads, 2 * kTogether);
    const bool share_angles = kHeads == 1 || p_.group_size % kHeads == 0;
    if constexpr (kOwnParts > 1) {
      in_rounds(share_angles ? kHeads : 1, Int<1>{}, Int<1>{});
    } else if (share_angles) {
      in_rounds(kHeads, Int<lesser(kHeads, kTogether)>{}, Int<1>{});
    } else {
      in_rounds(kTokens, Int<kTokens>{}, Int<kTokens>{});
    }
  }

 private:
  static constexpr int kAtOnce = 32 / kLanes, kParts = kLanes * kOwnParts;

  template <int... kPart>
  ORTOPS_DEVICE QueryTransform(const Params& p, int first_part,
                               std::integer_sequence<int, kPart...>)
      : p_(p),
        lane_(ptx::keep(lane_index()) % 32),
        parts_{{p, p.query_norm, int(first_part + kPart * kLanes + lane_ % kLanes),
                first_part + kParts}...} {}

  template <class Visit>
  ORTOPS_DEVICE static void each_part(Visit visit) {
#pragma unroll
    for (int j = 0; j < kOwnParts; ++j) visit(j);
  }

  // Shared memory serves eight lanes at once. Two heads among them are four rows apart, which the
  // swizzle puts in different banks.
  ORTOPS_DEVICE int first_own_row(int own_rows) const {
    const int row = lane_ / greater(kLanes, 8) * own_rows;
    return kLanes >= 8 ? row : row + (row & ~3) + (lane_ & 4);
  }

  ORTOPS_DEVICE auto table_rows_of(const RowTile& tile, int row) const {
    const Sequence& s = tile.sequence;
    const int query = place_of(p_, 0, tile.first_row + lesser(row, tile.rows - 1)).query;
    if constexpr (kMla) {
      return TableRows(p_, s, query, true);
    } else {
      return p_.angles_by_token ? s.first_token + query : position_of(s, query);
    }
  }

  // To the kHeads rows that begin `below` rows under `row`.
  template <int kHeads, int kRows, int kHeadDim, int kTokens>
  ORTOPS_DEVICE void apply(Tile<kRows, kHeadDim>& rows, int row, int below,
                           const HeadPart (&cos_sin)[kOwnParts][kTokens]) const {
    HeadPart queries[kOwnParts][kHeads] = {};
    const auto each_chunk = [&](auto visit) {
      each_part([&](int j) {
#pragma unroll
        for (int e = 0; e < 2 * kHeads; ++e) {
          const int channel = parts_[j].channel(e % 2);
          if (kParts * kPartWidth == kHeadDim || channel < kHeadDim)
            visit(queries[j][e / 2].chunks[e % 2], rows.below(row, channel >> 3, below + e / 2));
        }
      });
    };
    each_chunk([](Chunk& own, const void* at) { own = *static_cast<const Chunk*>(at); });
    if (p_.query_norm.weight) {
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        HeadTransform<T>::template normalize<kOwnParts>(
            parts_, kLanes, [&](int j) -> HeadPart& { return queries[j][h]; });
      }
    }
    each_part([&](int j) { parts_[j].rotate(queries[j], cos_sin[j]); });
    each_chunk([](const Chunk& own, void* at) { store_chunk(at, own); });
  }

  const Params& p_;
  unsigned lane_;
  HeadTransform<T> parts_[kOwnParts];
};

}  // namespace ortops::cuda
