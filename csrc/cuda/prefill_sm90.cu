// Prompts on Hopper. Blocks are persistent and claim items from the list in prompts.cuh.
//
// In the first warpgroup, one warp loads K and one V. Each of the others owns 64 rows. While it
// computes the softmax of one tile, the tensor cores run its product with the previous V, and then
// another warpgroup's two products: they take turns.

#include "cuda/products_sm90.cuh"
#include "cuda/prompts.cuh"
#include "cuda/tile_loader.cuh"

namespace ortops::cuda {
namespace {

using ptx::Barrier;
using ptx::kWarpgroup;

// A ring of buffers between one producer and its consumers. Uses are numbered from 0.
template <class Buffer, int kStages>
struct Ring {
  Buffer buffers[kStages];

  ORTOPS_DEVICE Buffer& operator[](unsigned use) { return buffers[use % kStages]; }
};

template <int kStages>
struct RingBarriers {
  Barrier full[kStages], empty[kStages];

  ORTOPS_DEVICE void init(int consumer_warps) {
    for (Barrier& barrier : full) barrier.init(1);
    for (Barrier& barrier : empty) barrier.init(consumer_warps);
  }
  ORTOPS_DEVICE Barrier& filled(unsigned use) { return full[use % kStages]; }
  ORTOPS_DEVICE void wait_until_free(unsigned use) { empty[use % kStages].wait(use / kStages - 1); }
  ORTOPS_DEVICE void wait_until_full(unsigned use) { filled(use).wait(use / kStages); }
  ORTOPS_DEVICE void release(unsigned use) {
    __syncwarp();
    if (lane_index() == 0) empty[use % kStages].arrive();
  }
};

struct Claim {
  RowTile tile;
  int kv_head;
};

template <class T, int kWidth, int kValueWidth>
struct Prefill {
  static constexpr int kRows = sm90_prompt_rows(kWidth);
  static constexpr int kKeys = kWidth <= 192 ? 128 : 80;
  static constexpr int kStages = kWidth <= 64 ? 4 : 2;
  static constexpr int kGroups = kRows / 64;
  static constexpr int kThreads = (kGroups + 1) * kWarpgroup;
  static constexpr int kLoaderRegisters = kGroups == 3 ? 32 : 40;
  static constexpr int kMathRegisters = kGroups == 3 ? 160 : 232;
  static constexpr int kTurnBarrier = 1, kGroupBarrier = kTurnBarrier + kGroups;
  using Rows = Softmax<T, kKeys>;

  struct Tiles {
    Tile<kRows, kWidth> queries;
    Ring<Tile<kKeys, kWidth>, kStages> keys;
    Ring<Tile<kKeys, kValueWidth>, kStages> values;
  };

  struct Signals {
    Ring<KeyBits<kKeys>, kStages> visible;
    Ring<Claim, 2> claims;
    RingBarriers<kStages> keys, values;
    RingBarriers<2> claimed;
    Barrier edge_landed;
  };

  const Job& p;
  const Prompts& prompts;
  Tiles& tiles;
  Signals& signals;

  ORTOPS_DEVICE static int first_key_of(const RowTile& tile) {
    return tile.keys.begin / kKeys * kKeys;
  }

  // Calls body(claim) for each item of this block.
  template <class Body>
  ORTOPS_DEVICE void for_each_claim(Body body) {
    for (unsigned n = 0;; ++n) {
      signals.claimed.wait_until_full(n);
      const Claim& claim = signals.claims[n];
      if (__shfl_sync(kAllLanes, claim.kv_head, 0) >= p.kv_heads) return;
      body(claim);
      signals.claimed.release(n);
    }
  }

  ORTOPS_DEVICE void claim_and_load_keys(const CacheMap& cache) {
    unsigned use = 0;
    for (unsigned n = 0;; ++n) {
      Claim& claim = signals.claims[n];
      signals.claimed.wait_until_free(n);
      if (lane_index() == 0) {
        const int index =
            n == 0 ? blockIdx.x : gridDim.x + atomicAdd(&prompts.counters->claimed, 1);
        const Item item = item_at(prompts, index, prompts.counters->tiles);
        claim = {prompts.tiles[item.tile], item.kv_head};
        signals.claimed.filled(n).arrive();
      }
      __syncwarp();
      if (claim.kv_head >= p.kv_heads) return;
      const Sequence& s = claim.tile.sequence;
      const KeyRange in_use = keys_in_use(p, s);
      for (int key = first_key_of(claim.tile); key < claim.tile.keys.end; key += kKeys, ++use) {
        const TileLoad<kKeys> load(p, cache, s, in_use, key);
        signals.keys.wait_until_free(use);
        if (lane_index() == 0) signals.visible[use] = load.visible;
        load.start(tiles.keys[use], claim.kv_head, signals.keys.filled(use));
      }
    }
  }

  ORTOPS_DEVICE void load_values(const CacheMap& cache) {
    unsigned use = 0, edges = 0;
    for_each_claim([&](const Claim& claim) {
      const Sequence& s = claim.tile.sequence;
      const KeyRange in_use = keys_in_use(p, s);
      for (int key = first_key_of(claim.tile); key < claim.tile.keys.end; key += kKeys, ++use) {
        const TileLoad<kKeys> load(p, cache, s, in_use, key);
        const bool is_edge = !load.visible.all();
        signals.values.wait_until_free(use);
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

  // An item is claimed while the one before is still running, in time for its Q to reach L2.
  ORTOPS_DEVICE void prefetch_queries() {
    for_each_claim([&](const Claim& claim) {
      const RowTile& tile = claim.tile;
      const int last = place_of(p, 0, tile.first_row + tile.rows - 1).query;
      for (int query = place_of(p, 0, tile.first_row).query + lane_index(); query <= last;
           query += 32) {
        const int64_t at =
            p.query.index(tile.sequence.first_token + query, claim.kv_head * p.group_size);
        ptx::prefetch_to_l2(static_cast<const T*>(p.query.data) + at,
                            p.group_size * p.query.head_stride * sizeof(T));
      }
    });
  }

  ORTOPS_DEVICE static void take_turn(int group) {
    ptx::sync_barrier(kTurnBarrier + group, 2 * kWarpgroup);
  }

  ORTOPS_DEVICE static void pass_turn(int group) {
    ptx::arrive_at_barrier(kTurnBarrier + (group + 1 == kGroups ? 0 : group + 1), 2 * kWarpgroup);
  }

  ORTOPS_DEVICE void attend(int warp) {
    const int group = warp / 4, first_row = warp * 16;
    const float factor = Rows::factor_of(p);
    unsigned use = 0;
    if (group == kGroups - 1) pass_turn(group);
    for_each_claim([&](const Claim& claim) {
      const RowTile& tile = claim.tile;
      stage_queries<T, 16, width_bucket(kWidth) / 8>(p, tile, claim.kv_head, first_row, 0,
                                                     tiles.queries);
      ptx::fence_async_proxy();
      Rows rows;
      rows.start(p, tile, first_row);
      ptx::sync_barrier(kGroupBarrier + group, kWarpgroup);

      float output[kValueWidth / 8][4] = {};
      typename Rows::Scores scores;
      typename Rows::Weights weights;
      float rescale[2];
      int key = __shfl_sync(kAllLanes, first_key_of(tile), 0);
      const int end = __shfl_sync(kAllLanes, tile.keys.end, 0);
      const auto start_scores = [&] {
        signals.keys.wait_until_full(use);
        take_turn(group);
        start_product_transposed<T>(scores, tiles.queries, group * 64, tiles.keys[use]);
      };
      const auto start_output = [&] {
        signals.values.wait_until_full(use - 1);
        start_product<T>(output, weights, tiles.values[use - 1]);
      };
      const auto weigh = [&] {
        ptx::pin(scores);
        const KeyBits<kKeys> visible = signals.visible[use];
        signals.keys.release(use);
        Rows::cap(p, scores);
        rows.mask(scores, key, visible);
        rows.update(scores, factor, rescale);
      };
      const auto finish_output = [&] {
        ptx::wait_for_products<0>();
        ptx::pin(output);
        signals.values.release(use - 1);
      };

      if (key < end) {
        start_scores();
        pass_turn(group);
        ptx::wait_for_products<0>();
        weigh();
        Rows::narrow(scores, weights);
        for (key += kKeys, ++use; key < end; key += kKeys, ++use) {
          start_scores();
          start_output();
          pass_turn(group);
          ptx::wait_for_products<1>();
          weigh();
          finish_output();
          Rows::narrow(scores, weights);
          scale_rows(output, rescale);
        }
        start_output();
        finish_output();
      }

      float factors[2];
      rows.finish(p, tile, claim.kv_head, first_row, factors);
      ptx::sync_barrier(kGroupBarrier + group, kWarpgroup);  // all are done with Q
      store_rows<T>(p, tile, claim.kv_head, first_row, output, factors, tiles.queries);
    });
    if (group == 0) take_turn(group);  // leaves no arrival behind
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    prefill_sm90_kernel(const __grid_constant__ Job p, const __grid_constant__ Prompts prompts,
                        const __grid_constant__ CacheMap keys,
                        const __grid_constant__ CacheMap values) {
  using Signals = typename Kernel::Signals;
  alignas(Signals) __shared__ uint8_t signal_bytes[sizeof(Signals)];
  Signals& signals = *reinterpret_cast<Signals*>(signal_bytes);
  if (threadIdx.x == 0) {
    ptx::prefetch_map(keys.map);
    ptx::prefetch_map(values.map);
    signals.keys.init(Kernel::kGroups * 4);
    signals.values.init(Kernel::kGroups * 4);
    signals.claimed.init(Kernel::kGroups * 4 + 2);
    signals.edge_landed.init(1);
    ptx::fence_async_proxy();
  }
  __syncthreads();
  ptx::begin_kernel();

  Kernel kernel{p, prompts, shared_storage<typename Kernel::Tiles>(), signals};
  const int warp = warp_index();
  if (warp < 4) {
    ptx::shrink_registers<Kernel::kLoaderRegisters>();
    if (warp == 0) kernel.claim_and_load_keys(keys);
    if (warp == 1) kernel.load_values(values);
    if (warp == 2) kernel.prefetch_queries();
  } else {
    ptx::grow_registers<Kernel::kMathRegisters>();
    kernel.attend(warp - 4);
  }
}

}  // namespace

void launch_prefill_sm90(const Job& p, const Prompts& prompts, const Context& on) {
  with_type(p.format, [&](auto type) {
    with_widths(p, [&](auto width, auto value_width) {
      using Kernel = Prefill<decltype(type), decltype(width)::value, decltype(value_width)::value>;
      const int blocks =
          lesser<int64_t>(int64_t{prompts.max_tiles} * p.kv_heads, on.device.multiprocessors);
      launch(prefill_sm90_kernel<Kernel>,
             {dim3(blocks), Kernel::kThreads, kSharedBytes<typename Kernel::Tiles>}, on, p, prompts,
             map_cache(p, prompts.key, prompts.staged_slots, Kernel::kKeys),
             map_cache(p, prompts.value, prompts.staged_slots, Kernel::kKeys));
    });
  });
}

}  // namespace ortops::cuda
