// What the warps of a block in prefill_sm90.cu share: its shape, tiles, signals and claims.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/prefill/prologue.cuh"
#include "cuda/prefill/sm90/scheduler.cuh"
#include "cuda/prefill/sm90/tma_rows.cuh"
#include "cuda/prefill/specialize.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ortops::cuda {

struct Assignment {
  WorkTile tile;
  int kv_head;

  ORTOPS_DEVICE bool has_rows_of(const Assignment& other) const {
    return (tile.sequence.index == other.tile.sequence.index) &
           (tile.sequence.first_token == other.tile.sequence.first_token) &
           (tile.first_row == other.tile.first_row) & (tile.rows == other.tile.rows) &
           (kv_head == other.kv_head);
  }
};

// How many parts of a head of Q one lane transforms. With four lanes to a wide head, its norm takes
// few shuffles and a partial rotary leaves no lane idle. With the rarer rotaries too, that would be
// too much code.
ORTOPS_SHARED constexpr int own_query_parts(int width, unsigned stats) {
  return width > 128 && (stats & kCommonPositions) ? 4 : 1;
}

template <class Element, int kKeyChannels, int kValueChannels, unsigned kKnown, bool kShort>
struct Prefill {
  using T = Element;
  using Barrier = ptx::Barrier;
  static constexpr int kHeadDim = kKeyChannels, kValueDim = kValueChannels;
  static constexpr unsigned kTraits = kKnown;
  static constexpr bool kIsShort = kShort;
  static constexpr int kRows = kIsShort ? kShortTileRows : sm90_prefill_rows(kHeadDim);
  static constexpr int kKeys = kHeadDim <= 192 ? 128 : 80;
  static constexpr int kStages = kHeadDim <= 64 ? 4 : 2;
  static constexpr bool kHasQueryProducer = kHeadDim == 128 && !kIsShort;
  static constexpr bool kHasMover = !kIsShort;
  // Wide heads leave no room for output tiles. After each item, its two warpgroups borrow the next
  // two stages of K, which fall free before those of V.
  static constexpr bool kBorrowsStages = kHasMover && kHeadDim > 128;
  static constexpr int kGroups = kIsShort ? 2 : kRows / 64;
  static constexpr int kFirstConsumerWarp = kHasQueryProducer ? 8 : 4;
  static constexpr int kWarps = kFirstConsumerWarp + kGroups * 4;
  static constexpr int kProducerRegisters = kGroups == 3        ? 32
                                            : kHasQueryProducer ? 40
                                            : kHeadDim <= 128   ? 120
                                                                : 24;
  static constexpr int kQueryRegisters = 88;
  static constexpr int kConsumerRegisters = kGroups == 3 ? 160 : kHeadDim <= 128 ? 192 : 240;
  static constexpr int kPingPongBarrier = 1, kGroupBarrier = kPingPongBarrier + kGroups;
  static constexpr int kSignalsBarrier = kGroupBarrier + kGroups;
  static constexpr int kOwnParts = own_query_parts(kHeadDim, kTraits);
  using Transform = QueryTransform<T, parts_of(kHeadDim) / kOwnParts, kOwnParts>;
  // Porters hide most of the work between two items, but need time for it themselves.
  static constexpr ItemCosts kCosts = kHasQueryProducer ? ItemCosts{224, 448}
                                      : kBorrowsStages  ? ItemCosts{260, 0}
                                                        : ItemCosts{424, 0};

  struct Tiles {
    Stages<Tile<kGroups * 64, kHeadDim>, kHasQueryProducer ? 2 : 1> rows;  // Q
    Stages<Tile<kKeys, kHeadDim>, kStages> keys;
    Stages<Tile<kKeys, kValueDim>, kStages> values;
  };

  using OutputTile = Tile<RowMover::kRows, kValueDim>;  // a warpgroup's gate, and then its output

  struct TilesWithOutputs : Tiles {
    OutputTile outputs[kGroups];
  };

  static constexpr int kBytes =
      kSmemBytes<std::conditional_t<kIsShort || kBorrowsStages, Tiles, TilesWithOutputs>>;

  struct Barriers {
    Stages<KeyBits<kKeys>, kStages> visible;
    Stages<Assignment, 4> claims;
    Pipeline<kStages, 1> keys, values;
    Pipeline<4, 32> claimed;
    Pipeline<2, 32> rows;
    Barrier nearly_loaded, edge_landed;
    Barrier vacated[kGroups];  // a warpgroup has left its output tile to the mover
    Barrier ready[kGroups];    // it may write there again, and the gate is in, if there is one
    Barrier lent[kGroups];     // the loader of K has left a stage to the mover
    Barrier second_landed;     // the porters' first Q is in; until then a gate would only delay it
    Barrier staged;            // the first Q is in, if the guess was right
    Barrier started;           // the first K is in; until then other loads would only delay it

    ORTOPS_DEVICE void init() {
      keys.init(1, kRows / 16);
      values.init(1, kRows / 16);
      claimed.init(1, kWarps - 2 + kHasMover);
      rows.init(ptx::kWarpgroup, kGroups * 4);
      nearly_loaded.init(1);
      edge_landed.init(1);
      started.init(1);
      staged.init(kGroups * ptx::kWarpgroup);
      if constexpr (kHasMover) {
        for (Barrier& barrier : vacated) barrier.init(ptx::kWarpgroup);
        for (Barrier& barrier : ready) barrier.init(1);
      }
      if (kHasQueryProducer) second_landed.init(ptx::kWarpgroup);
      if constexpr (kBorrowsStages) {
        for (Barrier& barrier : lent) barrier.init(1);
      }
    }
  };

  const Params& p;
  const WorkList& work;
  const TileScheduler& scheduler;
  Tiles& tiles;
  Barriers& barriers;

  // `use` is the one after the item's last keys. A short tile's output takes the place of Q.
  ORTOPS_DEVICE auto& output_tile(int group, unsigned use = 0) {
    if constexpr (kIsShort) {
      return tiles.rows[0];
    } else if constexpr (kBorrowsStages) {
      return *reinterpret_cast<OutputTile*>(tiles.keys[use + group].bytes);
    } else {
      return static_cast<TilesWithOutputs&>(tiles).outputs[group];
    }
  }

  // The mover can only store all of a warpgroup's rows.
  ORTOPS_DEVICE static bool is_whole(const RowTile& tile, int group) {
    return tile.rows >= (group + 1) * RowMover::kRows;
  }

  // Starting at a window's first key often saves a tile. In a paged cache, boxes would span blocks.
  ORTOPS_DEVICE int first_key_of(const RowTile& tile) const {
    return p.lengths.layout == Layout::kPaged ? tile.keys.begin / kKeys * kKeys : tile.keys.begin;
  }

  // Rows that see no key still get one tile, all masked, so that the pipeline has no empty case.
  ORTOPS_DEVICE static int end_of(const RowTile& tile) {
    return greater(tile.keys.end, tile.keys.begin + 1);
  }

  // False after the last item.
  ORTOPS_DEVICE bool wait_for_claim(unsigned n) {
    barriers.claimed.consumer_wait(n);
    return uniform(barriers.claims[n].kv_head) < p.kv_heads;
  }

  // Calls body(claim, its number) for each item of this block, until wait(number) is false.
  template <class Wait, class Body>
  ORTOPS_DEVICE void for_each_claim(Wait wait, Body body) {
    for (unsigned n = 0; wait(n); ++n) {
      body(barriers.claims[n], n);
      barriers.claimed.release(n);
    }
  }

  template <class Body>
  ORTOPS_DEVICE void for_each_claim(Body body) {
    for_each_claim([&](unsigned n) { return wait_for_claim(n); }, body);
  }
};

}  // namespace ortops::cuda
