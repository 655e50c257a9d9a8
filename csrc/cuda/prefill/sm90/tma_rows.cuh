// One warp moves a warpgroup's 64 rows between a tile of their own and an array of heads, with
// TMA.
//
// A box takes the same heads of each of its tokens. So one long box has the tokens that are whole
// wherever the rows begin, and short ones have the rest. Groups of 2^k heads need only one box.
#pragma once

#include <numeric>

#include "cuda/common/rows.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/ptx/tma.cuh"

namespace ortops::cuda {

class RowMover {
 public:
  static constexpr int kRows = 64;

  RowMover() = default;

  RowMover(const Params& p, const Tokens& array, int width) {
    const auto map = [&](int heads, int tokens) {
      return make_map(array.data, width, {p.heads, array.head_stride * 2, heads},
                      {p.lengths.tokens, array.token_stride * 2, tokens});
    };
    short_rows_ = std::gcd(p.group_size, kRows);
    const int tokens = (kRows + short_rows_) / p.group_size - 1;
    long_rows_ = tokens > 0 ? tokens * p.group_size : kRows + 1;
    if (long_rows_ <= kRows) long_ = map(p.group_size, tokens);
    if (long_rows_ != kRows) short_ = map(short_rows_, 1);
  }

  ORTOPS_DEVICE void prefetch_maps() const {
    if (long_rows_ <= kRows) ptx::prefetch_map(long_);
    if (long_rows_ != kRows) ptx::prefetch_map(short_);
  }

  // Counts as one arrival at `landed`. Rows past the end of `tile` get anything.
  template <int kHeadDim, class Target>
  ORTOPS_DEVICE void load(const Params& p, const RowTile& tile, int kv_head, int first_row,
                          Target& target, ptx::Barrier& landed) const {
    if (ptx::is_elected()) landed.arrive_expecting(kRows * kHeadDim * 2);
    each_box<kHeadDim>(p, tile, kv_head, first_row, target,
                       [&](auto&&... box) { ptx::tma_load</*kReadOnce=*/true>(box..., landed); });
  }

  // `tile` must have all the rows. Returns when `source` has been read.
  template <int kHeadDim, class Source>
  ORTOPS_DEVICE void store(const Params& p, const RowTile& tile, int kv_head, int first_row,
                           const Source& source) const {
    each_box<kHeadDim>(p, tile, kv_head, first_row, source,
                       [&](auto&&... box) { ptx::tma_store(box...); });
    ptx::finish_reading_boxes();
    __syncwarp();
  }

 private:
  // TMA takes uniform operands. Others would cost a loop for each box and slab.
  template <int kHeadDim, class Rows, class Move>
  ORTOPS_DEVICE void each_box(const Params& p, const RowTile& tile, int kv_head, int first_row,
                              const Rows& rows, Move move) const {
    const int first_token = uniform(tile.sequence.first_token), above = uniform(tile.first_row);
    kv_head = uniform(kv_head);
#pragma unroll 1
    for (int row = first_row; row < first_row + kRows;) {
      const auto [query, head] = place_of(p, kv_head, above + row);
      const bool is_long = head == kv_head * p.group_size && row + long_rows_ <= first_row + kRows;
      if (ptx::is_elected()) {
#pragma unroll
        for (int slab = 0; slab < kHeadDim / kSlabWidth; ++slab) {
          move(rows.address() + slab * rows.kSlabBytes + (row - first_row) * kSlabRowBytes,
               is_long ? long_ : short_, slab * kSlabWidth, head, first_token + query);
        }
      }
      row += is_long ? long_rows_ : short_rows_;
    }
  }

  CUtensorMap long_{}, short_{};
  int long_rows_ = 0;  // more than there are, if no token is sure to be whole
  int short_rows_ = 0;
};

}  // namespace ortops::cuda
