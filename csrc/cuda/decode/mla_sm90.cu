// Latent (MLA) attention on Hopper: one tile of the cache serves as K and as V.
//
// 64 rows of 512 outputs fill the registers of two warpgroups. The first computes the scores and
// the softmax, and shares the weights; each then multiplies them with its half of V. The second has
// time to spare, and one of its warps loads the tiles.

#include "cuda/common/gemm_sm90.cuh"
#include "cuda/common/tma_loader.cuh"
#include "cuda/decode/scheduler.cuh"
#include "cuda/kvcache/append.cuh"
#include "cuda/prefill/prologue.cuh"

namespace ortops::cuda {
namespace {

constexpr int kKeys = 64;
constexpr int kStages = 2;
constexpr int kWarps = 8;
constexpr int kLoaderWarp = 4;
constexpr int kWeightsReady = 1, kTileUsed = 2, kWeightsUsed = 3;  // named barriers
constexpr int kHalfWidth = kMlaValueDim / 2;

using KeyTile = Tile<kKeys, kMlaHeadDim>;

struct Tiles {
  Tile<kMlaRows, kMlaHeadDim> queries;
  KeyTile keys[kStages];
  // For each thread of the second warpgroup, the registers of its twin in the first.
  Chunk weights[kKeys / 16][ptx::kWarpgroup];
  float2 rescale[ptx::kWarpgroup];
};

struct Barriers {
  ptx::Barrier landed[kStages];
  KeyBits<kKeys> visible[kStages];
};

// Q is too wide to pass through registers, so only the channels that turn do.
template <class T>
ORTOPS_DEVICE void load_mla_queries(const Params& p, const KeySplit& split, Tiles& tiles) {
  constexpr int kCount = kMlaRows / kWarps, kLanes = 32 / kCount;
  const RowTile& tile = split.tile;
  const int first_row = warp_index() * kCount, pairs = p.rotary.cos ? p.rotary.pairs : 0;
  if (first_row >= tile.rows) return;  // rows do not mix, so unused ones may hold anything
  copy_queries<kCount>(p, tile, split.kv_head, first_row, tiles.queries);
#pragma unroll 1
  for (int part = 0; part * 8 < pairs; part += kLanes) {
    const QueryTransform<T, kLanes, 1, /*kMla=*/true> transform(p, part);
    transform.template finish<kCount, 1>(tile, first_row, tiles.queries);
  }
  ptx::wait_for_copies<0>();
  ptx::fence_async_proxy();
}

template <class T>
ORTOPS_DEVICE void attend(const Params& p, const SplitPlan& schedule, const CacheMap& cache,
                          const KeySplit& split, Tiles& tiles, Barriers& barriers, unsigned& use) {
  using Rows = Softmax<T, kKeys>;
  const RowTile& tile = split.tile;
  const int warp = warp_index(), group = warp / 4, twin = threadIdx.x % ptx::kWarpgroup;
  const int begin = uniform(tile.keys.begin & -kKeys);
  const int end = uniform(tile.keys.end);

  const auto look_up = [&](int key) {
    return TmaLoad<kKeys>(p, cache, tile.sequence, tile.sequence.first_slot, tile.keys, key);
  };
  const auto start_load = [&](const TmaLoad<kKeys>& load, unsigned stage) {
    if (lane_index() == 0) barriers.visible[stage] = load.visible;
    load.start</*kReadOnce=*/true>(tiles.keys[stage], split.kv_head, barriers.landed[stage]);
  };
  const auto start_first = [&](int i) {
    if (warp == kLoaderWarp && begin + i * kKeys < end)
      start_load(look_up(begin + i * kKeys), (use + i) % kStages);
  };
  // The first tile loads while Q is prepared, unless it holds keys that are yet to be appended.
  const bool appends = schedule.appends && end > tile.sequence.past;
  const int early = appends && begin + kKeys > tile.sequence.past ? 0 : 1;
  if (early) start_first(0);
  load_mla_queries<T>(p, split, tiles);
  if (appends) {
    append_within<T, kFormatOf<T>, 64>(p, tile.sequence, tile.keys, split.kv_head, threadIdx.x,
                                       kWarps * 32);
    ptx::fence_async_proxy_global();
  }
  Rows rows;
  rows.start(p, tile, warp % 4 * 16);
  __syncthreads();
#pragma unroll 1
  for (int i = early; i < kStages; ++i) start_first(i);

  float output[kHalfWidth / 8][4] = {};
  for (int key = begin; key < end; key += kKeys, ++use) {
    const unsigned stage = use % kStages;
    KeyTile& keys = tiles.keys[stage];
    barriers.landed[stage].wait(use / kStages);
    const KeyBits<kKeys> visible = barriers.visible[stage];
    if (!__all_sync(kAllLanes, visible.all())) {
      zero_hidden_rows(keys, visible, warp, kWarps);
      __syncthreads();
    }

    typename Rows::Probabilities weights;
    float rescale[2] = {};
    const auto accumulate = [&] {
      if (__any_sync(kAllLanes, rescale[0] != 1.f || rescale[1] != 1.f))
        scale_rows(output, rescale);
      issue_pv<T>(output, weights, keys, group * kHalfWidth / kSlabWidth);
      ptx::wgmma_wait<0>();
      ptx::pin(output);
    };
    if (group == 0) {
      typename Rows::Scores scores;
      issue_qk<T>(scores, tiles.queries, 0, keys);
      ptx::wgmma_wait<0>();
      ptx::pin(scores);
      Rows::cap(p, scores);
      rows.mask(key, visible, scores);
      rows.update_row_max(scores, Rows::factor_of(p), rescale);
      rows.exponentiate(scores, Rows::factor_of(p), weights);
      if (key > begin) ptx::sync_barrier(kWeightsUsed, kWarps * 32);
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) tiles.weights[k][twin] = bit_cast<Chunk>(weights[k]);
      tiles.rescale[twin] = {rescale[0], rescale[1]};
      ptx::arrive_at_barrier(kWeightsReady, kWarps * 32);
      accumulate();
      ptx::arrive_at_barrier(kTileUsed, kWarps * 32);
    } else {
      const int next_key = key + kStages * kKeys;
      const TmaLoad<kKeys> next = look_up(next_key);

      ptx::sync_barrier(kWeightsReady, kWarps * 32);
#pragma unroll
      for (int e = 0; e < kKeys / 4; ++e)
        weights[e / 4][e % 4] = tiles.weights[e / 4][twin].pairs[e % 4];
      rescale[0] = tiles.rescale[twin].x;
      rescale[1] = tiles.rescale[twin].y;
      accumulate();
      ptx::sync_barrier(kTileUsed, kWarps * 32);
      if (warp == kLoaderWarp && next_key < end) start_load(next, stage);
      if (key + kKeys < end) ptx::arrive_at_barrier(kWeightsUsed, kWarps * 32);
    }
  }

  // A partial state goes straight to memory. A whole one takes the place of the keys.
  constexpr int kStride = kMlaValueDim + 4;
  static_assert(kMlaRows * kStride * sizeof(float) <= sizeof(tiles.keys));
  const auto write_states = [&](float* states) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = warp % 4 * 16 + lane_index() / 4 + 8 * i;
      float* row = states + index * kStride;
      const float2 max_and_sum = rows.max_and_sum(i);
      if (index >= tile.rows) continue;
      float2* pairs = reinterpret_cast<float2*>(row + group * kHalfWidth) + lane_index() % 4;
#pragma unroll
      for (int n = 0; n < kHalfWidth / 8; ++n)
        pairs[n * 4] = {output[n][2 * i], output[n][2 * i + 1]};
      if (group == 0 && lane_index() % 4 == 0)
        *reinterpret_cast<float2*>(row + kMlaValueDim) = max_and_sum;
    }
  };
  if (__all_sync(kAllLanes, !split.is_whole && schedule.state_width == kStride))
    return write_states(partial_states(schedule, blockIdx.y, split.is_first));

  float* states = reinterpret_cast<float*>(tiles.keys);
  __syncthreads();
  write_states(states);
  __syncthreads();
  finish_split(p, schedule, split, {states, kMlaValueDim, 1, 0});
  ptx::fence_async_proxy();
}

template <class T>
__global__ void __launch_bounds__(kWarps * 32, 1)
    mla_kernel(const __grid_constant__ Params p, const __grid_constant__ SplitPlan schedule,
               const __grid_constant__ CacheMap cache) {
  __shared__ SplitScheduler scheduler;
  __shared__ Barriers barriers;
  if (threadIdx.x == 0) {
    ptx::prefetch_map(cache.map);
    for (ptx::Barrier& barrier : barriers.landed) barrier.init(1);
    ptx::fence_async_proxy();
  }

  unsigned use = 0;
  for (scheduler.start_early(p, schedule); scheduler.has_split(); scheduler.advance(p, schedule))
    attend<T>(p, schedule, cache, scheduler.split(), shared_storage<Tiles>(), barriers, use);
}

}  // namespace

void launch_mla(const Params& p, SplitPlan& schedule, const Context& on) {
  lay_out_split(p, kKeys, 1, schedule, on);
  schedule.prefetched_keys = kStages * kKeys;
  with_type(p.format, [&](auto type) {
    launch(mla_kernel<decltype(type)>,
           {dim3(schedule.team_size, schedule.teams), kWarps * 32, kSmemBytes<Tiles>}, on, p,
           schedule, map_cache(p, p.key, 0, kKeys));
  });
}

}  // namespace ortops::cuda
