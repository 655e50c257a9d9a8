// What the warps of a block in prefill_sm90.cu share: its shape, tiles, signals and claims.
#pragma once

#include "cuda/deal.cuh"
#include "cuda/heads.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"
#include "cuda/row_mover.cuh"
#include "cuda/softmax.cuh"

namespace ortops::cuda {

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

template <class Element, int kKeyChannels, int kValueChannels, unsigned kKnown, bool kShort>
struct Prefill {
  using T = Element;
  using Barrier = ptx::Barrier;
  static constexpr int kWidth = kKeyChannels, kValueWidth = kValueChannels;
  static constexpr unsigned kFacts = kKnown;
  static constexpr bool kIsShort = kShort;
  static constexpr int kRows = kIsShort ? kShortTileRows : sm90_prompt_rows(kWidth);
  static constexpr int kKeys = kWidth <= 192 ? 128 : 80;
  static constexpr int kStages = kWidth <= 64 ? 4 : 2;
  static constexpr bool kHasPorters = kWidth == 128 && !kIsShort;
  // Without a tile of their own, the gate and then the output take the place of Q.
  static constexpr bool kHasOutputTile = kWidth <= 128 && !kIsShort;
  static constexpr int kGroups = kIsShort ? 2 : kRows / 64;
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
  // Porters hide most of the work between two items, but need time for it themselves.
  static constexpr ItemCosts kCosts = kHasPorters ? ItemCosts{224, 448} : ItemCosts{424, 0};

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
      rows.init(ptx::kWarpgroup, kGroups * 4);
      nearly_loaded.init(1);
      gate_due.init(1);
      edge_landed.init(1);
      started.init(1);
      staged.init(kGroups * ptx::kWarpgroup);
      if (!has_mover) return;
      for (Barrier& barrier : vacated) barrier.init(ptx::kWarpgroup);
      for (Barrier& barrier : ready) barrier.init(1);
      second_landed.init(ptx::kWarpgroup);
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
};

}  // namespace ortops::cuda
