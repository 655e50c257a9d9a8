// The warps of prefill_sm90.cu that serve the math: the claimer, the loaders, the mover and the
// porters.
#pragma once

#include "cuda/common/tma_loader.cuh"
#include "cuda/prefill/epilogue.cuh"
#include "cuda/prefill/sm90/block.cuh"

namespace ortops::cuda {

struct Movers {
  RowMover gate, output;
};

template <class Block>
struct Producer : Block {
  using T = typename Block::T;
  using Block::is_whole, Block::first_key_of, Block::end_of, Block::output_tile,
      Block::wait_for_claim, Block::for_each_claim;
  using Block::kIsShort, Block::kHasQueryProducer, Block::kHasMover, Block::kBorrowsStages,
      Block::kHeadDim, Block::kValueDim, Block::kKeys, Block::kGroups;
  using Block::p, Block::work, Block::scheduler, Block::tiles, Block::barriers;

  static constexpr bool kPrefetchesRows = !kHasQueryProducer && !kIsShort;  // for the math warps
  // An item is claimed when the one before has this many tiles left to load; the math has a ring
  // more. Any later, and its Q would compete for memory with that one's gate.
  static constexpr int kLeadTiles = (kHasQueryProducer ? 8 : 5) - Block::kStages;

  static Movers make_movers(const Params& p) {
    Movers movers;
    if (kHasMover && p.gate.data) movers.gate = RowMover(p, p.gate, p.value_size);
    if (kHasMover) movers.output = RowMover(p, output_of(p), p.value_size);
    return movers;
  }

  // Waits for the list. Beside the count, the other lanes read the likely first tile, which brings
  // it to L1.
  ORTOPS_DEVICE int wait_for_tile_count() const {
    constexpr unsigned kWords = sizeof(WorkTile) / sizeof(int);
    const int likely =
        lesser<int>(scheduler.likely_first_item() / work.heads_per_pass, work.max_tiles - 1);
    const int* word = reinterpret_cast<const int*>(work.tiles + ptx::keep(likely)) +
                      lesser<unsigned>(31 - lane_index(), kWords - 1);
    if (lane_index() == 0) word = &work.counters->tiles;
    ptx::begin_kernel();
    return uniform(*word);
  }

  ORTOPS_DEVICE void claim_items() {
    const int count = wait_for_tile_count();
    for (unsigned n = 0;; ++n) {
      Assignment& claim = barriers.claims[n];
      barriers.claimed.producer_acquire(n);
      if (lane_index() == 0) {
        const WorkIndex item =
            work_index(work, scheduler.take_item(n, count, &work.counters->claimed), count);
        claim = {work.tiles[item.tile], item.kv_head};
        barriers.claimed.full_barrier(n).arrive();
      }
      __syncwarp();
      if (claim.kv_head >= p.kv_heads) return;
      if (kPrefetchesRows && n > 0) prefetch_queries(claim);
      barriers.nearly_loaded.wait(n);
      __syncwarp();
    }
  }

  ORTOPS_DEVICE void prefetch_queries(const Assignment& claim) {
    const RowTile& tile = claim.tile;
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows; row += 32) {
      const RowPlace place = place_of(p, claim.kv_head, tile.first_row + row);
      const T* head = static_cast<const T*>(p.query.data) +
                      p.query.index(tile.sequence.first_token + place.query, place.head);
#pragma unroll
      for (int slab = 0; slab < kHeadDim; slab += kSlabWidth) {
        if (slab < p.head_size) ptx::prefetch_line(head + slab);
      }
    }
  }

  ORTOPS_DEVICE void lend_stage(int group, unsigned use) {
    barriers.keys.producer_acquire(use);
    __syncwarp();
    if (lane_index() > 0) return;
    barriers.keys.full_barrier(use).arrive();  // keeps the phases in step
    barriers.lent[group].arrive();
  }

  ORTOPS_DEVICE void load_keys(const CacheMap& cache) {
    unsigned use = 0;
    for_each_claim([&](const Assignment& claim, unsigned) {
      const Sequence& s = claim.tile.sequence;
      const KeyRange in_use = keys_in_use(p, s);
      for (int key = first_key_of(claim.tile); key < end_of(claim.tile); key += kKeys, ++use) {
        const TmaLoad<kKeys> load(p, cache, s, claim.tile.first_slot, in_use, key);
        barriers.keys.producer_acquire(use);
        if (lane_index() == 0) barriers.visible[use] = load.visible;
        load.start(tiles.keys[use], claim.kv_head, barriers.keys.full_barrier(use));
        const int due = greater(end_of(claim.tile) - 1 - kLeadTiles * kKeys, claim.tile.keys.begin);
        if (lane_index() == 0 && key <= due && due < key + kKeys) barriers.nearly_loaded.arrive();
        if (use > 0) continue;
        barriers.keys.consumer_wait(0);
        if (lane_index() == 0) barriers.started.arrive();
      }
#pragma unroll 1
      for (int group = 0; kBorrowsStages && group < kGroups; ++group) lend_stage(group, use++);
    });
  }

  ORTOPS_DEVICE void load_values(const CacheMap& cache) {
    unsigned use = 0, edges = 0;
    for_each_claim([&](const Assignment& claim, unsigned) {
      const Sequence& s = claim.tile.sequence;
      const KeyRange in_use = keys_in_use(p, s);
      for (int key = first_key_of(claim.tile); key < end_of(claim.tile); key += kKeys, ++use) {
        const TmaLoad<kKeys> load(p, cache, s, claim.tile.first_slot, in_use, key);
        const bool is_edge = !load.visible.all();
        barriers.values.producer_acquire(use);
        if (use == 0) barriers.started.wait(0);
        load.start(tiles.values[use], claim.kv_head,
                   is_edge ? barriers.edge_landed : barriers.values.full_barrier(use));
        if (!is_edge) continue;
        barriers.edge_landed.wait(edges++);
        zero_hidden_rows(tiles.values[use], load.visible);
        __syncwarp();
        if (lane_index() == 0) barriers.values.full_barrier(use).arrive();
      }
    });
  }

  // Gives a warpgroup its output tile, with the gate in it if there is one.
  ORTOPS_DEVICE void hand_over(const RowMover& gate, const Assignment& claim, int group,
                               unsigned use = 0) {
    if (p.gate.data) {
      gate.load<kValueDim>(p, claim.tile, claim.kv_head, group * 64, output_tile(group, use),
                           barriers.ready[group]);
    } else if (lane_index() == 0) {
      barriers.ready[group].arrive();
    }
  }

  ORTOPS_DEVICE void store_output(const RowMover& output, const Assignment& claim, int group,
                                  unsigned use = 0) {
    if (!uniform(is_whole(claim.tile, group))) return;
    output.store<kValueDim>(p, claim.tile, claim.kv_head, group * 64, output_tile(group, use));
  }

  // The mover's job with borrowed stages: it brings an item's gates, takes its outputs, and gives
  // the stages back.
  ORTOPS_DEVICE void borrow_stages(const Movers& movers) {
    unsigned use = 0;
    for_each_claim([&](const Assignment& claim, unsigned n) {
      use += uniform(ceil_div<unsigned>(end_of(claim.tile) - first_key_of(claim.tile), kKeys));
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        barriers.lent[group].wait(n);
        hand_over(movers.gate, claim, group, use);
      }
      if (!wait_for_claim(n + 1)) return;
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        barriers.vacated[group].wait(n);
        store_output(movers.output, claim, group, use);
        barriers.keys.release(use + group, kGroups * 4);
      }
      use += kGroups;
    });
  }

  // With output tiles: late in each item, it takes the previous output and brings the gate.
  ORTOPS_DEVICE void replace_outputs(const Movers& movers) {
    for (unsigned n = 0; wait_for_claim(n); ++n) {
      const bool has_next = wait_for_claim(n + 1);
      if (n == 0) barriers.started.wait(0);
      if (n == 0 && has_next && kHasQueryProducer) barriers.second_landed.wait(0);
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        barriers.vacated[group].wait(n - 1);
        if (n > 0) store_output(movers.output, barriers.claims[n - 1], group);
        hand_over(movers.gate, barriers.claims[n], group);
      }
      if (n > 0) barriers.claimed.release(n - 1);
    }
  }

  // The last output is left to the math warps, which have nothing else to do then.
  ORTOPS_DEVICE void move_rows(const Movers& movers) {
    if (p.gate.data) movers.gate.prefetch_maps();
    movers.output.prefetch_maps();
    kBorrowsStages ? borrow_stages(movers) : replace_outputs(movers);
  }

  // A porter has 32 rows. During an item it brings the next one's Q. The first Q is left to the
  // math warps, which have nothing else to do then.
  ORTOPS_DEVICE void carry_queries(int first_row) {
    barriers.rows.full_barrier(0).arrive();
    barriers.staged.wait(0);
    const typename Block::Transform transform(p);
    for_each_claim([&](const Assignment& claim, unsigned n) {
      if (n == 0) return;
      barriers.rows.producer_acquire(n);
      copy_queries<32>(p, claim.tile, claim.kv_head, first_row, tiles.rows[n]);
      transform.template finish<32, 1>(claim.tile, first_row, tiles.rows[n], Nothing{}, [&] {
        if (n == 1) barriers.second_landed.arrive();
      });
      ptx::fence_async_proxy();
      barriers.rows.full_barrier(n).arrive();
    });
  }
};

}  // namespace ortops::cuda
