// Which items of the list in prompts.cuh each of Hopper's persistent blocks takes.
//
// As a rule, a block's first item is dealt, and it claims the others from a counter. But short
// items claim their successors as they start, and so in no useful order. A single prompt's list has
// the longest first, so its second round is dealt too, backwards. If not many items are left after
// that, all are dealt: the long ones go in pairs to some blocks, and the other blocks share the
// rest.
#pragma once

#include <algorithm>

#include "cuda/prefill/work_list.cuh"

namespace ortops::cuda {

// In keys that would take as long.
struct ItemCosts {
  int overhead;
  int least;
};

class TileScheduler {
 public:
  TileScheduler(const Params& p, const WorkList& work, int blocks, ItemCosts costs) {
    if (p.lengths.batch != 1 || work.heads_per_pass != p.kv_heads) return;
    tiles_ = tile_count(p, p.lengths.tokens, work.tile_rows);
    const int items = tiles_ * p.kv_heads;
    rounds_ = 2;
    early_ = std::clamp(items - blocks, 0, blocks);
    const bool is_triangle = p.mask.right == 0 && p.mask.left >= p.max_keys;
    if (is_triangle && items > 2 * blocks) pairs_ = count_pairs(p, items, blocks, costs);
  }

  // If the prompt has no padding.
  ORTOPS_DEVICE unsigned likely_first_item() const {
    return place() + (place() < pairs_ ? 0 : pairs_);
  }

  // The block's n-th item, from a list of so many tiles. Past the list's end, it has no more.
  ORTOPS_DEVICE unsigned take_item(unsigned n, int tiles, int* claimed) const {
    const unsigned pairs = tiles == tiles_ ? pairs_ : 0;
    if (pairs == 0 && n >= rounds_) return rounds_ * gridDim.x + atomicAdd(claimed, 1);
    const auto back_and_forth = [&](unsigned own, unsigned blocks) {
      return n * blocks + (n % 2 ? blocks - 1 - own : own);
    };
    if (place() < pairs) return n < 2 ? back_and_forth(place(), pairs) : kMaxPosition;
    return 2 * pairs + back_and_forth(place() - pairs, gridDim.x - pairs);
  }

 private:
  // The most pairs that leave the other blocks no more work than a pair, or none if that would not
  // beat a third round.
  static int count_pairs(const Params& p, int items, int blocks, ItemCosts costs) {
    const auto cost = [&](int item) {
      return p.max_keys + costs.overhead - int64_t{p.lengths.tokens} * item / items;
    };
    for (int pairs = blocks - 1; pairs > 0 && cost(2 * pairs) < 2 * cost(2 * blocks); --pairs) {
      const int64_t mean = greater<int64_t>(cost(pairs + items / 2), costs.least);
      if (ceil_div(items - 2 * pairs, blocks - pairs) * mean <= cost(0) + cost(2 * pairs))
        return pairs;
    }
    return 0;
  }

  // The first blocks start while `prepare` still runs, so they get the places with two items.
  ORTOPS_DEVICE unsigned place() const {
    return blockIdx.x - early_ + (blockIdx.x < early_ ? gridDim.x : 0);
  }

  unsigned rounds_ = 1;  // that are dealt, unless there are pairs
  unsigned early_ = 0;   // blocks that can expect a second item
  unsigned pairs_ = 0;
  int tiles_ = 0;  // that the pairs were counted for
};

}  // namespace ortops::cuda
