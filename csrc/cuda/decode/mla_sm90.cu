// Multi-head latent attention (MLA) on Hopper: one tile of the cache serves as K and as V.
//
// 64 rows of 512 outputs fill the registers of two warpgroups. The first computes the scores and
// the softmax, and shares the probabilities; each then multiplies them with its half of V. The
// second has time to spare, and so is also the producer: one of its warps starts TMA, or all of
// them dequantize.

#include "cuda/common/gemm_sm90.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/common/tile_loader.cuh"
#include "cuda/common/tma_loader.cuh"
#include "cuda/decode/config.h"
#include "cuda/decode/state.cuh"
#include "cuda/kvcache/append.cuh"
#include "cuda/prefill/prologue.cuh"
#include "cuda/prefill/specialize.cuh"

namespace ortops::cuda {
namespace {

using namespace mla;
using ptx::kWarpgroup;

constexpr int kThreads = kWarps * 32;
constexpr int kTmaWarp = 4;
constexpr int kProbabilitiesReady = 1, kProbabilitiesUsed = 2, kKeysUsed = 3;  // named barriers
constexpr int kHalfValueDim = kValueDim / 2;

template <class T>
struct Tiles {
  Tile<T, kRows, kHeadDim> queries;
  Tile<T, kKeys, kHeadDim> keys[kStages];
  // For each thread of the second warpgroup, the registers of its twin in the first.
  Chunk probabilities[kKeys / 16][kWarpgroup];
  float2 rescale[kWarpgroup];
};

struct Barriers {
  ptx::Barrier full[kStages];
  KeyBits<kKeys> visible[kStages];
};

template <class T, bool kUsesTma>
struct Mla {
  const Params& p;
  const SplitPlan& schedule;
  const CacheMap& cache;
  Tiles<T>& tiles;
  Barriers& barriers;
  unsigned state = 0;  // of the pipeline of keys

  // Q is too wide to pass through registers, so only the channels that rotate do.
  ORTOPS_DEVICE void load_queries(const RowTile& tile) const {
    constexpr int kCount = kRows / kWarps, kLanes = 32 / kCount;
    const int first_row = warp_index() * kCount;
    if (first_row >= tile.rows) return;  // rows do not mix, so unused ones may hold anything
    copy_queries<kCount>(p, tile, first_row, tiles.queries);
#pragma unroll 1
    for (int part = 0; part * 8 < p.rotary.pairs; part += kLanes)
      transform_queries<kCount, kLanes, 1>(p, tile, first_row, tiles.queries, part);
    ptx::wait_for_copies<0>();
    ptx::fence_async_proxy();
  }

  // Looking a block up comes before the wait for its stage, which hides it.
  ORTOPS_DEVICE auto look_up(const RowTile& tile, KeyBlocks block) const {
    if constexpr (kUsesTma) {
      return TmaLoad<kKeys>(p, cache, tile.sequence, tile.sequence.first_slot, tile.keys,
                            block.first_key());
    } else {
      const TileLoader<kKeys, kWarpgroup> loader(p, tile, block.first_key());
      loader.prefetch(p.key, 0);
      return loader;
    }
  }

  // The second warpgroup calls it.
  template <class Load>
  ORTOPS_DEVICE void produce(const Load& load, unsigned stage) const {
    if constexpr (kUsesTma) {
      if (warp_index() != kTmaWarp) return;
      if (lane_index() == 0) barriers.visible[stage] = load.visible;
      load.template start</*kReadOnce=*/true>(tiles.keys[stage], 0, 0, barriers.full[stage]);
    } else {
      const KeyBits<kKeys> visible = load.visible();
      if (threadIdx.x == kWarpgroup) barriers.visible[stage] = visible;
      load.load(p.key, p.key_tail, 0, tiles.keys[stage]);
      ptx::wait_for_copies<0>();
      ptx::fence_async_proxy();
      barriers.full[stage].arrive();
    }
  }

  // Prepares Q, appends, and fills the pipeline.
  ORTOPS_DEVICE void prologue(const RowTile& tile, KeyBlocks block) const {
    const auto produce_nth = [&](int i) {
      if (warp_index() >= 4 && block + i) produce(look_up(tile, block + i), (state + i) % kStages);
    };
    // TMA's first block loads while Q is prepared, unless it holds keys that are yet to be
    // appended.
    const bool appends = kUsesTma && schedule.appends && tile.keys.end > tile.sequence.past;
    const int early = kUsesTma && !(appends && block.first_key() + kKeys > tile.sequence.past);
    if (early) produce_nth(0);
    load_queries(tile);
    if (appends) {
      append_within<T, kFormatOf<T>, parts_of(kHeadDim)>(p, tile.sequence, tile.keys, 0,
                                                         threadIdx.x, kThreads);
      ptx::fence_async_proxy_global();
    }
    __syncthreads();
#pragma unroll 1
    for (int i = early; i < kStages; ++i) produce_nth(i);
  }

  ORTOPS_DEVICE void attend(const KeySplit& split) {
    const RowTile& tile = split.tile;
    const int warp = warp_index(), group = warp / 4, twin = threadIdx.x % kWarpgroup;
    KeyBlocks block({uniform(tile.keys.begin), uniform(tile.keys.end)}, kKeys);
    prologue(tile, block);

    OnlineSoftmax<T, kKeys> softmax(p, tile, warp % 4 * 16);
    float o[kHalfValueDim / 8][4] = {};
    for (bool is_first = true; block; ++block, ++state, is_first = false) {
      const unsigned stage = state % kStages;
      auto& keys = tiles.keys[stage];
      barriers.full[stage].wait(state / kStages);
      const KeyBits<kKeys> visible = barriers.visible[stage];
      if (kUsesTma && !__all_sync(kAllLanes, visible.all())) {
        zero_hidden_rows(keys, visible, warp, kWarps);
        __syncthreads();
      }

      Probabilities<T, kKeys> probabilities;
      float rescale[2] = {};
      const auto accumulate = [&] {
        if (__any_sync(kAllLanes, rescale[0] != 1.f || rescale[1] != 1.f)) scale_rows(o, rescale);
        issue_pv(o, probabilities.steps, keys, group * kHalfValueDim / keys.kSlabColumns);
        ptx::wgmma_wait<0>();
        ptx::pin(o);
      };
      if (group == 0) {
        float s[kKeys / 8][4];
        issue_qk(s, tiles.queries, 0, keys);
        ptx::wgmma_wait<0>();
        ptx::pin(s);
        softmax.modify(s, block.first_key(), visible);
        softmax.update_row_max(s, rescale);
        softmax.exponentiate(s);
        probabilities.assign(s);
        if (!is_first) ptx::sync_barrier(kProbabilitiesUsed, kThreads);
#pragma unroll
        for (int k = 0; k < kKeys / 16; ++k)
          tiles.probabilities[k][twin] = bit_cast<Chunk>(probabilities.steps[k]);
        tiles.rescale[twin] = {rescale[0], rescale[1]};
        ptx::arrive_at_barrier(kProbabilitiesReady, kThreads);
        accumulate();
        ptx::arrive_at_barrier(kKeysUsed, kThreads);
      } else {
        const auto next = look_up(tile, block + kStages);
        ptx::sync_barrier(kProbabilitiesReady, kThreads);
#pragma unroll
        for (int e = 0; e < kKeys / 4; ++e)
          probabilities.steps[e / 4][e % 4] = tiles.probabilities[e / 4][twin].pairs[e % 4];
        rescale[0] = tiles.rescale[twin].x;
        rescale[1] = tiles.rescale[twin].y;
        accumulate();
        ptx::sync_barrier(kKeysUsed, kThreads);
        if (block + kStages) produce(next, stage);
        if (block + 1) ptx::arrive_at_barrier(kProbabilitiesUsed, kThreads);
      }
    }

    // A partial state goes straight to memory. A whole one takes the place of the keys.
    static_assert(kRows * (kValueDim + 4) * sizeof(float) <= sizeof(tiles.keys));
    const auto write = [&](float* states) {
      write_states<kValueDim>(states, tile, warp % 4 * 16, group * kHalfValueDim, o, softmax);
    };
    if (__all_sync(kAllLanes, !split.is_whole && schedule.state_width == kValueDim + 4))
      return write(partial_states(schedule, blockIdx.y, split.is_first));
    float* states = reinterpret_cast<float*>(tiles.keys);
    __syncthreads();
    write(states);
    __syncthreads();
    finish_split(p, schedule, split, {states, kValueDim, 1, 0});
    ptx::fence_async_proxy();
  }
};

template <class T, bool kUsesTma>
__global__ void __launch_bounds__(kThreads, 1)
    mla_kernel(const __grid_constant__ Params params, const __grid_constant__ SplitPlan schedule,
               const __grid_constant__ CacheMap cache) {
  __shared__ SplitScheduler scheduler;
  __shared__ Barriers barriers;
  if (threadIdx.x == 0) {
    if (kUsesTma) ptx::prefetch_map(cache.map);
    for (ptx::Barrier& barrier : barriers.full) barrier.init(kUsesTma ? 1 : kWarpgroup);
    ptx::fence_async_proxy();
  }

  const Params& p = specialized<kPagedAttention>(params);
  Mla<T, kUsesTma> mla{p, schedule, cache, shared_storage<Tiles<T>, kSmemBytes>(), barriers};
  for (scheduler.start_early(params, schedule); scheduler.has_split();
       scheduler.advance(p, schedule))
    mla.attend(scheduler.split());
}

}  // namespace

void launch_mla(const Params& p, const SplitPlan& schedule, const Context& on) {
  const LaunchShape shape{dim3(schedule.team_size, schedule.teams), kThreads, kSmemBytes};
  with_type(p.format, [&](auto type) {
    using T = decltype(type);
    if (is_readable_by_tma(p))
      return launch(mla_kernel<T, true>, shape, on, p, schedule, map_cache<T>(p, p.key, 0, kKeys));
    launch(mla_kernel<T, false>, shape, on, p, schedule, CacheMap{});
  });
}

}  // namespace ortops::cuda
