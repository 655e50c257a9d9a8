// The warps of prefill_sm90.cu that serve the math: the claimer, the loaders, the mover and the
// porters.
#pragma once

#include "cuda/prefill_block.cuh"
#include "cuda/tile_loader.cuh"
#include "cuda/tile_output.cuh"

namespace ortops::cuda {

struct Movers {
  RowMover gate, output;
};

template <class Block>
struct Feeders : Block {
  using T = typename Block::T;
  using Block::is_whole, Block::first_key_of, Block::end_of, Block::output_tile,
      Block::wait_for_claim, Block::for_each_claim;
  using Block::kIsShort, Block::kHasPorters, Block::kHasMover, Block::kBorrowsStages, Block::kWidth,
      Block::kValueWidth, Block::kKeys, Block::kGroups;
  using Block::p, Block::prompts, Block::deal, Block::tiles, Block::signals;

  static constexpr bool kPrefetchesRows = !kHasPorters && !kIsShort;  // for the math warps
  // An item is claimed when the one before has this many tiles left to load; the math has a ring
  // more. Any later, and its Q would compete for memory with that one's gate.
  static constexpr int kLeadTiles = (kHasPorters ? 8 : 5) - Block::kStages;

  static Movers make_movers(const Job& p) {
    Movers movers;
    if (kHasMover && p.gate.data) movers.gate = RowMover(p, p.gate, p.value_size);
    if (kHasMover) movers.output = RowMover(p, output_of(p), p.value_size);
    return movers;
  }

  // Waits for the list. Beside the count, the other lanes read the likely first tile, which brings
  // it to L1.
  ORTOPS_DEVICE int wait_for_tile_count() const {
    constexpr unsigned kWords = sizeof(PromptTile) / sizeof(int);
    const int likely =
        lesser<int>(deal.likely_first_item() / prompts.heads_per_pass, prompts.max_tiles - 1);
    const int* word = reinterpret_cast<const int*>(prompts.tiles + ptx::keep(likely)) +
                      lesser<unsigned>(31 - lane_index(), kWords - 1);
    if (lane_index() == 0) word = &prompts.counters->tiles;
    ptx::begin_kernel();
    return uniform(*word);
  }

  ORTOPS_DEVICE void claim_items() {
    const int count = wait_for_tile_count();
    for (unsigned n = 0;; ++n) {
      Claim& claim = signals.claims[n];
      signals.claimed.wait_until_free(n);
      if (lane_index() == 0) {
        const Item item =
            item_at(prompts, deal.take_item(n, count, &prompts.counters->claimed), count);
        claim = {prompts.tiles[item.tile], item.kv_head};
        signals.claimed.filled(n).arrive();
      }
      __syncwarp();
      if (claim.kv_head >= p.kv_heads) return;
      if (kPrefetchesRows && n > 0) prefetch_queries(claim);
      signals.nearly_loaded.wait(n);
      __syncwarp();
    }
  }

  ORTOPS_DEVICE void prefetch_queries(const Claim& claim) {
    const RowTile& tile = claim.tile;
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows; row += 32) {
      const RowPlace place = place_of(p, claim.kv_head, tile.first_row + row);
      const T* head = static_cast<const T*>(p.query.data) +
                      p.query.index(tile.sequence.first_token + place.query, place.head);
#pragma unroll
      for (int slab = 0; slab < kWidth; slab += kSlabWidth) {
        if (slab < p.head_size) ptx::prefetch_line(head + slab);
      }
    }
  }

  ORTOPS_DEVICE void lend_stage(int group, unsigned use) {
    signals.keys.wait_until_free(use);
    __syncwarp();
    if (lane_index() > 0) return;
    signals.keys.filled(use).arrive();  // keeps the phases in step
    signals.lent[group].arrive();
  }

  ORTOPS_DEVICE void load_keys(const CacheMap& cache) {
    unsigned use = 0;
    for_each_claim([&](const Claim& claim, unsigned) {
      const Sequence& s = claim.tile.sequence;
      const KeyRange in_use = keys_in_use(p, s);
      for (int key = first_key_of(claim.tile); key < end_of(claim.tile); key += kKeys, ++use) {
        const TileLoad<kKeys> load(p, cache, s, claim.tile.first_slot, in_use, key);
        signals.keys.wait_until_free(use);
        if (lane_index() == 0) signals.visible[use] = load.visible;
        load.start(tiles.keys[use], claim.kv_head, signals.keys.filled(use));
        const int due = greater(end_of(claim.tile) - 1 - kLeadTiles * kKeys, claim.tile.keys.begin);
        if (lane_index() == 0 && key <= due && due < key + kKeys) signals.nearly_loaded.arrive();
        if (use > 0) continue;
        signals.keys.wait_until_full(0);
        if (lane_index() == 0) signals.started.arrive();
      }
#pragma unroll 1
      for (int group = 0; kBorrowsStages && group < kGroups; ++group) lend_stage(group, use++);
    });
  }

  ORTOPS_DEVICE void load_values(const CacheMap& cache) {
    unsigned use = 0, edges = 0;
    for_each_claim([&](const Claim& claim, unsigned) {
      const Sequence& s = claim.tile.sequence;
      const KeyRange in_use = keys_in_use(p, s);
      for (int key = first_key_of(claim.tile); key < end_of(claim.tile); key += kKeys, ++use) {
        const TileLoad<kKeys> load(p, cache, s, claim.tile.first_slot, in_use, key);
        const bool is_edge = !load.visible.all();
        signals.values.wait_until_free(use);
        if (use == 0) signals.started.wait(0);
        load.start(tiles.values[use], claim.kv_head,
                   is_edge ? signals.edge_landed : signals.values.filled(use));
        if (!is_edge) continue;
        signals.edge_landed.wait(edges++);
        zero_hidden_rows(tiles.values[use], load.visible);
        __syncwarp();
        if (lane_index() == 0) signals.values.filled(use).arrive();
      }
    });
  }

  // Gives a warpgroup its output tile, with the gate in it if there is one.
  ORTOPS_DEVICE void hand_over(const RowMover& gate, const Claim& claim, int group,
                               unsigned use = 0) {
    if (p.gate.data) {
      gate.load<kValueWidth>(p, claim.tile, claim.kv_head, group * 64, output_tile(group, use),
                             signals.ready[group]);
    } else if (lane_index() == 0) {
      signals.ready[group].arrive();
    }
  }

  ORTOPS_DEVICE void store_output(const RowMover& output, const Claim& claim, int group,
                                  unsigned use = 0) {
    if (!uniform(is_whole(claim.tile, group))) return;
    output.store<kValueWidth>(p, claim.tile, claim.kv_head, group * 64, output_tile(group, use));
  }

  // The mover's job with borrowed stages: it brings an item's gates, takes its outputs, and gives
  // the stages back.
  ORTOPS_DEVICE void borrow_stages(const Movers& movers) {
    unsigned use = 0;
    for_each_claim([&](const Claim& claim, unsigned n) {
      use += uniform(ceil_div<unsigned>(end_of(claim.tile) - first_key_of(claim.tile), kKeys));
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        signals.lent[group].wait(n);
        hand_over(movers.gate, claim, group, use);
      }
      if (!wait_for_claim(n + 1)) return;
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        signals.vacated[group].wait(n);
        store_output(movers.output, claim, group, use);
        signals.keys.release(use + group, kGroups * 4);
      }
      use += kGroups;
    });
  }

  // With output tiles: late in each item, it takes the previous output and brings the gate.
  ORTOPS_DEVICE void replace_outputs(const Movers& movers) {
    for (unsigned n = 0; wait_for_claim(n); ++n) {
      const bool has_next = wait_for_claim(n + 1);
      if (n == 0) signals.started.wait(0);
      if (n == 0 && has_next && kHasPorters) signals.second_landed.wait(0);
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        signals.vacated[group].wait(n - 1);
        if (n > 0) store_output(movers.output, signals.claims[n - 1], group);
        hand_over(movers.gate, signals.claims[n], group);
      }
      if (n > 0) signals.claimed.release(n - 1);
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
    signals.rows.filled(0).arrive();
    signals.staged.wait(0);
    const typename Block::Transform transform(p);
    for_each_claim([&](const Claim& claim, unsigned n) {
      if (n == 0) return;
      signals.rows.wait_until_free(n);
      copy_queries<32>(p, claim.tile, claim.kv_head, first_row, tiles.rows[n]);
      transform.template finish<32, 1>(claim.tile, first_row, tiles.rows[n], Nothing{}, [&] {
        if (n == 1) signals.second_landed.arrive();
      });
      ptx::fence_async_proxy();
      signals.rows.filled(n).arrive();
    });
  }
};

}  // namespace ortops::cuda
