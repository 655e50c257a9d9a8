// The warps of prefill_sm90.cu that serve the math: the claimer, the loaders, the mover and the
// porters.
#pragma once

#include "cuda/prefill_block.cuh"
#include "cuda/tile_loader.cuh"
#include "cuda/tile_output.cuh"
#include "cuda/tile_queries.cuh"

namespace ortops::cuda {

struct Movers {
  RowMover gate, output;
};

template <class Block>
struct Feeders : Block {
  using T = typename Block::T;
  using Block::is_whole, Block::first_key_of, Block::end_of, Block::output_tile,
      Block::wait_for_claim, Block::for_each_claim;
  using Block::kIsShort, Block::kHasPorters, Block::kHasOutputTile, Block::kWidth,
      Block::kValueWidth, Block::kKeys, Block::kGroups, Block::kLanes;
  using Block::p, Block::prompts, Block::deal, Block::tiles, Block::signals;

  static constexpr bool kPrefetchesRows = !kHasPorters && !kIsShort;  // for the math warps
  // An item is claimed when the one before has this many tiles left to load, in time for its Q.
  static constexpr int kLeadTiles = kHasPorters ? 6 : 1;
  static constexpr int kGateLeadTiles = 4;  // the same for a gate's prefetch, without porters

  static Movers make_movers(const Job& p) {
    Movers movers;
    if (!kIsShort && p.gate.data) movers.gate = RowMover(p, p.gate, p.value_size);
    if (kHasOutputTile) movers.output = RowMover(p, output_of(p), p.value_size);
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
      if (kPrefetchesRows && n > 0) prefetch_heads(p.query, claim);
      if (kPrefetchesRows && p.gate.data) {
        signals.gate_due.wait(n);
        prefetch_heads(p.gate, claim);
      }
      signals.nearly_loaded.wait(n);
      __syncwarp();
    }
  }

  ORTOPS_DEVICE void prefetch_heads(const Tokens& array, const Claim& claim) {
    const RowTile& tile = claim.tile;
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows; row += 32) {
      const RowPlace place = place_of(p, claim.kv_head, tile.first_row + row);
      const T* head = static_cast<const T*>(array.data) +
                      array.index(tile.sequence.first_token + place.query, place.head);
#pragma unroll
      for (int slab = 0; slab < kWidth; slab += kSlabWidth) {
        if (slab < p.head_size) ptx::prefetch_line(head + slab);
      }
    }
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
        const auto announce = [&](int tiles_left, ptx::Barrier& barrier) {
          const int due =
              greater(end_of(claim.tile) - 1 - tiles_left * kKeys, claim.tile.keys.begin);
          if (lane_index() == 0 && key <= due && due < key + kKeys) barrier.arrive();
        };
        if (kPrefetchesRows && p.gate.data) announce(kGateLeadTiles, signals.gate_due);
        announce(kLeadTiles, signals.nearly_loaded);
        if (use > 0) continue;
        signals.keys.wait_until_full(0);
        if (lane_index() == 0) signals.started.arrive();
      }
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

  ORTOPS_DEVICE void load_gate(const RowMover& gate, const Claim& claim, int group) {
    gate.load<kValueWidth>(p, claim.tile, claim.kv_head, group * 64, output_tile(),
                           signals.ready[group]);
  }

  // The mover's job without an output tile: each gate follows its warpgroup's last scores.
  ORTOPS_DEVICE void replace_queries(const RowMover& gate) {
    for_each_claim([&](const Claim& claim, unsigned n) {
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        signals.vacated[group].wait(n);
        load_gate(gate, claim, group);
      }
    });
  }

  // With one: late in each item, it takes the previous output and brings the gate. The last output
  // is left to the math warps, which have nothing else to do then.
  ORTOPS_DEVICE void replace_outputs(const Movers& movers) {
    for (unsigned n = 0; wait_for_claim(n); ++n) {
      const bool has_next = wait_for_claim(n + 1);
      if (n == 0) signals.started.wait(0);
      if (n == 0 && has_next && kHasPorters) signals.second_landed.wait(0);
      const Claim& done = signals.claims[n - 1];
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        signals.vacated[group].wait(n - 1);
        if (n > 0 && uniform(is_whole(done.tile, group)))
          movers.output.store<kValueWidth>(p, done.tile, done.kv_head, group * 64, output_tile());
        if (p.gate.data) {
          load_gate(movers.gate, signals.claims[n], group);
        } else if (lane_index() == 0) {
          signals.ready[group].arrive();
        }
      }
      if (n > 0) signals.claimed.release(n - 1);
    }
  }

  ORTOPS_DEVICE void move_rows(const Movers& movers) {
    if (p.gate.data) movers.gate.prefetch_maps();
    if (kHasOutputTile) movers.output.prefetch_maps();
    kHasOutputTile ? replace_outputs(movers) : replace_queries(movers.gate);
  }

  // A porter has 32 rows. During an item it brings the next one's Q. The first Q is left to the
  // math warps, which have nothing else to do then.
  ORTOPS_DEVICE void carry_queries(int first_row) {
    signals.rows.filled(0).arrive();
    signals.staged.wait(0);
    const QueryTransform<T, kLanes> transform(p);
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
