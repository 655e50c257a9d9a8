// The tile scheduler: which pieces of the work list each persistent block takes.
//
// As a rule a block's first is fixed, and it takes the others from a counter. But a short tile asks
// for its successor as soon as it starts, and so in no useful order. A single sequence's list has
// the longest tiles first, so its second round is fixed too, backwards.
#pragma once

#include <algorithm>

#include "cuda/prefill/sm90/block.cuh"
#include "cuda/prefill/work_list.cuh"

namespace ortops::cuda::sm90 {

class TileScheduler {
 public:
  TileScheduler(const Params& p, const WorkList& work, int column_slices, int blocks) {
    if (p.lengths.batch != 1 || work.heads_per_pass != p.kv_heads) return;
    const int pieces = tile_count(p, p.lengths.tokens, work.tile_rows) * p.kv_heads * column_slices;
    fixed_rounds_ = 2;
    second_round_ = std::clamp(pieces - blocks, 0, blocks);
  }

  // The first work tile, as far as it can be told before the list is made: the list begins with the
  // first sequence's tiles, if that is a prompt. No rows means no guess.
  template <class Block>
  ORTOPS_DEVICE WorkTile guess_first_tile(const Block& block) const {
    const Params& p = block.p;
    ptx::drop_stale_lines();
    if (p.lengths.batch == 0 || p.query_sources) return {};
    const Sequence s = read_lengths(p, 0);
    const int rows = block.work.tile_rows;
    const WorkIndex at = work_index(block.work, first_index() / Block::column_slices(p),
                                    tile_count(p, s.queries, rows));
    if (at.kv_head >= p.kv_heads) return {};
    WorkTile tile{nth_tile(p, s, rows, at.tile)};
    tile.kv_head = at.kv_head;
    return tile;
  }

  // One warp runs this, and hands the work tiles to the others.
  template <class Block>
  ORTOPS_DEVICE void run(const Block& block) const {
    const auto& [p, work, tiles, barriers] = block;
    const unsigned slices = Block::column_slices(p);
    const int count = wait_for_list(work, first_index() / slices);
    for (unsigned n = 0;; ++n) {
      WorkTile& tile = barriers.work_tiles[n];
      barriers.work.producer_acquire(n);
      if (lane_index() == 0) {
        const unsigned index = nth_index(n, &work.counters->taken);
        tile = work_tile(work, index / slices, count);
        tile.first_column = index % slices * kMostColumns;
        barriers.work.full_barrier(n).arrive();
      }
      __syncwarp();
      if (tile.kv_head >= p.kv_heads) return;
      if (!Block::kHasQueryProducer && n > 0) prefetch_queries(p, tile);
      barriers.nearly_loaded.wait(n);
      __syncwarp();
    }
  }

 private:
  // The first blocks start while the append still runs, so they get the places with two tiles.
  ORTOPS_DEVICE unsigned first_index() const {
    return blockIdx.x - second_round_ + (blockIdx.x < second_round_ ? gridDim.x : 0);
  }

  ORTOPS_DEVICE unsigned nth_index(unsigned n, int* taken) const {
    if (n >= fixed_rounds_) return fixed_rounds_ * gridDim.x + atomicAdd(taken, 1);
    return n == 0 ? first_index() : 2 * gridDim.x - 1 - first_index();
  }

  // Returns the list's length. The other lanes read the likely first tile, which brings it to L1.
  ORTOPS_DEVICE static int wait_for_list(const WorkList& work, unsigned first_index) {
    constexpr unsigned kWords = sizeof(WorkTile) / sizeof(int);
    const int likely = lesser<int>(first_index / work.heads_per_pass, work.max_tiles - 1);
    const int* word = reinterpret_cast<const int*>(work.tiles + ptx::keep(likely)) +
                      lesser<unsigned>(31 - lane_index(), kWords - 1);
    if (lane_index() == 0) word = &work.counters->tiles;
    ptx::begin_kernel();
    return uniform(*word);
  }

  // For consumers that bring their own Q.
  ORTOPS_DEVICE static void prefetch_queries(const Params& p, const RowTile& tile) {
    const int bytes = p.query_format == p.format ? 2 : 1;
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows; row += 32) {
      const RowPlace place = place_in(p, tile, row);
      const int64_t first =
          p.query.index(source_of(p, tile.sequence, place.query).token, place.head);
      const uint8_t* head = static_cast<const uint8_t*>(p.query.data) + first * bytes;
#pragma unroll 1
      for (int byte = 0; byte < p.head_size * bytes; byte += 128) ptx::prefetch_line(head + byte);
    }
  }

  unsigned fixed_rounds_ = 1;
  unsigned second_round_ = 0;  // the blocks that can expect a second tile
};

}  // namespace ortops::cuda::sm90
