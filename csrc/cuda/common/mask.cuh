// The mask of attention/mask.h, for scores in MMA accumulators. A warp has 16 rows. Lane 4g+t holds
// rows g and g+8, and of each 8 keys the keys 2t and 2t+1.
#pragma once

#include "cuda/common/rows.cuh"

namespace ortops::cuda {

// The lane's row number i, which is 0 or 1.
ORTOPS_DEVICE int lane_row(int first_row, int i) { return first_row + lane_index() / 4 + 8 * i; }

// Calls visit(value, i, column relative to the lane's first) for the lane's part of an accumulator.
template <int kBlocks, class Visit>
ORTOPS_DEVICE void for_each_element(float (&c)[kBlocks][4], Visit visit) {
#pragma unroll
  for (int e = 0; e < kBlocks * 4; ++e) visit(c[e / 4][e % 4], e / 2 % 2, e / 4 * 8 + e % 2);
}

// A bit for each key of a block: it is clear if the key is hidden from every row.
template <int kKeys>
struct alignas(16) KeyBits {
  static constexpr int kWords = ceil_div(kKeys, 32);
  uint32_t words[kWords];

  ORTOPS_DEVICE bool all() const {
    uint32_t common = kKeys % 32 ? words[kWords - 1] | ~0u << kKeys % 32 : words[kWords - 1];
#pragma unroll
    for (int w = 0; w < kWords - 1; ++w) common &= words[w];
    return common == ~0u;
  }
};

// Of the `visible` that its methods get, only the first lane's counts.
template <int kKeys>
class RowMask {
 public:
  ORTOPS_DEVICE RowMask(const Params& p, const RowTile& tile, int first_row) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      seen_[i] = visible_keys(p, tile.sequence, place_in(p, tile, lane_row(first_row, i)).query);
  }

  ORTOPS_DEVICE bool hides_nothing(int first_key, const KeyBits<kKeys>& visible) const {
    const bool inside = KeyRange{seen_[1].begin, seen_[0].end}.covers(first_key, kKeys);
    return __all_sync(kAllLanes, inside && (lane_index() > 0 || visible.all()));
  }

  ORTOPS_DEVICE void apply(float (&scores)[kKeys / 8][4], int first_key,
                           const KeyBits<kKeys>& visible) const {
    if (hides_nothing(first_key, visible)) return;
    uint32_t bits[2][KeyBits<kKeys>::kWords];
#pragma unroll
    for (int e = 0; e < 2 * KeyBits<kKeys>::kWords; ++e) {
      const int i = e % 2, w = e / 2;
      const auto from = [&](int key) {
        return __funnelshift_lc(0, ~0u, max(key - first_key - 32 * w, 0));
      };
      const uint32_t shown = uniform(visible.words[w]);
      bits[i][w] = (shown & from(seen_[i].begin) & ~from(seen_[i].end)) >> lane_index() % 4 * 2;
    }
    for_each_element(scores, [&](float& score, int i, int key) {
      if (!(bits[i][key / 32] >> key % 32 & 1)) score = -INFINITY;
    });
  }

 private:
  KeyRange seen_[2];
};

}  // namespace ortops::cuda
