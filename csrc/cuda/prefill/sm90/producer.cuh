// The producers: a warp that loads K, one that loads V, and the warpgroup that prepares the next Q.
#pragma once

#include "cuda/common/tma_loader.cuh"
#include "cuda/prefill/sm90/block.cuh"

namespace ortops::cuda::sm90 {

template <class Block>
ORTOPS_DEVICE void produce_keys(const Block& block, const CacheMap& cache) {
  // The next work tile is fetched when this one has so many blocks left to load. The consumers are
  // a pipeline further behind, which leaves time for the next Q.
  constexpr int kLead = (Block::kHasQueryProducer ? 8 : 5) - Block::kStages, kKeys = Block::kKeys;
  const Params& p = block.p;
  auto& barriers = block.barriers;
  unsigned state = 0;
  block.for_each_work_tile([&](const WorkTile& tile, unsigned) {
    const KeyRange in_use = keys_in_use(p, tile.sequence);
    for (KeyBlocks keys = block.key_blocks(tile.keys); keys; ++keys, ++state) {
      const TmaLoad<kKeys> load(p, cache, tile.sequence, tile.first_slot, in_use, keys.first_key());
      barriers.keys.producer_acquire(state);
      if (lane_index() == 0) barriers.visible[state] = load.visible;
      load.start(cache, block.tiles.keys[state], tile.kv_head, 0,
                 barriers.keys.full_barrier(state));

      const int due = greater(tile.keys.end - 1 - kLead * kKeys, tile.keys.begin);
      if (lane_index() == 0 && unsigned(due - keys.first_key()) < kKeys)
        barriers.nearly_loaded.arrive();
      if (state > 0) continue;
      barriers.keys.consumer_wait(0);
      if (lane_index() == 0) barriers.first_keys.arrive();
    }
  });
}

template <class Block>
ORTOPS_DEVICE void produce_values(const Block& block, const CacheMap& cache) {
  const Params& p = block.p;
  auto& barriers = block.barriers;
  unsigned state = 0, edges = 0;
  block.for_each_work_tile([&](const WorkTile& tile, unsigned) {
    const KeyRange in_use = keys_in_use(p, tile.sequence);
    for (KeyBlocks keys = block.key_blocks(tile.keys); keys; ++keys, ++state) {
      auto& target = block.tiles.values[state];
      ptx::Barrier& full = barriers.values.full_barrier(state);
      const auto acquire = [&] {
        barriers.values.producer_acquire(state);
        if (state == 0) barriers.first_keys.wait(0);
      };
      if constexpr (Block::kIsFp8) {  // the copy is transposed, and has zeros for hidden keys
        acquire();
        if (lane_index() > 0) continue;
        full.arrive_expecting(sizeof(target));
        // Rows that see no key get a block that was never copied, and so one from outside the
        // tensor.
        const int slot =
            tile.keys.size() ? tile.first_slot + keys.first_key() : block.work.scratch_slots;
        ptx::tma_load<false>(target.address(), cache.map, 0, 0,
                             slot / Block::kKeys * p.kv_heads + tile.kv_head, full.address());
      } else {
        const TmaLoad<Block::kKeys> load(p, cache, tile.sequence, tile.first_slot, in_use,
                                         keys.first_key());
        const bool is_edge = !load.visible.all();
        acquire();
        load.start(cache, target, tile.kv_head, tile.first_column,
                   is_edge ? barriers.edge_landed : full);
        if (!is_edge) continue;
        barriers.edge_landed.wait(edges++);
        zero_hidden_rows(target, load.visible);
        __syncwarp();
        if (lane_index() == 0) full.arrive();
      }
    }
  });
}

// Each warp has 32 rows. The first Q is left to the consumers, which have nothing else to do then.
template <class Block>
ORTOPS_DEVICE void produce_queries(const Block& block, int first_row) {
  auto& queries = block.barriers.queries;
  block.for_each_work_tile([&](const WorkTile& tile, unsigned n) {
    queries.producer_acquire(n);
    if (n > 0) {
      block.template start_queries<32>(tile, first_row, n);
      block.template finish_queries<32, 2>(tile, first_row, n);
    }
    queries.full_barrier(n).arrive();
  });
}

}  // namespace ortops::cuda::sm90
