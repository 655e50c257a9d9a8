// Prompts on Hopper. Blocks are persistent and claim items from the list in prompts.cuh.
//
// In the first warpgroup, one warp claims, one loads K and one V. Each math warpgroup owns 64 rows,
// and they take turns at the tensor cores: one finds a tile's maxima during its own product with
// the previous V, and the exponentials during another's two products. Their own instructions are
// what limits them, so where registers allow, a warpgroup of porters brings Q and takes the output.

#include "cuda/products_sm90.cuh"
#include "cuda/prompts.cuh"
#include "cuda/ring.cuh"
#include "cuda/tile_loader.cuh"
#include "cuda/tile_rows.cuh"

namespace ortops::cuda {
namespace {

using ptx::Barrier;
using ptx::kWarpgroup;

struct Claim {
  RowTile tile;
  int kv_head;
};

template <class T, int kWidth, int kValueWidth>
struct Prefill {
  static constexpr int kRows = sm90_prompt_rows(kWidth);
  static constexpr int kKeys = kWidth <= 192 ? 128 : 80;
  static constexpr int kStages = kWidth <= 64 ? 4 : 2;
  static constexpr bool kHasPorters = kWidth == 128;
  static constexpr int kGroups = kRows / 64;
  static constexpr int kFirstMathWarp = kHasPorters ? 8 : 4;
  static constexpr int kWarps = kFirstMathWarp + kGroups * 4;
  static constexpr int kLoaderRegisters = kGroups == 3 ? 32 : 40;
  static constexpr int kPorterRegisters = 88;
  static constexpr int kMathRegisters = kGroups == 3 ? 160 : kHasPorters ? 192 : 232;
  static constexpr int kTurnBarrier = 1, kGroupBarrier = kTurnBarrier + kGroups;
  static constexpr int kLanes = width_bucket(kWidth) / kPartWidth;
  // An item is claimed when the one before has this many tiles left to load, in time for its Q.
  static constexpr int kLeadTiles = kHasPorters ? 4 : 1;
  using Rows = Softmax<T, kKeys>;

  struct Tiles {
    Ring<Tile<kRows, kWidth>, kHasPorters ? 2 : 1> rows;  // an item's Q, and then its output
    Ring<Tile<kKeys, kWidth>, kStages> keys;
    Ring<Tile<kKeys, kValueWidth>, kStages> values;
  };

  struct Signals {
    Ring<KeyBits<kKeys>, kStages> visible;
    Ring<Claim, 4> claims;
    RingBarriers<kStages, 1> keys, values;
    RingBarriers<4, 32> claimed;
    RingBarriers<2, 32> rows;
    Barrier nearly_loaded, edge_landed;

    ORTOPS_DEVICE void init() {
      keys.init(1, kGroups * 4);
      values.init(1, kGroups * 4);
      claimed.init(1, kWarps - 2);
      rows.init(kWarpgroup, kGroups * 4);
      nearly_loaded.init(1);
      edge_landed.init(1);
    }
  };

  const Job& p;
  const Prompts& prompts;
  Tiles& tiles;
  Signals& signals;

  ORTOPS_DEVICE static int first_key_of(const RowTile& tile) {
    return tile.keys.begin / kKeys * kKeys;
  }

  // Rows that see no key still get one tile, all masked, so that the pipeline has no empty case.
  ORTOPS_DEVICE static int end_of(const RowTile& tile) {
    return greater(tile.keys.end, tile.keys.begin + 1);
  }

  // False after the last item.
  ORTOPS_DEVICE bool wait_for_claim(unsigned n) {
    signals.claimed.wait_until_full(n);
    return __shfl_sync(kAllLanes, signals.claims[n].kv_head, 0) < p.kv_heads;
  }

  // Calls body(claim, its number) for each item of this block.
  template <class Body>
  ORTOPS_DEVICE void for_each_claim(Body body) {
    for (unsigned n = 0; wait_for_claim(n); ++n) {
      body(signals.claims[n], n);
      signals.claimed.release(n);
    }
  }

  ORTOPS_DEVICE void claim_items() {
    // Beside the count, the other lanes read the likely first tile, which brings it to L1.
    const RowTile& likely =
        prompts.tiles[lesser<int>(blockIdx.x / prompts.heads_per_pass, prompts.max_tiles - 1)];
    const int* word = lane_index() == 0   ? &prompts.counters->tiles
                      : lane_index() == 1 ? &likely.sequence.index
                                          : &likely.keys.end;
    const int count = __shfl_sync(kAllLanes, *word, 0);
    for (unsigned n = 0;; ++n) {
      Claim& claim = signals.claims[n];
      signals.claimed.wait_until_free(n);
      if (lane_index() == 0) {
        const int index =
            n == 0 ? blockIdx.x : gridDim.x + atomicAdd(&prompts.counters->claimed, 1);
        const Item item = item_at(prompts, index, count);
        claim = {prompts.tiles[item.tile], item.kv_head};
        signals.claimed.filled(n).arrive();
      }
      __syncwarp();
      if (claim.kv_head >= p.kv_heads) return;
      prefetch_queries(claim);
      signals.nearly_loaded.wait(n);
      __syncwarp();
    }
  }

  ORTOPS_DEVICE void prefetch_queries(const Claim& claim) {
    const RowTile& tile = claim.tile;
    const int last = place_of(p, 0, tile.first_row + tile.rows - 1).query;
    for (int query = place_of(p, 0, tile.first_row).query + lane_index(); query <= last;
         query += 32) {
      const int64_t at =
          p.query.index(tile.sequence.first_token + query, claim.kv_head * p.group_size);
      ptx::prefetch_to_l2(static_cast<const T*>(p.query.data) + at,
                          p.group_size * p.query.head_stride * sizeof(T));
    }
  }

  ORTOPS_DEVICE void load_keys(const CacheMap& cache) {
    unsigned use = 0;
    for_each_claim([&](const Claim& claim, unsigned) {
      const Sequence& s = claim.tile.sequence;
      const KeyRange in_use = keys_in_use(p, s);
      for (int key = first_key_of(claim.tile); key < end_of(claim.tile); key += kKeys, ++use) {
        const TileLoad<kKeys> load(p, cache, s, in_use, key);
        signals.keys.wait_until_free(use);
        if (lane_index() == 0) signals.visible[use] = load.visible;
        load.start(tiles.keys[use], claim.kv_head, signals.keys.filled(use));
        const int lead =
            greater(end_of(claim.tile) - 1 - kLeadTiles * kKeys, claim.tile.keys.begin);
        if (lane_index() == 0 && key <= lead && lead < key + kKeys) signals.nearly_loaded.arrive();
      }
    });
  }

  ORTOPS_DEVICE void load_values(const CacheMap& cache) {
    unsigned use = 0, edges = 0;
    for_each_claim([&](const Claim& claim, unsigned) {
      const Sequence& s = claim.tile.sequence;
      const KeyRange in_use = keys_in_use(p, s);
      for (int key = first_key_of(claim.tile); key < end_of(claim.tile); key += kKeys, ++use) {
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

  // A porter has 32 rows. It brings the next item's Q, and then takes this one's output. The first
  // Q and the last output are left to the math warps, which have nothing else to do then.
  ORTOPS_DEVICE void carry_rows(int first_row) {
    signals.rows.filled(0).arrive();
    for_each_claim([&](const Claim& claim, unsigned n) {
      if (!wait_for_claim(n + 1)) return;
      const Claim& next = signals.claims[n + 1];
      stage_queries<T, 32, kLanes, 2>(p, next.tile, next.kv_head, first_row, tiles.rows[n + 1]);
      ptx::fence_async_proxy();
      signals.rows.filled(n + 1).arrive();
#pragma unroll 1
      for (int row = first_row; row < first_row + 32; row += 16) {
        const RowWriter<T, kValueWidth> writer(p, claim.tile, claim.kv_head, row);
        signals.rows.wait_until_released(n);
        writer.store(tiles.rows[n]);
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
    for_each_claim([&](const Claim& claim, unsigned n) {
      const RowTile& tile = claim.tile;
      if (!kHasPorters || n == 0) {
        stage_queries<T, 16, kLanes>(p, tile, claim.kv_head, first_row, tiles.rows[n]);
        ptx::fence_async_proxy();
        ptx::sync_barrier(kGroupBarrier + group, kWarpgroup);
      }
      if (kHasPorters) signals.rows.wait_until_full(n);

      Rows rows;
      float output[kValueWidth / 8][4] = {};
      typename Rows::Scores scores;
      typename Rows::Weights weights;
      float rescale[2];
      int key = __shfl_sync(kAllLanes, first_key_of(tile), 0);
      const int end = __shfl_sync(kAllLanes, end_of(tile), 0);
      const auto start_scores = [&] {
        signals.keys.wait_until_full(use);
        take_turn(group);
        start_product_transposed<T>(scores, tiles.rows[n], group * 64, tiles.keys[use]);
      };
      const auto start_output = [&] {
        signals.values.wait_until_full(use - 1);
        start_product<T>(output, weights, tiles.values[use - 1]);
      };
      const auto finish_scores = [&](auto later_products) {
        KeyBits<kKeys> visible{};
        if (lane_index() == 0) visible = signals.visible[use];
        ptx::wait_for_products<later_products.value>();
        ptx::pin(scores);
        signals.keys.release(use);
        Rows::cap(p, scores);
        rows.mask(key, visible, scores);
        return rows.raise(scores, factor, rescale);
      };
      const auto finish_output = [&] {
        ptx::wait_for_products<0>();
        ptx::pin(output);
        signals.values.release(use - 1);
      };

      start_scores();
      pass_turn(group);
      rows.start(p, tile, first_row);
      finish_scores(Int<0>{});
      rows.weigh(scores, factor, weights);

      for (key += kKeys, ++use; key < end; key += kKeys, ++use) {
        start_scores();
        start_output();
        pass_turn(group);
        const bool raised = finish_scores(Int<1>{});
        finish_output();
        if (raised) scale_rows(output, rescale);
        rows.weigh(scores, factor, weights);
      }

      start_output();
      float factors[2];
      rows.finish(p, tile, claim.kv_head, first_row, factors);
      ptx::sync_barrier(kGroupBarrier + group, kWarpgroup);  // all are done with Q
      finish_output();
      deposit_rows<T>(output, factors, tiles.rows[n], first_row);
      if (kHasPorters && wait_for_claim(n + 1)) return signals.rows.release(n);
      RowWriter<T, kValueWidth>(p, tile, claim.kv_head, first_row).store(tiles.rows[n]);
    });

    if (group == 0) take_turn(group);  // leaves no arrival behind
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kWarps * 32, 1)
    prefill_sm90_kernel(const __grid_constant__ Job p, const __grid_constant__ Prompts prompts,
                        const __grid_constant__ CacheMap keys,
                        const __grid_constant__ CacheMap values) {
  using Signals = typename Kernel::Signals;
  alignas(Signals) __shared__ uint8_t signal_bytes[sizeof(Signals)];
  Signals& signals = *reinterpret_cast<Signals*>(signal_bytes);
  if (threadIdx.x == 0) {
    ptx::prefetch_map(keys.map);
    ptx::prefetch_map(values.map);
    signals.init();
    ptx::fence_async_proxy();
  }
  __syncthreads();
  ptx::begin_kernel();

  Kernel kernel{p, prompts, shared_storage<typename Kernel::Tiles>(), signals};
  const int warp = warp_index();
  if (warp < 4) {
    ptx::shrink_registers<Kernel::kLoaderRegisters>();
    if (warp == 0) kernel.load_keys(keys);
    if (warp == 1) kernel.load_values(values);
    if (warp == 2) kernel.claim_items();
  } else if (warp < Kernel::kFirstMathWarp) {
    ptx::shrink_registers<Kernel::kPorterRegisters>();
    kernel.carry_rows((warp - 4) * 32);
  } else {
    ptx::grow_registers<Kernel::kMathRegisters>();
    kernel.attend(warp - Kernel::kFirstMathWarp);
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
             {dim3(blocks), Kernel::kWarps * 32, kSharedBytes<typename Kernel::Tiles>}, on, p,
             prompts, map_cache(p, prompts.key, prompts.staged_slots, Kernel::kKeys),
             map_cache(p, prompts.value, prompts.staged_slots, Kernel::kKeys));
    });
  });
}

}  // namespace ortops::cuda
