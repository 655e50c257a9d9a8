// What the warps of a block share: its tiles, its barriers, and the way that Q arrives.
#pragma once

#include "cuda/common/pipeline.cuh"
#include "cuda/prefill/prologue.cuh"
#include "cuda/prefill/sm90/config.h"
#include "cuda/prefill/sm90/fp8.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace ortops::cuda::sm90 {

using ptx::kWarpgroup;

// Activation is the type of the node, and GemmType that of the GEMMs' operands.
template <class Activation, class GemmType, int kHeadSize, int kTileRows, unsigned kKnown>
struct Block {
  using T = Activation;
  using Operand = GemmType;
  static constexpr bool kIsFp8 = sizeof(Operand) == 1;
  static constexpr unsigned kTraits = kKnown;
  static constexpr int kHeadDim = kHeadSize, kRows = kTileRows;
  static constexpr int kValueDim = kHeadDim == 192 ? 128 : lesser(kHeadDim, kMostColumns);
  static constexpr Shape kShape{kHeadDim, kValueDim, kRows, sizeof(Operand)};
  static constexpr int kKeys = kShape.keys(), kStages = kShape.stages();
  static constexpr int kQueryStages = kShape.query_stages(), kSmemBytes = kShape.smem_bytes();
  static constexpr bool kHasQueryProducer = kShape.has_query_producer();
  static constexpr bool kStagesOutput = kShape.stages_output();

  static constexpr int kConsumers = kRows / kWarpgroupRows;  // warpgroups
  static constexpr int kFirstConsumerWarp = kHasQueryProducer ? 8 : 4;
  static constexpr int kWarps = kFirstConsumerWarp + kConsumers * 4;
  // For each thread. Over all warpgroups they sum to at most 512.
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : kHasQueryProducer ? 40 : 24;
  static constexpr int kQueryRegisters = 88;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : kHasQueryProducer ? 192 : 240;

  // Named barriers: one of each of the first two kinds for each consumer.
  static constexpr int kPingPongBarrier = 1, kConsumerBarrier = kPingPongBarrier + kConsumers;
  static constexpr int kInitBarrier = kConsumerBarrier + kConsumers;

  struct Operands {
    Stages<Tile<T, kRows, kHeadDim>, kQueryStages> queries;
    Stages<Tile<Operand, kKeys, kHeadDim>, kStages> keys;
    Stages<std::conditional_t<kIsFp8, Tile<Operand, kValueDim, kKeys>, Tile<T, kKeys, kValueDim>>,
           kStages>
        values;
  };

  struct OperandsAndOutput : Operands {
    Tile<T, kRows, kValueDim> output;
  };

  using Tiles = std::conditional_t<kStagesOutput, OperandsAndOutput, Operands>;

  struct Fp8Tiles : Tiles {
    Stages<float[kRows], kQueryStages> row_scales;
  };

  using Storage = std::conditional_t<kIsFp8, Fp8Tiles, Tiles>;

  struct Barriers {
    Stages<KeyBits<kKeys>, kStages> visible;  // travels with K
    Stages<WorkTile, 4> work_tiles;
    Pipeline<4, 32> work;
    Pipeline<2, 32> queries;
    Pipeline<kStages, 1> keys, values;
    ptx::Barrier nearly_loaded;  // the scheduler may fetch the next work tile
    ptx::Barrier first_keys;     // the first K has landed; until then V would only delay it
    ptx::Barrier edge_landed;    // a block of V whose hidden rows are yet to be zeroed

    ORTOPS_DEVICE void init() {
      work.init(1, kWarps - 2);  // all but the scheduler and its idle neighbour
      queries.init(kWarpgroup, kConsumers * 4);
      keys.init(1, kConsumers * 4);
      values.init(1, kConsumers * 4);
      nearly_loaded.init(1);
      first_keys.init(1);
      edge_landed.init(1);
    }
  };

  const Params& p;
  const WorkList& work;
  Storage& tiles;
  Barriers& barriers;

  ORTOPS_SHARED static int column_slices(const Params& p) {
    return kHeadDim > kMostColumns ? ceil_div(p.value_size, kMostColumns) : 1;
  }

  // Starting at a window's first key often saves a block, but in a paged cache TMA's boxes would
  // then span pages. Rows that see no key get one block, so that the pipeline has no empty case.
  ORTOPS_DEVICE KeyBlocks key_blocks(KeyRange keys) const {
    keys.end = greater(keys.end, keys.begin + 1);
    const bool aligned = kIsFp8 || p.lengths.layout == Layout::kPaged;
    return aligned ? KeyBlocks(keys, kKeys) : KeyBlocks(keys, kKeys, 1);
  }

  // Waits for the block's n-th work tile. False if there is none.
  ORTOPS_DEVICE bool has_work(unsigned n) const {
    barriers.work.consumer_wait(n);
    return uniform(barriers.work_tiles[n].kv_head) < p.kv_heads;
  }

  template <class Body>
  ORTOPS_DEVICE void for_each_work_tile(Body body) const {
    for (unsigned n = 0; has_work(n); ++n) {
      body(barriers.work_tiles[n], n);
      barriers.work.consumer_release(n);
    }
  }

  // The Q that the GEMM reads. Its codes take the place of the 16-bit values.
  ORTOPS_DEVICE auto& query_operand(unsigned n) const {
    return reinterpret_cast<Tile<Operand, kRows, kHeadDim>&>(tiles.queries[n]);
  }

  template <int kCount>
  ORTOPS_DEVICE void start_queries(const RowTile& tile, int first_row, unsigned n) const {
    if (kIsFp8 && has_query_codes(p))
      return copy_queries<kCount>(p, tile, first_row, query_operand(n));
    copy_queries<kCount>(p, tile, first_row, tiles.queries[n]);
  }

  template <int kCount, int kMostRows>
  ORTOPS_DEVICE void finish_queries(const RowTile& tile, int first_row, unsigned n) const {
    transform_queries<kCount, parts_of(kHeadDim), kMostRows>(p, tile, first_row, tiles.queries[n]);
    if constexpr (kIsFp8)
      quantize_queries<kCount>(p, tile.kv_head, first_row, tiles.queries[n], tiles.row_scales[n]);
    ptx::fence_async_proxy();
  }
};

}  // namespace ortops::cuda::sm90
