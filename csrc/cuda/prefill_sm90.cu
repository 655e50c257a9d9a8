// Prompts on Hopper. Blocks are persistent, and claim items as deal.cuh says.
//
// In the first warpgroup, one warp claims, one loads K, one loads V, and a mover brings the gate
// and takes the output. Each math warpgroup owns 64 rows, and they take turns at the tensor cores:
// one finds a tile's exponentials during another's two products. Their own instructions are what
// limits them, so where registers allow, they look for new maxima only when the old ones fail, and
// a warpgroup of porters brings Q.
//
// With short tiles a block has one item of 64 rows, and its second warpgroup assists the first.

#include "cuda/deal.cuh"
#include "cuda/lean.cuh"
#include "cuda/products_sm90.cuh"
#include "cuda/prompts.cuh"
#include "cuda/ring.cuh"
#include "cuda/row_mover.cuh"
#include "cuda/tile_gate.cuh"
#include "cuda/tile_loader.cuh"
#include "cuda/tile_output.cuh"
#include "cuda/tile_queries.cuh"

namespace ortops::cuda {
namespace {

using ptx::Barrier;
using ptx::kWarpgroup;

constexpr unsigned kLean = kCommonPositions | kCommonSoftmax;
constexpr unsigned kLeanDense = kLean | kDenseCache | kNoKeyMask;

struct Claim {
  PromptTile tile;
  int kv_head;

  ORTOPS_DEVICE bool has_rows_of(const Claim& other) const {
    return (tile.sequence.index == other.tile.sequence.index) &
           (tile.sequence.first_token == other.tile.sequence.first_token) &
           (tile.first_row == other.tile.first_row) & (tile.rows == other.tile.rows) &
           (kv_head == other.kv_head);
  }
};

struct Movers {
  RowMover gate, output;
};

template <class T, int kWidth, int kValueWidth, unsigned kKnown, bool kIsShort>
struct Prefill {
  static constexpr unsigned kFacts = kKnown;
  static constexpr int kRows = kIsShort ? kShortTileRows : sm90_prompt_rows(kWidth);
  static constexpr int kKeys = kWidth <= 192 ? 128 : 80;
  static constexpr int kStages = kWidth <= 64 ? 4 : 2;
  static constexpr bool kHasPorters = kWidth == 128 && !kIsShort;
  static constexpr bool kPrefetchesRows = !kHasPorters && !kIsShort;  // for the math warps
  // Without a tile of their own, the gate and then the output take the place of Q.
  static constexpr bool kHasOutputTile = kWidth <= 128 && !kIsShort;
  static constexpr int kGroups = kIsShort ? 2 : kRows / 64;
  static constexpr int kStagedRows = kRows / kGroups / 4;  // of Q, by a math warp
  static constexpr int kFirstMathWarp = kHasPorters ? 8 : 4;
  static constexpr int kWarps = kFirstMathWarp + kGroups * 4;
  static constexpr int kLoaderRegisters = kGroups == 3    ? 32
                                          : kHasPorters   ? 40
                                          : kWidth <= 128 ? 120
                                                          : 24;
  static constexpr int kPorterRegisters = 88;
  static constexpr int kMathRegisters = kGroups == 3 ? 160 : kWidth <= 128 ? 192 : 240;
  static constexpr int kTurnBarrier = 1, kGroupBarrier = kTurnBarrier + kGroups;
  static constexpr int kSignalsBarrier = kGroupBarrier + kGroups;
  static constexpr int kLanes = width_bucket(kWidth) / kPartWidth;
  // An item is claimed when the one before has this many tiles left to load, in time for its Q.
  static constexpr int kLeadTiles = kHasPorters ? 6 : 1;
  static constexpr int kGateLeadTiles = 4;  // the same for a gate's prefetch, without porters
  // Porters hide most of the work between two items, but need time for it themselves.
  static constexpr ItemCosts kCosts = kHasPorters ? ItemCosts{224, 448} : ItemCosts{424, 0};
  // The others find new maxima while they wait for the product with V. Wider heads lack the
  // registers, and a short tile has no other warpgroup to fill that wait.
  static constexpr bool kTriesOldMaxima = kWidth <= 128 && !kIsShort;
  using Rows = Softmax<T, kKeys>;

  struct Tiles {
    Ring<Tile<kGroups * 64, kWidth>, kHasPorters ? 2 : 1> rows;  // Q
    Ring<Tile<kKeys, kWidth>, kStages> keys;
    Ring<Tile<kKeys, kValueWidth>, kStages> values;
  };

  struct TilesWithOutput : Tiles {
    Tile<kRows, kValueWidth> output;  // an item's gate, and then its output
  };

  static constexpr int kBytes =
      kSharedBytes<std::conditional_t<kHasOutputTile, TilesWithOutput, Tiles>>;

  ORTOPS_DEVICE static bool has_mover(const Job& p) {
    return kHasOutputTile || (!kIsShort && p.gate.data);
  }

  static Movers make_movers(const Job& p) {
    Movers movers;
    if (!kIsShort && p.gate.data) movers.gate = RowMover(p, p.gate, p.value_size);
    if (kHasOutputTile) movers.output = RowMover(p, output_of(p), p.value_size);
    return movers;
  }

  struct Signals {
    Ring<KeyBits<kKeys>, kStages> visible;
    Ring<Claim, 4> claims;
    RingBarriers<kStages, 1> keys, values;
    RingBarriers<4, 32> claimed;
    RingBarriers<2, 32> rows;
    Barrier nearly_loaded, gate_due, edge_landed;
    Barrier vacated[kGroups];  // a warpgroup has left its rows of the output's tile to the mover
    Barrier ready[kGroups];    // the mover has given them back, with the gate if there is one
    Barrier second_landed;     // the porters' first Q is in; until then a gate would only delay it
    Barrier staged;            // the first Q is in, if the guess was right
    Barrier started;           // the first K is in; until then other loads would only delay it

    ORTOPS_DEVICE void init(bool has_mover) {
      keys.init(1, kRows / 16);
      values.init(1, kRows / 16);
      claimed.init(1, kWarps - 2 + has_mover);
      rows.init(kWarpgroup, kGroups * 4);
      nearly_loaded.init(1);
      gate_due.init(1);
      edge_landed.init(1);
      started.init(1);
      staged.init(kGroups * kWarpgroup);
      if (!has_mover) return;
      for (Barrier& barrier : vacated) barrier.init(kWarpgroup);
      for (Barrier& barrier : ready) barrier.init(1);
      second_landed.init(kWarpgroup);
    }
  };

  const Job& p;
  const Prompts& prompts;
  const Deal& deal;
  Tiles& tiles;
  Signals& signals;

  ORTOPS_DEVICE auto& output_tile() {
    if constexpr (kHasOutputTile) {
      return static_cast<TilesWithOutput&>(tiles).output;
    } else {
      return tiles.rows[0];
    }
  }

  // The mover can only store all of a warpgroup's rows.
  ORTOPS_DEVICE static bool is_whole(const RowTile& tile, int group) {
    return tile.rows >= (group + 1) * RowMover::kRows;
  }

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
    return uniform(signals.claims[n].kv_head) < p.kv_heads;
  }

  // Calls body(claim, its number) for each item of this block, until wait(number) is false.
  template <class Wait, class Body>
  ORTOPS_DEVICE void for_each_claim(Wait wait, Body body) {
    for (unsigned n = 0; wait(n); ++n) {
      body(signals.claims[n], n);
      signals.claimed.release(n);
    }
  }

  template <class Body>
  ORTOPS_DEVICE void for_each_claim(Body body) {
    for_each_claim([&](unsigned n) { return wait_for_claim(n); }, body);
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
        const auto announce = [&](int tiles_left, Barrier& barrier) {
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

  ORTOPS_DEVICE static void take_turn(int group) {
    if (!kIsShort) ptx::sync_barrier(kTurnBarrier + group, 2 * kWarpgroup);
  }

  ORTOPS_DEVICE static void pass_turn(int group) {
    if (kIsShort) return;
    ptx::arrive_at_barrier(kTurnBarrier + (group + 1 == kGroups ? 0 : group + 1), 2 * kWarpgroup);
  }

  // The list begins with the first sequence's tiles, if that is a prompt. No rows means no guess.
  ORTOPS_DEVICE Claim guess_first_claim() const {
    ptx::drop_stale_lines();
    Sequence s;
    if (p.lengths.batch == 1 && p.angles_by_token) {
      s.queries = p.lengths.tokens;  // seldom wrong, and this Q needs no other length
    } else if (p.lengths.batch > 0) {
      s = read_lengths(p, 0);
    }
    const int count = tile_count(p, s.queries, kRows);
    const Item item = item_at(prompts, deal.likely_first_item(), count);
    if (item.kv_head >= p.kv_heads) return {};
    return {{nth_tile(p, s, kRows, count, item.tile)}, item.kv_head};
  }

  // The previous kernel has waited for all that Q needs, so the first one comes meanwhile.
  ORTOPS_DEVICE Claim copy_guessed_queries(int warp) {
    const Claim guess = guess_first_claim();
    if (guess.tile.rows > 0)
      copy_queries<kStagedRows>(p, guess.tile, guess.kv_head, warp * kStagedRows, tiles.rows[0]);
    return guess;
  }

  // Waits for a claim and stages a math warp's rows of its Q; false after the last item. `claim` is
  // a guess, or has no rows. A wrong one has still fetched the code, which takes longer than
  // running it.
  ORTOPS_DEVICE bool stage_own_queries(unsigned n, int first_row, Claim claim) {
    const auto wait_for_angles = [&] {
      if (prompts.gathered_in_prepare) ptx::wait_for_previous_kernel();
    };
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      if (claim.tile.rows > 0) {
        const QueryTransform<T, kLanes> transform(p);
        transform.template finish<kStagedRows>(claim.tile, first_row, tiles.rows[n],
                                               wait_for_angles);
      }
      if (!is_guess) return true;
      if (kHasPorters) signals.staged.arrive();
      if (!wait_for_claim(n)) return false;
      if (claim.tile.rows > 0 && claim.has_rows_of(signals.claims[n])) return true;
      claim = signals.claims[n];
      copy_queries<kStagedRows>(p, claim.tile, claim.kv_head, first_row, tiles.rows[n]);
    }
  }

  // The assistant has staged half of Q. It finds the gate's sigmoids, in the rows that Q leaves
  // free, and takes the output.
  ORTOPS_DEVICE void assist(int first_row) {
    const auto& [tile, kv_head] = signals.claims[0];
    auto& rows = tiles.rows[0];
    if (p.gate.data) {
      copy_rows<16>(RowPlaces(p, p.gate, tile, kv_head, first_row), p.value_size, kRows + first_row,
                    rows);
      squash_rows<T>(rows, kRows + first_row);
    }
    signals.rows.wait_until_full(0);
    store_rows<16>(p, tile, kv_head, first_row, rows, [&](auto& share, int row, int i) {
      if (p.gate.data) share.template multiply<T>(share.read(rows, kRows + row, i));
    });
  }

  ORTOPS_DEVICE void attend(int warp, Claim guess) {
    const int group = warp / 4, first_row = warp * 16;
    const float factor = Rows::factor_of(p);
    unsigned use = 0;

    if constexpr (kIsShort) {
      if (!stage_own_queries(0, warp * kStagedRows, guess)) return;
      ptx::fence_async_proxy();
      ptx::sync_barrier(kTurnBarrier, 2 * kWarpgroup);
      if (group == 1) return assist(first_row - kRows);
    }
    if (kHasPorters) stage_own_queries(0, first_row, guess);
    if (group == kGroups - 1) pass_turn(group);
    const auto next_claim = [&](unsigned n) {
      if (kIsShort || kHasPorters) return wait_for_claim(n);
      const bool more = stage_own_queries(n, first_row, guess);
      guess = {};
      return more;
    };
    for_each_claim(next_claim, [&](const Claim& claim, unsigned n) {
      const RowTile& tile = claim.tile;
      if (kHasPorters && n > 0) {
        signals.rows.wait_until_full(n);
      } else if (!kIsShort) {  // the warpgroup has staged this Q
        ptx::fence_async_proxy();
        ptx::sync_barrier(kGroupBarrier + group, kWarpgroup);
      }

      Rows rows;
      float output[kValueWidth / 8][4] = {};
      typename Rows::Scores scores;
      typename Rows::Weights weights;
      KeyBits<kKeys> visible;
      float rescale[2];
      int key = uniform(first_key_of(tile));
      const int end = uniform(end_of(tile));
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
        visible = lane_index() == 0 ? signals.visible[use] : KeyBits<kKeys>{};
        ptx::wait_for_products<later_products.value>();
        ptx::pin(scores);
        signals.keys.release(use);
        if (!kHasOutputTile && has_mover(p) && key + kKeys >= end) signals.vacated[group].arrive();
      };
      // ptxas must see a wait on every path, also where no product is pending.
      const auto finish_output = [&](bool is_pending = true) {
        ptx::wait_for_products<0>();
        ptx::pin(output);
        if (is_pending) signals.values.release(use - 1);
      };
      const auto next_tile = [&] { return ++use, (key += kKeys) < end; };
      // Leaves the product with the previous V pending.
      const auto score_tile = [&] {
        start_scores();
        start_output();
        pass_turn(group);
        finish_scores(Int<1>{});
      };
      const auto find_maxima = [&] {
        Rows::cap(p, scores);
        rows.mask(key, visible, scores);
        return rows.raise(scores, factor, rescale);
      };
      const auto weigh_anew = [&](bool is_pending) {
        const bool raised = find_maxima();
        finish_output(is_pending);
        if (raised) scale_rows(output, rescale);
        rows.weigh(scores, factor, weights);
      };

      start_scores();
      pass_turn(group);
      rows.start(p, tile, first_row);
      finish_scores(Int<0>{});
      if constexpr (kTriesOldMaxima) {
        // The first tile and the exceptions share one copy of the code, which then stays cached.
        for (bool is_weighed = false, is_pending = false;;) {
          if (!is_weighed) weigh_anew(is_pending);
          if (!next_tile()) break;
          score_tile();
          is_pending = !rows.sees_all(key, visible) | (p.softcap > 0.f);
          if (!is_pending) finish_output();
          is_weighed = !is_pending && rows.try_to_weigh(scores, factor, weights);
        }
      } else {
        find_maxima();
        rows.weigh(scores, factor, weights);
        while (next_tile()) {
          score_tile();
          weigh_anew(true);
        }
      }

      auto& target = output_tile();
      const bool is_gated = !kIsShort && p.gate.data;
      start_output();
      if (kHasPorters) signals.rows.release(n);
      float factors[2];
      rows.finish(p, tile, claim.kv_head, first_row, factors);
      // Q is about to be overwritten, unless the mover or the porters wait for that.
      if (!kHasPorters && (kHasOutputTile || !is_gated))
        ptx::sync_barrier(kGroupBarrier + group, kWarpgroup);
      // With a wait in each branch, nvcc 13.0 would keep a wide head's output in memory.
      if (!kHasPorters) finish_output();
      if (has_mover(p)) signals.ready[group].wait(n);
      const auto finish_late = [&] {
        if (kHasPorters) finish_output();
      };
      if (!is_gated) {
        finish_late();
        deposit_matrices<T>(output, factors, target, first_row);
      } else {
        deposit_gated<T>(output, factors, target, first_row, finish_late);
      }
      if (kIsShort) return signals.rows.filled(0).arrive();
      if (!kHasOutputTile || !is_whole(tile, group) || !wait_for_claim(n + 1))
        store_rows<16>(p, tile, claim.kv_head, first_row, target);
      if (!kHasOutputTile) return;
      ptx::fence_async_proxy();
      signals.vacated[group].arrive();
    });

    if (group == 0) take_turn(group);  // leaves no arrival behind
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kWarps * 32, 1)
    prefill_sm90_kernel(const __grid_constant__ Job job, const __grid_constant__ Prompts prompts,
                        const __grid_constant__ Deal deal, const __grid_constant__ CacheMap keys,
                        const __grid_constant__ CacheMap values,
                        const __grid_constant__ Movers movers) {
  using Signals = typename Kernel::Signals;
  alignas(Signals) __shared__ uint8_t signal_bytes[sizeof(Signals)];
  Signals& signals = *reinterpret_cast<Signals*>(signal_bytes);
  // The math warps meet the signals at a barrier of their own, with their first Q on its way.
  constexpr int kOtherThreads = Kernel::kFirstMathWarp * 32;
  constexpr int kMathAndFirstWarp = Kernel::kGroups * kWarpgroup + 32;
  if (threadIdx.x == 0) {
    ptx::prefetch_map(keys.map);
    ptx::prefetch_map(values.map);
    signals.init(Kernel::has_mover(job));
    ptx::fence_async_proxy();
  }
  __syncwarp();
  if (threadIdx.x < 32) ptx::arrive_at_barrier(Kernel::kSignalsBarrier, kMathAndFirstWarp);
  if (threadIdx.x < kOtherThreads) ptx::sync_barrier(0, kOtherThreads);

  const Job& p = as_known<Kernel::kFacts>(job);
  Kernel kernel{p, prompts, deal, shared_storage<typename Kernel::Tiles>(), signals};
  // The tests agree, but the first puts the loaders' code first, which only a lean kernel gains by.
  // Each role finds its warp anew. One number for all would be spilled.
  if (Kernel::kFacts ? uniform(threadIdx.x >= kWarpgroup) != 1 : warp_index() < 4) {
    ptx::shrink_registers<Kernel::kLoaderRegisters>();
    const int warp = warp_index();
    if (warp == 2) return kernel.claim_items();
    ptx::begin_kernel();  // the others wait for a claim
    if (warp == 0) return kernel.load_keys(keys);
    if (warp == 1) return kernel.load_values(values);
    if (Kernel::has_mover(p)) kernel.move_rows(movers);
  } else if (Kernel::kHasPorters && warp_index() < Kernel::kFirstMathWarp) {
    ptx::shrink_registers<Kernel::kPorterRegisters>();
    if constexpr (Kernel::kHasPorters) kernel.carry_queries((warp_index() - 4) * 32);
  } else {
    const Claim guess = kernel.copy_guessed_queries(warp_index() - Kernel::kFirstMathWarp);
    ptx::sync_barrier(Kernel::kSignalsBarrier, kMathAndFirstWarp);
    ptx::grow_registers<Kernel::kMathRegisters>();
    kernel.attend(warp_index() - Kernel::kFirstMathWarp, guess);
  }
}

template <class Kernel>
void launch_kernel(const Job& p, const Prompts& prompts, const Context& on) {
  const int blocks =
      lesser<int64_t>(int64_t{prompts.max_tiles} * p.kv_heads, on.device.multiprocessors);
  launch(prefill_sm90_kernel<Kernel>, {dim3(blocks), Kernel::kWarps * 32, Kernel::kBytes}, on, p,
         prompts, Deal(p, prompts, blocks, Kernel::kCosts),
         map_cache(p, prompts.key, prompts.staged_slots, Kernel::kKeys),
         map_cache(p, prompts.value, prompts.staged_slots, Kernel::kKeys), Kernel::make_movers(p));
}

template <class T, int kWidth, int kValueWidth, unsigned kFacts>
void launch_prefill(const Job& p, const Prompts& prompts, const Context& on) {
  if (prompts.tile_rows == kShortTileRows)
    return launch_kernel<Prefill<T, kWidth, kValueWidth, kFacts, true>>(p, prompts, on);
  launch_kernel<Prefill<T, kWidth, kValueWidth, kFacts, false>>(p, prompts, on);
}

// With the first of these sets of facts that holds, or with none.
template <class T, int kWidth, unsigned kFacts = 0, unsigned... kOthers>
void launch_leanest(const Job& p, const Prompts& prompts, const Context& on) {
  if (hold_for<kFacts>(p)) return launch_prefill<T, kWidth, kWidth, kFacts>(p, prompts, on);
  if constexpr (kFacts != 0) launch_leanest<T, kWidth, kOthers...>(p, prompts, on);
}

}  // namespace

void launch_prefill_sm90(const Job& p, const Prompts& prompts, const Context& on) {
  with_type(p.format, [&](auto type) {
    with_widths(p, [&](auto width, auto value_width) {
      using T = decltype(type);
      constexpr int kWidth = decltype(width)::value, kValueWidth = decltype(value_width)::value;
      if constexpr (kWidth == kValueWidth) {
        launch_leanest<T, kWidth, kLeanDense | kHeadsInFours, kLean | kHeadsInFours, kLeanDense,
                       kLean>(p, prompts, on);
      } else {
        launch_prefill<T, kWidth, kValueWidth, 0>(p, prompts, on);
      }
    });
  });
}

}  // namespace ortops::cuda
