// Multi-head latent attention (MLA) on Hopper: one tile of the cache serves as K and as V.
//
// 64 rows of 512 outputs fill the registers of two warpgroups. The first computes the scores and
// the softmax, and shares the probabilities; each then multiplies them with its half of V.

#include "cuda/common/gemm_sm90.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/decode/mla/keys.cuh"
#include "cuda/decode/state.cuh"
#include "cuda/kvcache/append.cuh"
#include "cuda/prefill/prologue.cuh"
#include "cuda/prefill/specialize.cuh"

namespace ortops::cuda {
namespace {

using namespace mla;
using ptx::kWarpgroup;

constexpr int kProbabilitiesReady = 1, kProbabilitiesUsed = 2;  // named barriers
constexpr int kHalfValueDim = kValueDim / 2;

template <class T>
struct Tiles {
  Tile<T, kRows, kHeadDim> queries;
  KeyTile<T> keys[kStages];
  // For each thread of the second warpgroup, the registers of its twin in the first.
  Chunk probabilities[kKeys / 16][kWarpgroup];
  float2 rescale[kWarpgroup];
};

template <class T, class Keys>
struct Mla {
  using Softmax = OnlineSoftmax<T, kKeys>;

  const Params& p;
  const SplitPlan& schedule;
  Tiles<T>& tiles;
  Keys keys;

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

  // Prepares Q, appends, and fills the pipeline. The first block loads while Q is prepared, unless
  // it holds keys that are yet to be appended.
  ORTOPS_DEVICE void prologue(const RowTile& tile, KeyBlocks block) {
    const bool appends = Keys::kCanAppend && schedule.appends && tile.keys.end > tile.sequence.past;
    const int early =
        uniform(Keys::kCanAppend && !(appends && block.first_key() + kKeys > tile.sequence.past));
    if (early) keys.start(tile, block, 0, 1);
    load_queries(tile);
    if (uniform(appends)) {
      append_within<T, kFormatOf<T>, parts_of(kHeadDim)>(p, tile.sequence, tile.keys, 0,
                                                         threadIdx.x, kThreads);
      ptx::fence_async_proxy_global();
    }
    __syncthreads();
    keys.start(tile, block, early, kStages);
  }

  ORTOPS_DEVICE void share(const Probabilities<T, kKeys>& probabilities,
                           const float (&rescale)[2]) const {
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k)
      tiles.probabilities[k][threadIdx.x] = bit_cast<Chunk>(probabilities.steps[k]);
    tiles.rescale[threadIdx.x] = {rescale[0], rescale[1]};
    ptx::arrive_at_barrier(kProbabilitiesReady, kThreads);
  }

  ORTOPS_DEVICE void receive(Probabilities<T, kKeys>& probabilities, float (&rescale)[2]) const {
    const int twin = threadIdx.x - kWarpgroup;
    ptx::sync_barrier(kProbabilitiesReady, kThreads);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k)
      ptx::load_shared(probabilities.steps[k], ptx::shared_address(&tiles.probabilities[k][twin]));
    const float2 factors = tiles.rescale[twin];
    rescale[0] = factors.x;
    rescale[1] = factors.y;
  }

  ORTOPS_DEVICE void attend(const KeySplit& split) {
    const RowTile& tile = split.tile;
    const int warp = warp_index(), group = warp / 4;
    KeyBlocks block({uniform(tile.keys.begin), uniform(tile.keys.end)}, kKeys);
    prologue(tile, block);

    Softmax softmax(p, tile, warp % 4 * 16);
    float o[kHalfValueDim / 8][4] = {};
    for (bool is_first = true; block; ++block, is_first = false) {
      const KeyTile<T>& latents = keys.current();
      const KeyBits<kKeys> visible = keys.acquire(tile, block);
      Probabilities<T, kKeys> probabilities;
      float rescale[2];
      if (group == 0) {
        typename Softmax::Scores s;
        issue_qk(s, tiles.queries, 0, latents);
        ptx::wgmma_wait<0>();
        ptx::pin(s);
        softmax.modify(s, block.first_key(), visible);
        softmax.update_row_max(s, rescale);
        softmax.exponentiate(s);
        probabilities.assign(s);
        if (!is_first) ptx::sync_barrier(kProbabilitiesUsed, kThreads);
        share(probabilities, rescale);
      } else {
        receive(probabilities, rescale);
      }

      if (unlikely(__any_sync(kAllLanes, rescale[0] != 1.f || rescale[1] != 1.f)))
        scale_rows(o, rescale);
      issue_pv(o, probabilities.steps, latents, group * kHalfValueDim / KeyTile<T>::kSlabColumns);
      keys.while_multiplying(block);
      ptx::wgmma_wait<0>();
      ptx::pin(o);
      keys.release(block);
      if (group == 1 && block + 1) ptx::arrive_at_barrier(kProbabilitiesUsed, kThreads);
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

template <class T, class Keys>
__global__ void __launch_bounds__(kThreads, 1)
    mla_kernel(const __grid_constant__ Params params, const __grid_constant__ SplitPlan schedule,
               const __grid_constant__ CacheMap cache) {
  __shared__ SplitScheduler scheduler;
  __shared__ KeyBarriers barriers;
  if (std::is_same_v<Keys, TmaKeys<T>> && threadIdx.x == 0) {
    ptx::prefetch_map(cache.map);
    for (ptx::Barrier& barrier : barriers.full) barrier.init(1);
    ptx::fence_async_proxy();
  }

  const Params& p = specialized<kPagedAttention>(params);
  Tiles<T>& tiles = shared_storage<Tiles<T>, kSmemBytes>();
  Mla<T, Keys> mla{p, schedule, tiles, {p, cache, tiles.keys, barriers}};
  // Its prefetch picks K or V at run time, which would put the copy `p` in local memory.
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
      return launch(mla_kernel<T, TmaKeys<T>>, shape, on, p, schedule,
                    map_cache<T>(p, p.key, 0, kKeys));
    launch(mla_kernel<T, ConvertedKeys<T>>, shape, on, p, schedule, CacheMap{});
  });
}

}  // namespace ortops::cuda
